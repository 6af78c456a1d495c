"""Loads a packed state into a model on the meta device, converting each weight directly to its kernel's format."""

from __future__ import annotations

import dataclasses

import torch
from torch import nn

from astra_fx._utils.atomic_write import PathLike
from astra_fx._utils.dynamic_subclass import disable_fused_encoder_paths
from astra_fx._utils.memory import trim_heap
from astra_fx.export.checkpoint import check_state_compatible, match_rotations
from astra_fx.export.packed_format import StoredTensor, unpack_tensor, verify_packed_state
from astra_fx.export.quantized_weight import QuantizedWeight
from astra_fx.inference.accelerate import accelerate
from astra_fx.inference.kernel_selection import get_matmul_module, pack_quantized_values, pack_weights
from astra_fx.kernels.packed_module import PackedModule
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.model.module_swap import register_swap_hooks
from astra_fx.model.plan import Plan, get_parameter_refs, set_plan
from astra_fx.model.resizing import match_narrowed_shapes
from astra_fx.model.rotated import keep_cores_in_state_dict, sync_rotation_state


def load_packed_state_dict(
    model: nn.Module,
    state: dict[str, StoredTensor],
    plan: Plan,
    path: PathLike,
    device: torch.device,
    *,
    use_kernels: bool,
) -> None:
    """Replace the meta parameters of ``model`` by those in ``state``, in the model's dtypes.

    Each entry is removed from ``state`` as it is loaded, which bounds the peak memory. ``path`` is for error messages.
    """
    if use_kernels and device.type != "cpu":  # There, accelerate benchmarks each shape against the dense layer.
        load_packed_state_dict(model, state, plan, path, device, use_kernels=False)
        accelerate(model.requires_grad_(False))
        return
    verify_packed_state(state, plan).raise_if_failed(f"load {path}")
    with (
        match_narrowed_shapes(model, state, plan),
        match_rotations(model, state, plan, path),
        keep_cores_in_state_dict(),
    ):
        model_state, refs = model.state_dict(keep_vars=True), get_parameter_refs(model)
        check_state_compatible(state, model_state, refs, path, assign=True)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        module_path, _, key = name.rpartition(".")
        values = (unpack_tensor(state[name]) if name in state else buffer).to(device, buffer.dtype)
        setattr(model.get_submodule(module_path), key, values)
    for name, tied_refs in refs.items():
        stored, *_ = (state.pop(ref.name) for ref in tied_refs)
        weight = None
        if isinstance(stored, QuantizedWeight):
            stored = dataclasses.replace(stored, dtype=model_state[name].dtype)
            if use_kernels and name in plan:
                weight = pack_quantized_values(unpack_tensor(stored.values), tied_refs, plan[name], stored.dtype)
        if weight is None:
            values = unpack_tensor(stored).to(device, model_state[name].dtype)
            weight = nn.Parameter(values, model_state[name].requires_grad and not use_kernels)
        trim_heap()
        for _, module, key in tied_refs:
            module._parameters[key] = weight
        if isinstance(weight, PackedTensor):
            modules = dict.fromkeys(module for _, module, _ in tied_refs)
            PackedModule.install_weight(modules, weight)  # type: ignore[arg-type]
        elif use_kernels and name in plan and (plan[name].layout or plan[name].qparams):
            is_embedding = isinstance(get_matmul_module(tied_refs), nn.Embedding)
            stats = {} if is_embedding else pack_weights({name: (tied_refs, plan[name])}, None, force=False)
            plan[name] = plan[name].with_stats(stats[name]) if stats else plan[name]
    set_plan(model, {name: weight_plan for name, weight_plan in plan.items() if name in refs})
    disable_fused_encoder_paths(model, PackedModule)
    sync_rotation_state(model)
    register_swap_hooks(model)
