"""Converts weights that torchao has quantized to int8 or float8 into fake-quantized ones, without importing torchao."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from astra_fx.model.plan import WeightPlan
from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.qparams import DTYPE_NAMES, QuantizationParams, encode_floats


def is_convertible(weight: Tensor) -> bool:
    """Return whether ``weight`` is a matrix in torchao's plain int8 or float8 layout."""
    tensor_class = type(weight)
    is_supported = tensor_class.__name__ in ("Int8Tensor", "Float8Tensor") and weight.dim() == 2
    return is_supported and tensor_class.__module__.startswith("torchao.")


def convert_weight(weight: Any, weight_plan: WeightPlan | None) -> tuple[Tensor, WeightPlan]:
    """Return the float values of a weight that `is_convertible`, and its updated plan.

    The plan gets quantization parameters if they hold torchao's values unchanged and torchao also rounds the
    activations. Otherwise the layer is a float one, so that a weight-only model loses no further accuracy.
    """
    axes = Axes(tuple(weight.shape), reduce_dim=1)
    weight_plan = weight_plan or WeightPlan(axes, skip_reason="has no plan")
    out_features, in_features = weight.shape
    zero_point, input_scales = getattr(weight, "zero_point", None), getattr(weight, "act_pre_scale", None)
    input_scales = torch.ones(in_features) if input_scales is None else input_scales.float().cpu().expand(in_features)
    is_symmetric = zero_point is None or not zero_point.any()
    has_row_scales = weight.scale.numel() == 1 or weight.scale.shape == (out_features, 1)
    is_representable = is_symmetric and has_row_scales and weight.qdata.dtype in DTYPE_NAMES
    if not (is_representable and weight.act_quant_kwargs and weight_plan.axes == axes):
        values = weight.dequantize().detach() * input_scales.to(weight.device)
        return values.to(weight.dtype), dataclasses.replace(weight_plan, qparams=None)
    row_scales = weight.scale.detach().float().flatten().expand(out_features)
    is_zero_row = ~(row_scales > 0)  # torchao gives such a float8 row the scale 0, and NaN values.
    qparams = QuantizationParams(
        encode_floats(row_scales.masked_fill(is_zero_row, 1)),
        encode_floats(input_scales),
        dtype_name=DTYPE_NAMES[weight.qdata.dtype],
    )
    values = qparams.dequantize_weight(weight.qdata.float().masked_fill(is_zero_row[:, None], 0), axes, weight.dtype)
    return values, dataclasses.replace(weight_plan, qparams=qparams)
