"""Saving a model to a packed file, and loading it back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from astra_fx._utils.atomic_write import PathLike
from astra_fx._utils.dynamic_subclass import DynamicSubclassMixin
from astra_fx._utils.model_calls import ModuleT
from astra_fx._utils.threads import map_in_threads
from astra_fx.export import packed_format
from astra_fx.export.bitmask import BitmaskTensor
from astra_fx.export.packed_format import StoredTensor, unpack_tensor
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.model.dtensor_utils import gather_full_tensor
from astra_fx.model.module_swap import register_swap_hooks
from astra_fx.model.plan import ParameterRef, Plan, get_parameter_refs, set_plan, unwrap_model
from astra_fx.model.pretrained_config import update_config_sizes
from astra_fx.model.resizing import match_narrowed_shapes
from astra_fx.model.rotated import (
    TRANSFORM_KEY,
    Rotated,
    get_rotated_layers,
    keep_cores_in_state_dict,
    sync_rotation_state,
)
from astra_fx.model.torchao_weights import convert_weight, is_convertible
from astra_fx.model.weight_access import is_quantized
from astra_fx.sparsity.patterns import Pattern
from astra_fx.verification.model import get_verified_plan

_MAX_LISTED_MISMATCHES = 3


def save(model: nn.Module, path: PathLike, *, pattern: str | Pattern | None = None) -> None:
    """Write the model's state to a packed file: exact, about half the size at 2:4, and in 8 bits after `quantize`.

    Args:
        model: A sparse model.
        path: The file, which is replaced atomically. It cannot be named ``model.safetensors``.
        pattern: For a model with no plan, such as one from a plain checkpoint, the pattern of its zeros.

    Returns:
        None.

    Raises:
        ValueError: If a weight violates its pattern.
        OSError: If the file cannot be written.

    Example:
        >>> import torch, astra_fx
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> _ = astra_fx.prune(model, [x])
        >>> astra_fx.save(model, "model.astra.safetensors")
        >>> bool(astra_fx.verify("model.astra.safetensors"))
        True
    """
    packed_format.write_packed_file(*gather_state(model, pattern), path)


def gather_state(model: nn.Module, pattern: str | Pattern | None = None) -> tuple[dict[str, Tensor], Plan]:
    """Return the state dict and the verified plan that `write_packed_file` takes."""
    inner_model = unwrap_model(model)
    plan = get_verified_plan(inner_model, "save the model", pattern, allow_torchao=True)
    with keep_cores_in_state_dict():
        state = inner_model.state_dict(keep_vars=True)
    # Keyed by identity, so that tied weights stay one tensor when they are gathered or unpacked.
    full_tensors = {
        id(tensor): tensor.to_dense_tensor() if isinstance(tensor, PackedTensor) else gather_full_tensor(tensor)
        for tensor in state.values()
        if isinstance(tensor, Tensor)
    }
    for name, weight in inner_model.named_parameters():
        if is_convertible(weight):
            full_tensors[id(weight)], plan[name] = convert_weight(weight, plan.get(name))
    return {name: full_tensors.get(id(entry), entry) for name, entry in state.items()}, plan


def load(model: ModuleT, path: PathLike) -> ModuleT:
    """Load a packed file, and its plan, into a model.

    Args:
        model: A model of the architecture that was saved. It is modified in place, and narrowed if that one was.
        path: A file that `save` wrote.

    Returns:
        The model.

    Raises:
        ValueError: If the file is corrupt, newer or saved from another architecture. The model is then unchanged.
        FileNotFoundError: If there is no such file.

    Example:
        >>> import torch, astra_fx
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> _ = astra_fx.prune(model, [x])
        >>> astra_fx.save(model, "model.astra.safetensors")
        >>> fresh = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> astra_fx.load(fresh, "model.astra.safetensors")(x).equal(model(x))
        True
    """
    inner_model = unwrap_model(model)
    state, plan = packed_format.read_packed_file(path)
    packed_format.verify_packed_state(state, plan).raise_if_failed(f"load {path}")
    with (
        match_narrowed_shapes(inner_model, state, plan),
        match_rotations(inner_model, state, plan, path),
        keep_cores_in_state_dict(),
    ):
        model_state, refs = inner_model.state_dict(keep_vars=True), get_parameter_refs(inner_model)
        check_state_compatible(state, model_state, refs, path)

    def unpack_entry(name: str) -> Tensor:
        stored, target = state[name], model_state[name]
        if not isinstance(stored, BitmaskTensor):
            return unpack_tensor(stored)
        # Decode directly into the parameter where possible: load_state_dict then has nothing to copy.
        is_writable = type(target) is nn.Parameter and target.is_cpu and target.is_contiguous()
        return stored.to_dense(target if is_writable and target.dtype == stored.dtype else None)

    names_by_id = {id(model_state[name]): name for name in state}  # Two threads must not write one tied parameter.
    tensors_by_id = dict(zip(names_by_id, map_in_threads(unpack_entry, list(names_by_id.values())), strict=True))
    torch.autograd.graph.increment_version(list(inner_model.parameters()))
    inner_model.load_state_dict({name: tensors_by_id[id(model_state[name])] for name in state})
    set_plan(inner_model, {name: weight_plan for name, weight_plan in plan.items() if name in refs})
    update_config_sizes(inner_model)
    sync_rotation_state(inner_model)
    register_swap_hooks(inner_model)
    return model


@contextlib.contextmanager
def match_rotations(model: nn.Module, state: Mapping[str, StoredTensor], plan: Plan, path: PathLike) -> Iterator[None]:
    """Rotate exactly the layers that ``state`` rotates, with uninitialized transforms. An exception rolls that back."""
    modules, core_names = dict(model.named_modules()), packed_format.find_transforms(state, plan)
    previous_rotations = [(layer, layer.transform, layer.reduce_dim) for layer in get_rotated_layers(model).values()]
    previous_transforms = {name: layer.transform for name, layer in modules.items() if isinstance(layer, Rotated)}
    transforms_by_id: dict[int, nn.Parameter] = {}
    with contextlib.ExitStack() as rollback:
        for layer, previous_transform, reduce_dim in previous_rotations:
            layer.restore_class()
            rollback.callback(Rotated.convert_layer, layer, previous_transform, reduce_dim)
        for name, core_name in core_names.items():
            layer_path, axes = name.rpartition(".")[0], plan[core_name].axes
            parameters = getattr(modules.get(layer_path), "_parameters", {})
            if TRANSFORM_KEY in parameters:  # The architecture has a parameter of this name, which is no rotation.
                continue
            weight = parameters.get("weight")
            if weight is None or axes is None or isinstance(modules[layer_path], DynamicSubclassMixin):
                raise ValueError(
                    f"{path} does not fit this model: it rotates {layer_path}, which is no plain layer here"
                )
            shape, transform = state[name].shape, previous_transforms.get(layer_path)
            is_assigned = any(transform is other for other in transforms_by_id.values())
            if transform is None or transform.shape != shape or is_assigned:
                transform = nn.Parameter(torch.empty(shape, dtype=weight.dtype, device=weight.device))
            transform = transforms_by_id.setdefault(id(state[name]), transform)
            Rotated.convert_layer(modules[layer_path], transform, axes.reduce_dim)
            rollback.callback(modules[layer_path].restore_class)  # type: ignore[arg-type]
        yield
        rollback.pop_all()


def check_state_compatible(
    state: Mapping[str, StoredTensor],
    model_state: Mapping[str, Tensor],
    refs: Mapping[str, list[ParameterRef]],
    path: PathLike,
    *,
    assign: bool = False,
) -> None:
    """Raise ValueError unless ``state`` can be copied into ``model_state``, or with ``assign`` can replace it."""
    tied_groups = [[ref.name for ref in tied_refs] for tied_refs in refs.values()]
    if mismatches := _find_mismatches(state, model_state, assign) or _find_untied_aliases(state, tied_groups):
        omitted_count = len(mismatches) - _MAX_LISTED_MISMATCHES
        suffix = f" (and {omitted_count} more)" if omitted_count > 0 else ""
        raise ValueError(f"{path} does not fit this model: {'; '.join(mismatches[:_MAX_LISTED_MISMATCHES])}{suffix}")


def _find_mismatches(state: Mapping[str, StoredTensor], model_state: Mapping[str, Tensor], assign: bool) -> list[str]:
    mismatches = [f"it lacks {name}" for name in model_state if name not in state]
    mismatches += [f"the model has no {name}" for name in state if name not in model_state]
    for name in [name for name in model_state if name in state]:
        stored, target = state[name], model_state[name]
        if stored.shape != target.shape:
            mismatches.append(f"its {name} is {list(stored.shape)}, and the model's {list(target.shape)}")
        elif assign:
            if stored.dtype.is_floating_point != target.dtype.is_floating_point:
                mismatches.append(f"its {name} is {stored.dtype}, and the model's {target.dtype}")
        elif target.is_meta:
            mismatches.append(f"{name} is on the meta device")
        elif is_quantized(target) and (target.dtype != stored.dtype or target.itemsize > 1):
            mismatches.append(f"{name} is quantized")
        elif stored.dtype != target.dtype and torch.promote_types(stored.dtype, target.dtype) != target.dtype:
            mismatches.append(f"its {name} is {stored.dtype}, which the model's {target.dtype} would round")
    return mismatches


def _find_untied_aliases(state: Mapping[str, StoredTensor], tied_groups: list[list[str]]) -> list[str]:
    return [
        f"the model ties {alias} to {name}, and the file does not"
        for name, *aliases in tied_groups
        for alias in aliases
        if name in state
        and state.get(alias, state[name]) is not state[name]
        and not unpack_tensor(state[alias]).equal(unpack_tensor(state[name]))
    ]
