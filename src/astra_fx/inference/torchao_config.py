"""`SemiStructuredConfig`, for torchao's ``quantize_``. Importing this module imports torchao, which takes seconds."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchao.core.config import AOBaseConfig
from torchao.quantization.transform_module import register_quantize_module_handler
from torchao.utils import TorchAOBaseTensor

from astra_fx.inference.accelerate import accelerate_weights, check_float8_support
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.model.plan import WeightPlan, get_weight_plan
from astra_fx.model.rotated import Rotated
from astra_fx.model.torchao_weights import is_convertible
from astra_fx.model.weight_access import check_not_quantized, get_weight_values
from astra_fx.planning.rules import infer_axes
from astra_fx.sparsity.patterns import Pattern
from astra_fx.verification.result import verify_by_plan, verify_by_values


class SemiStructuredTensor(PackedTensor, TorchAOBaseTensor):
    """The packed weight that ``quantize_`` installs. Its module repacks it for any device that has a kernel."""

    follows_device = True

    def dequantize(self, output_dtype: torch.dtype | None = None) -> Tensor:
        """Return the dense weight, as torchao's own tensors do."""
        return self.to_dense_tensor().to(output_dtype or self.dtype)


@dataclass
class SemiStructuredConfig(AOBaseConfig):
    """Makes ``torchao.quantization.quantize_`` verify each sparse weight and pack it, on a CPU or on CUDA.

    It does not prune, and leaves dense weights alone. A layer is packed as by ``accelerate(force=True)``: in int8 or
    float8 if `quantize` or torchao has quantized it. `report` gives the reason if no kernel can serve it.

    Args:
        pattern: For a model with no plan, such as one from a plain checkpoint, the pattern of its zeros.
        float8: On CUDA, run the sparse layers in float8, which rounds.

    Raises:
        ValueError: From ``quantize_``, if a weight violates its pattern, or ``float8`` lacks its hardware.

    Example:
        >>> import torch, astra_fx
        >>> from torchao.quantization import quantize_
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> _ = astra_fx.prune(model, [x])
        >>> expected = model(x)
        >>> quantize_(model, astra_fx.SemiStructuredConfig())
        >>> torch.allclose(model(x), expected, atol=1e-5)
        True
    """

    pattern: str | Pattern | None = None
    float8: bool = False

    def __post_init__(self) -> None:
        Pattern.parse(self.pattern)


@register_quantize_module_handler(SemiStructuredConfig)
def _pack_module(module: nn.Module, config: SemiStructuredConfig, *, parameter_name: str = "weight") -> nn.Module:
    """torchao passes ``parameter_name`` for a key of ``FqnToConfig`` that matches a parameter."""
    layer = module.core if isinstance(module, Rotated) else module
    if parameter_name != "weight":  # No kernel serves another parameter.
        return module
    if layer._parameters.get("weight") is None:
        raise ValueError(f"filter_fn: expected it to select layers with a weight, got a {type(module).__name__}")
    if weight_plan := _get_verified_weight_plan(layer, config.pattern):
        if config.float8:
            check_float8_support([layer.get_parameter("weight")])
        plan = {"weight": weight_plan}
        accelerate_weights(layer, plan, None, force=True, float8=config.float8, tensor_class=SemiStructuredTensor)
    return module


def _get_verified_weight_plan(layer: nn.Module, pattern: str | Pattern | None) -> WeightPlan | None:
    """Return the plan of a sparse weight, inferred from its zeros if it has none. Return None for a dense weight."""
    weight_plan, values = get_weight_plan(layer, "weight"), get_weight_values(layer, "weight")
    action = f"pack a {type(layer).__name__} of the shape {list(values.shape)}"
    if weight_plan is None:
        axes = infer_axes(layer).get("weight")
        result = verify_by_values([("weight", values, axes)], pattern)
        if axes is None or result.dense:
            return None
        result.raise_if_failed(action)
        weight_plan = WeightPlan(axes, Pattern.parse(pattern).to_layout(axes))
    elif weight_plan.layout is None:
        return None
    elif not weight_plan.layout.pool:  # One layer cannot violate a budget that it shares with others.
        verify_by_plan({"weight": weight_plan}, lambda _: values, pattern).raise_if_failed(action)
    if not is_convertible(weight := layer.get_parameter("weight")):
        check_not_quantized("weight", weight)
    return weight_plan
