"""Reading and validating weights that may be sharded, packed or quantized."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.model.dtensor_utils import gather_full_tensor, to_local
from astra_fx.model.plan import Plan, group_by_pool
from astra_fx.sparsity.counting import is_finite
from astra_fx.sparsity.scopes import NON_FINITE_MESSAGE


def is_quantized(tensor: Tensor) -> bool:
    """Return whether ``tensor`` has an 8-bit dtype or is a torchao tensor subclass."""
    return tensor.itemsize == 1 or type(tensor).__module__.startswith("torchao")


def check_materialized(name: str, tensor: Tensor) -> None:
    """Raise ValueError, naming ``name``, if ``tensor`` is lazy or on the meta device."""
    if isinstance(tensor, nn.UninitializedParameter):
        raise ValueError(f"{name} is not initialized: run one batch through the lazy module first")
    if tensor.is_meta:
        raise ValueError(
            f"{name} is on the meta device and has no values: load or initialize the model first. If device_map has "
            "offloaded it, load the model into host memory without device_map, and pass device= to prune"
        )


def to_dense_tensor(name: str, tensor: Tensor) -> Tensor:
    """Return ``tensor`` gathered, unpacked or dequantized, as a regular tensor. Errors refer to it as ``name``."""
    check_materialized(name, tensor)
    if isinstance(tensor, PackedTensor):
        return tensor.to_dense_tensor()
    if not is_quantized(tensor):
        return gather_full_tensor(tensor)
    return (tensor.float() if tensor.itemsize == 1 else tensor.dequantize()).detach()


def get_weight_values(model: nn.Module, name: str) -> Tensor:
    """Return the parameter ``name`` of ``model`` as a regular dense tensor."""
    return to_dense_tensor(name, model.get_parameter(name))


def check_not_quantized(name: str, tensor: Tensor) -> None:
    """Raise ValueError, naming ``name``, if ``tensor`` is quantized."""
    if is_quantized(tensor):
        raise ValueError(
            f"{name} is quantized ({type(tensor).__name__}, {tensor.dtype}): work on the float model, and quantize "
            "it afterwards"
        )


def check_same_device(weights: Mapping[str, Tensor]) -> None:
    """Raise ValueError unless the ``weights`` of a pool, which are ranked together, are on one device."""
    if len(names_by_device := {weight.device: name for name, weight in weights.items()}) > 1:
        locations = " and ".join(f"{name} is on {device}" for device, name in names_by_device.items())
        raise ValueError(f"weights that share a budget need one device, but {locations}: choose a per-layer pattern")


def check_not_scripted(model: nn.Module) -> None:
    """Raise TypeError if ``model`` is TorchScript, which runs no Python hooks or layers."""
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is TorchScript: work on the Python model, and script or trace it afterwards")


def check_model_weights(model: nn.Module, plan: Plan | None = None) -> None:
    """Raise unless all parameters of ``model`` are materialized and the sparse weights in ``plan`` can be modified."""
    check_not_scripted(model)
    for name, weight in model.named_parameters():
        check_materialized(name, weight)
        if not (plan and name in plan and plan[name].layout):
            continue
        values = to_local(weight)
        check_not_quantized(name, values)
        if type(values) is not Tensor or not values.is_floating_point():
            raise ValueError(
                f"{name} is quantized or packed ({type(values).__name__}, {values.dtype}): make the float model "
                "sparse, and quantize or accelerate it afterwards"
            )
        if not is_finite(values):
            raise ValueError(f"{name} {NON_FINITE_MESSAGE}")
    for pool in group_by_pool(plan or {}):
        check_same_device({name: model.get_parameter(name) for name in pool})
