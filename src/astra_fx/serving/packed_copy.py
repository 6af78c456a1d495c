"""A float32 copy of a model whose layers are packed for the operator library. The original is not modified."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from astra_fx._utils.dynamic_subclass import disable_fused_encoder_paths
from astra_fx.inference.kernel_selection import pack_weights
from astra_fx.kernels.cpu.gemm import CpuGemmKernel
from astra_fx.kernels.cpu.int8_embedding import Int8EmbeddingKernel
from astra_fx.kernels.packed_module import PackedModule, copy_module_shallowly
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.kernels.problem import GemmProblem
from astra_fx.model.plan import Plan, get_parameter_refs
from astra_fx.runtime.sparse_module import ForwardHook, SparseModule


def to_cpu_float32(tensor: Tensor) -> Tensor:
    """Return ``tensor`` on the CPU, and in float32 if it has a floating-point dtype."""
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def create_float32_copy(model: nn.Module) -> nn.Module:
    """Return a copy of an unpacked ``model`` with no search attached. Float32 CPU tensors share their memory."""
    return _copy_member(model, {})


def _copy_member(member: Any, copies: dict[int, Any]) -> Any:
    """Copy a module or a tensor once, so that ties remain."""
    if member is None or id(member) in copies:
        return copies.get(id(member))
    if isinstance(member, Tensor):
        values = to_cpu_float32(member)
        copies[id(member)] = nn.Parameter(values, requires_grad=False) if isinstance(member, nn.Parameter) else values
        return copies[id(member)]
    module = copies[id(member)] = copy_module_shallowly(member)
    for members in (module._parameters, module._buffers, module._modules):
        members.update({key: _copy_member(child, copies) for key, child in members.items()})
    for key, hook in member._forward_pre_hooks.items():
        if isinstance(hook, ForwardHook):
            del module._forward_pre_hooks[key]
    if isinstance(module, SparseModule):
        module.restore_class()
    return module


def pack_for_library(model: nn.Module, plan: Plan) -> None:
    """Pack each layer that the library serves, and each quantized embedding, in place."""
    refs = get_parameter_refs(model)
    for name, weight_plan in plan.items():
        modules = list(dict.fromkeys(module for _, module, _ in refs[name]))
        is_table = all(key == "weight" and _is_plain_embedding(module) for _, module, key in refs[name])
        if is_table and weight_plan.qparams and weight_plan.qparams.dtype == torch.int8 and weight_plan.axes:
            problem = GemmProblem(weight_plan.axes, qparams=weight_plan.qparams)
            values = weight_plan.qparams.quantize_exact(model.get_parameter(name), weight_plan.axes)
            if values is not None:
                weight = PackedTensor.from_matrix(values, Int8EmbeddingKernel, problem, torch.float32)
                PackedModule.install_weight(modules, weight)
        elif weight_plan.layout or weight_plan.qparams:
            pack_weights({name: (refs[name], weight_plan)}, None, force=True)
            if isinstance(layer := modules[0], PackedModule) and not issubclass(layer.descriptor.kernel, CpuGemmKernel):
                layer.restore_class()
    disable_fused_encoder_paths(model, PackedModule)


def _is_plain_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and module.max_norm is None
