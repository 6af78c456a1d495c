"""Chooses the input scales that migrate activation outliers into the weights (SmoothQuant, Xiao et al. 2023).

The migration strength is chosen per input, to minimize the estimated rounding noise on a sample of its rows.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from astra_fx.quantization.activation_stats import ActivationStats
from astra_fx.quantization.weight_quantization import MAX_SQUARED_ERROR
from astra_fx.sparsity.qparams import QUANT_MAX

_MIGRATION_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_STATIC_ERROR_WEIGHT = 0.05
"""For a linear layer, the coefficient of the static per-tensor error (ONNX) relative to the per-token error (CPU)."""
_MIN_RELATIVE_MAGNITUDE = 0.1
"""The floor on a feature's magnitude, relative to the median: a feature that is small here may be large on new data."""


def choose_input_scales(stats: ActivationStats, matrix: Tensor, *, is_embedding: bool) -> Tensor:
    """Return one scale per input feature for ``matrix``, the stacked ``[out, in]`` weights that share the input.

    With ``is_embedding``, the rows are also used for lookups, so their rounding error counts directly.
    """
    inputs = stats.sample
    if stats.axes.is_conv:  # A normalization layer follows, so all output channels have equal importance.
        matrix = matrix / (inputs @ matrix.T).square().mean(0).sqrt().clamp_min(1e-20)[:, None]
    output_energy = (inputs @ matrix.T).square().sum(1)
    output_energy = output_energy.clamp_min(output_energy.median() / 4 + 1e-30)
    magnitudes, column_energy = matrix.abs(), matrix.square().sum(0)
    nonzero_mask = (matrix != 0).float()

    def estimate_noise(scales: Tensor) -> float:
        scaled = inputs * scales
        weight_noise = ((magnitudes / scales).amax(1) / QUANT_MAX).square() @ nonzero_mask
        noise_gain = (scaled != 0).float() @ (column_energy / scales.square())
        dynamic_range_squared = (scaled.amax(1).clamp_min(0) - scaled.amin(1).clamp_max(0)).square()
        static_range_squared = ((stats.input_max * scales).amax() - (stats.input_min * scales).amin()).square()
        # Rounding with scale s adds noise of variance s**2 / 12.
        weight_error, dynamic_error, static_error = (
            (term / output_energy).mean() / 12
            for term in (
                scaled.square() @ weight_noise,
                noise_gain * dynamic_range_squared / 255**2,
                noise_gain * static_range_squared / 255**2,
            )
        )
        if stats.axes.is_conv:
            activation_error = static_error
        else:
            activation_error = dynamic_error + _STATIC_ERROR_WEIGHT * static_error.clamp_max(MAX_SQUARED_ERROR)
        total_error = weight_error + activation_error
        if is_embedding:
            total_error += weight_noise @ scales.square() / column_energy.sum() / 12
        return float(total_error.nan_to_num(math.inf))

    row_normalized = magnitudes / magnitudes.amax(1, keepdim=True).clamp_min(1e-30)
    weight_magnitude = _normalize_magnitudes(stats.broadcast_channel_max(row_normalized.square().mean(0).sqrt()))
    candidates = [torch.ones_like(weight_magnitude)]
    for magnitude in (stats.input_max.maximum(-stats.input_min), inputs.abs().quantile(0.98, dim=0)):
        magnitude = _normalize_magnitudes(stats.broadcast_channel_max(magnitude))
        candidates += [weight_magnitude ** (1 - strength) / magnitude**strength for strength in _MIGRATION_STRENGTHS]
    best_scales = min(candidates, key=estimate_noise)
    return best_scales / best_scales.median()


def _normalize_magnitudes(magnitudes: Tensor) -> Tensor:
    median = magnitudes[magnitudes > 0].median() if magnitudes.any() else 1.0
    return (magnitudes / median).clamp_min(_MIN_RELATIVE_MAGNITUDE)
