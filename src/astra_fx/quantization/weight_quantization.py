"""Computes one weight's quantization parameters, 8-bit values and quantization error."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from astra_fx.quantization.activation_stats import ActivationStats
from astra_fx.quantization.rounding import (
    compute_pair_bounded_scales,
    compute_row_scales,
    fake_quantize_activations,
    round_values_,
    round_with_compensation,
)
from astra_fx.sparsity.qparams import DTYPE_NAMES, QuantizationParams, encode_floats, round_to_dtype

MAX_SQUARED_ERROR = 0.01
"""A layer stays in float if the relative squared error of its quantized output exceeds this."""


class QuantizationResult(NamedTuple):
    """The result for one weight. ``qparams`` and ``values`` are None if it stays in float."""

    error: float | None
    """The relative squared error of the quantized layer, if it was measured."""
    qparams: QuantizationParams | None = None
    values: Tensor | None = None
    float_fallback_reason: str | None = None


def create_float_fallback(reason: str, error: float | None = None) -> QuantizationResult:
    """Return the result for a weight that is not quantized because of ``reason``."""
    return QuantizationResult(error, float_fallback_reason=f"stays in float: {reason}")


def quantize_weight_only(matrix: Tensor, dtype: torch.dtype) -> QuantizationResult:
    """Quantize ``matrix`` by round-to-nearest, for embeddings and stacked experts, which have no input statistics."""
    row_scales, dtype_name = compute_row_scales(matrix, dtype), DTYPE_NAMES[dtype]
    values = round_values_(matrix / row_scales[:, None], dtype)
    error = float((values * row_scales[:, None] - matrix).square().sum() / matrix.square().sum().clamp_min(1e-30))
    if error > MAX_SQUARED_ERROR:
        return create_float_fallback(f"{dtype_name} would change it by {error:.1%}", error)
    qparams = QuantizationParams(
        encode_floats(row_scales), encode_floats(torch.ones(matrix.shape[1])), dtype_name=dtype_name
    )
    return QuantizationResult(error, qparams, round_to_dtype(values, dtype))


def quantize_with_activations(
    matrix: Tensor, stats: ActivationStats, input_scales: Tensor, dtype: torch.dtype, *, is_embedding: bool
) -> QuantizationResult:
    """Quantize a layer's ``matrix`` for inputs that are multiplied by ``input_scales``.

    With ``is_embedding``, the rows are also used for lookups, so they are rounded to nearest without compensation.
    """
    is_conv = stats.axes.is_conv
    values = matrix / input_scales
    row_scales = compute_pair_bounded_scales(values) if dtype == torch.int8 else compute_row_scales(values, dtype)
    values /= row_scales[:, None]
    if is_embedding:
        round_values_(values, dtype)
    else:
        values = round_with_compensation(values, stats.compute_hessian() * input_scales * input_scales[:, None], dtype)
    qparams = QuantizationParams(
        encode_floats(row_scales),
        encode_floats(input_scales),
        activation_min=float((stats.input_min * input_scales).amin()),
        activation_max=float((stats.input_max * input_scales).amax()),
        output_range_bytes=encode_floats(torch.stack([stats.output_min, stats.output_max])) if is_conv else b"",
        dtype_name=DTYPE_NAMES[dtype],
    )
    expected, scaled_inputs = stats.sample @ matrix.T, stats.sample * input_scales

    def compute_error(activations: Tensor) -> float:
        energy = expected.square().sum(1)
        squared_errors = ((activations @ values.T) * row_scales - expected).square().sum(1)
        # Tokens have equal importance, because a normalization follows. Pixels are weighted by their magnitude.
        min_energy = energy.mean() if is_conv else energy.median() / 4
        return float((squared_errors / energy.clamp_min(min_energy + 1e-30)).mean())

    # The patches of a convolution share the range of their image, for which that of the sample stands in.
    error = compute_error(fake_quantize_activations(scaled_inputs, (1,) if stats.axes.is_matrix else (0, 1), dtype))
    if not error <= MAX_SQUARED_ERROR:
        return create_float_fallback(f"{qparams.dtype_name} would change its output by {error:.1%}", error)
    if dtype == torch.int8:
        static_scale = qparams.get_int8_scale()
        is_static = compute_error((scaled_inputs / static_scale).round() * static_scale) <= MAX_SQUARED_ERROR
        qparams = dataclasses.replace(qparams, is_static=is_static)
    return QuantizationResult(error, qparams, round_to_dtype(values, dtype))
