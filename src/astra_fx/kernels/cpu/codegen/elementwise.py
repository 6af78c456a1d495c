"""Rounding, the exponential and the activation functions, on float32 vectors of any length."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from astra_fx.kernels.cpu.codegen.values import I32, Value

ROUNDING_OFFSET = 1.5 * 2**23
"""Adding this rounds a float32 to an integer, which is then in the lowest bits of the sum."""
LOG2_E = math.log2(math.e)
_GELU_RANGE = 5.5


def get_integer_bits(values: Value) -> Value:
    """Return the bits of float32 values as int32."""
    return values.cast_bits(ir.VectorType(I32, values.lane_count) if values.lane_count else I32)


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """``coefficients`` start with the constant term."""
    result = x.create_constant(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result.multiply_add(x, coefficient)
    return result


def _fit_polynomial(
    function: Callable[..., Any], weight: Callable[..., Any], low: float, high: float, degree: int
) -> Any:
    points = low + (high - low) * (1 + np.cos(np.linspace(0, np.pi, 400))) / 2
    return np.polynomial.polynomial.polyfit(points, function(points), degree, w=weight(points))


def compute_exp2(x: Value, degree: int = 5) -> Value:
    """Return ``2 ** x`` for x up to 127, and 0 below -126. The relative error is 2e-7 at degree 5 and 1e-4 at 3."""
    x = x.clamp_min(-127.0)
    shifted = x + (ROUNDING_OFFSET + 127)
    fraction = x - (shifted - (ROUNDING_OFFSET + 127))
    power = (get_integer_bits(shifted) << 23).cast_bits(x.type)
    return power * _evaluate_polynomial(fraction, _fit_polynomial(np.exp2, lambda t: np.exp2(-t), -0.5, 0.5, degree))


def _compute_gelu(x: Value, is_precise: bool) -> Value:
    """``max(x, 0) - |x| * tail(|x|)``, with a polynomial for the logarithm of the normal distribution's tail."""
    tail = np.vectorize(lambda t: math.erfc(t / math.sqrt(2)) / 2)
    coefficients = _fit_polynomial(
        lambda t: np.log2(tail(t)), lambda t: tail(t) * (t + 0.2) + 1e-6, 0, _GELU_RANGE, 6 if is_precise else 3
    )
    magnitude = x.call_intrinsic("fabs").clamp_max(_GELU_RANGE)
    tail_mass = compute_exp2(_evaluate_polynomial(magnitude, coefficients), 5 if is_precise else 3)
    return (-magnitude).multiply_add(tail_mass, x.clamp_min(0.0))


def apply_smooth_activation(name: str, x: Value, *, is_precise: bool) -> Value:
    """Apply gelu, gelu_tanh or silu. Unless ``is_precise``, the error is up to 2e-4, far below an int8 step."""
    if name == "gelu":
        return _compute_gelu(x, is_precise)
    slope = -LOG2_E * 2 * math.sqrt(2 / math.pi)
    exponent = x * (x * x).multiply_add(0.044715 * slope, slope) if name == "gelu_tanh" else x * -LOG2_E
    return x / (1.0 + compute_exp2(exponent.clamp_max(126.0), 5 if is_precise else 3))
