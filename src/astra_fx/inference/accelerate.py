"""`accelerate`: moves a model's sparse and quantized layers onto their fastest kernels."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from astra_fx._utils.dynamic_subclass import disable_fused_encoder_paths
from astra_fx._utils.model_calls import ModuleT
from astra_fx.inference.autotune import TensorSpec, measure_rotation_overhead, record_input_specs
from astra_fx.inference.kernel_selection import get_matmul_module, pack_weights
from astra_fx.inference.merging import merge_sibling_weights
from astra_fx.kernels.cuda import runtime
from astra_fx.kernels.cuda.dense import MIN_FLOAT8_CAPABILITY
from astra_fx.kernels.packed_module import PackedModule
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.model.plan import ParameterRef, Plan, get_parameter_refs, get_sparse_names, set_plan, unwrap_model
from astra_fx.model.rotated import Rotated, get_layers_by_core_name
from astra_fx.model.torchao_weights import convert_weight, is_convertible
from astra_fx.model.weight_access import check_not_scripted
from astra_fx.model.weight_stats import WeightStats
from astra_fx.runtime.sparse_module import detach_searches
from astra_fx.sparsity.patterns import Pattern
from astra_fx.verification.model import get_verified_plan


def accelerate(
    model: ModuleT,
    example_inputs: Any = None,
    *,
    float8: bool = False,
    force: bool = False,
    merge: bool = False,
    pattern: str | Pattern | None = None,
) -> ModuleT:
    """Run the sparse and the quantized layers on their fastest kernels, for inference.

    `report` then gives each layer's kernel and speedup, or why it stayed dense. ``state_dict()`` is unchanged,
    except that a weight in torchao's int8 or float8 reads as a float tensor of the same values once it is packed.

    Args:
        model: A sparse model. It is modified in place.
        example_inputs: An input of the size that you serve. Each distinct layer is timed on it on each
            kernel that can serve it, and dense. Without one, the layer's size decides on a CPU, and synthetic
            inputs on a GPU.
        float8: On CUDA, run the sparse layers in float8, which rounds.
        force: Pack every layer that a kernel can serve, faster or not. On CUDA, pass it for a model that you will
            compile: the timing is of uncompiled layers.
        merge: On CUDA, pack layers that read one input as one matrix, for ``backend="astra"``, which then runs one
            matmul for them. Without that backend, each of the layers computes the whole product, which is slower.
        pattern: For a model with no plan, such as one from a plain checkpoint, the pattern of its zeros.

    Returns:
        The model.

    Raises:
        ValueError: If a weight violates its pattern, or ``float8`` lacks its hardware.

    Example:
        >>> import torch, astra_fx
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> _ = astra_fx.prune(model, [x])
        >>> expected = model(x)
        >>> torch.allclose(astra_fx.accelerate(model, (x,))(x), expected, atol=1e-5)
        True
    """
    inner_model = unwrap_model(model)
    check_not_scripted(inner_model)
    plan = get_verified_plan(inner_model, "accelerate the model", pattern, allow_torchao=True)
    if float8:
        check_float8_support(inner_model.get_parameter(name) for name in get_sparse_names(plan))
    accelerate_weights(inner_model, plan, example_inputs, force=force, float8=float8)
    if merge:
        merge_sibling_weights(inner_model, inner_model)
    return model


def check_float8_support(weights: Iterable[Tensor]) -> None:
    """Raise ValueError unless one of ``weights`` is on a device with float8 tensor cores."""
    devices = {weight.device for weight in weights}
    if all(runtime.get_capability(device) < MIN_FLOAT8_CAPABILITY for device in devices):
        raise ValueError(
            "float8=True: expected the model on a CUDA device of compute capability 8.9 or more, such as an H100, "
            f"got it on {' and '.join(sorted(map(str, devices)))}"
        )


def accelerate_weights(
    model: nn.Module,
    plan: Plan,
    example_inputs: Any,
    *,
    force: bool,
    float8: bool,
    tensor_class: type[PackedTensor] = PackedTensor,
) -> None:
    """Pack the weights in a verified ``plan`` as ``tensor_class``, and store the plan with the outcomes."""
    refs = get_parameter_refs(model)
    modules = {name: get_matmul_module(refs[name]) for name, entry in plan.items() if entry.layout or entry.qparams}
    input_specs = None if example_inputs is None else record_input_specs(model, example_inputs, modules)
    detach_searches(model)
    names_by_shape: dict[Any, list[str]] = {}
    for name, module in modules.items():
        if not isinstance(module, nn.Embedding):
            names_by_shape.setdefault(model.get_parameter(name).shape, []).append(name)
    stats: dict[str, WeightStats] = {}
    for names in names_by_shape.values():  # One shape at a time, so that packed weights are never all dense at once.
        with contextlib.ExitStack() as stack:
            for name in names:
                if is_convertible(model.get_parameter(name)):
                    stack.enter_context(_convert_until_packed(refs[name], plan))
            weights = {name: (refs[name], plan[name]) for name in names}
            stats |= pack_weights(weights, input_specs, force=force, float8=float8, tensor_class=tensor_class)
    disable_fused_encoder_paths(model, PackedModule)
    overheads = _measure_rotation_overheads(model, input_specs or {})
    for name, measured in stats.items():
        updated = dataclasses.replace(
            plan[name].stats,
            speedup=measured.speedup,
            dense_fallback_reason=measured.dense_fallback_reason,
            rotation_overhead=overheads.get(name),
        )
        plan[name] = dataclasses.replace(plan[name], stats=updated)
    set_plan(model, plan)


@contextlib.contextmanager
def _convert_until_packed(refs: list[ParameterRef], plan: Plan) -> Iterator[None]:
    """Replace a torchao weight by its float values, and update ``plan``. Undo both unless the context packs it."""
    name, module, key = refs[0]
    original_weight, original_plan = module.get_parameter(key), plan[name]
    values, plan[name] = convert_weight(original_weight, original_plan)
    describe_weight = vars(module).pop("extra_repr", None)  # torchao sets it, to describe its own tensor.

    def assign_weight(weight: nn.Parameter) -> None:
        for ref in refs:
            ref.module._parameters[ref.key] = weight

    assign_weight(nn.Parameter(values, requires_grad=False))
    try:
        yield
    finally:
        if not isinstance(module.get_parameter(key), PackedTensor):
            assign_weight(original_weight)
            plan[name] = original_plan
            vars(module).update({"extra_repr": describe_weight} if describe_weight else {})


def _measure_rotation_overheads(model: nn.Module, input_specs: Mapping[str, TensorSpec]) -> dict[str, float]:
    """Return the relative time that each rotated weight's transform adds. Siblings share one, as when compiled."""
    siblings: dict[Tensor, dict[str, Rotated]] = {}
    for name, layer in get_layers_by_core_name(model).items():
        if name in input_specs:
            siblings.setdefault(layer.transform, {})[name] = layer
    cache: dict[Any, float] = {}
    overheads: dict[str, float] = {}
    for layers in siblings.values():
        cache_key = (repr(list(layers.values())), input_specs[next(iter(layers))])
        if cache_key not in cache:
            cache[cache_key] = measure_rotation_overhead(list(layers.values()), cache_key[1])
        overheads |= dict.fromkeys(layers, cache[cache_key])
    return overheads
