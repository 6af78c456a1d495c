"""A fake-quantized weight as a packed file stores it: 8-bit values, scale tensors and a JSON record."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from astra_fx._utils.key_table import KeyTable
from astra_fx.export.bitmask import BitmaskTensor
from astra_fx.model.plan import WeightPlan
from astra_fx.sparsity.counting import is_finite
from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.qparams import DTYPE_NAMES, QuantizationParams, decode_floats, encode_floats

_SCALE_SUFFIXES = {
    "row_scale_bytes": "::row_scales",
    "input_scale_bytes": "::input_scales",
    "output_range_bytes": "::output_ranges",
}
"""The suffix of the stored tensor for each field of `QuantizationParams`."""
_RECORD_KEYS = KeyTable(
    "quantization record",
    {"dtype_name": "dtype", "activation_min": "low", "activation_max": "high", "is_static": "static"},
)
_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


@dataclass(frozen=True)
class _Record:
    dtype_name: str
    activation_min: float | None
    activation_max: float | None
    is_static: bool


@dataclass(frozen=True)
class QuantizedWeight:
    """``values`` have the weight's shape, and are bitmask-encoded if the weight is sparse."""

    values: Tensor | BitmaskTensor
    qparams: QuantizationParams
    axes: Axes
    dtype: torch.dtype

    @classmethod
    def from_dense(cls, weight: Tensor, weight_plan: WeightPlan) -> QuantizedWeight | None:
        """Return None unless the quantization parameters of ``weight_plan`` represent ``weight`` exactly."""
        qparams, axes = weight_plan.qparams, weight_plan.axes
        if not (qparams and axes) or (values := qparams.quantize_exact(weight, axes)) is None:
            return None
        values = axes.from_matrices(values).cpu().contiguous()
        return cls(BitmaskTensor.from_dense(values) if weight_plan.layout else values, qparams, axes, weight.dtype)

    @property
    def shape(self) -> torch.Size:
        """The weight's shape."""
        return self.values.shape

    def to_dense(self) -> Tensor:
        """Return the dequantized weight in ``dtype``."""
        values = self.values.to_dense() if isinstance(self.values, BitmaskTensor) else self.values
        return self.qparams.dequantize_weight(self.axes.to_matrices(values).flatten(0, 1), self.axes, self.dtype)

    def to_tensors(self, name: str) -> dict[str, Tensor | BitmaskTensor]:
        """Return the tensors that a file stores for the weight ``name``."""
        scales = {
            name + suffix: decode_floats(getattr(self.qparams, field)) for field, suffix in _SCALE_SUFFIXES.items()
        }
        return {f"{name}::{self.qparams.dtype_name}": self.values, **scales}

    def to_record(self) -> dict[str, Any]:
        """Return the JSON record that a file stores with `to_tensors`."""
        qparams = self.qparams
        record = _Record(str(self.dtype), qparams.activation_min, qparams.activation_max, qparams.is_static)
        return _RECORD_KEYS.to_stored(record)

    @classmethod
    def pop_from_state(
        cls, name: str, state: dict[str, Any], stored_record: Mapping[str, Any], axes: Axes
    ) -> QuantizedWeight:
        """Remove the tensors of the weight ``name`` from ``state``. Raise ValueError if they are inconsistent."""
        record = _Record(**_RECORD_KEYS.from_stored(stored_record))
        dtype_name = "float8" if f"{name}::float8" in state else "int8"
        values = state.pop(f"{name}::{dtype_name}")
        has_valid_shape = values.shape == axes.shape and axes.reduce_dim in range(len(axes.shape))
        if DTYPE_NAMES.get(values.dtype) != dtype_name or not has_valid_shape:
            raise ValueError(
                f"{name}: expected {dtype_name} values for {axes}, got {values.dtype} of {list(values.shape)}"
            )
        if not is_finite(values.values if isinstance(values, BitmaskTensor) else values):
            raise ValueError(f"{name}: expected finite {dtype_name} values, got a NaN")
        matrix_count, out_features, in_features = axes.to_matrices(torch.empty(axes.shape, device="meta")).shape
        sizes = matrix_count * out_features, in_features, 2 * out_features if axes.is_conv else 0
        scale_bytes = {}
        for (field, suffix), size in zip(_SCALE_SUFFIXES.items(), sizes, strict=True):
            scales = state.pop(name + suffix)
            _check_scales(name + suffix, scales, size, must_be_positive=field != "output_range_bytes")
            scale_bytes[field] = encode_floats(scales)
        bounds = [record.activation_min, record.activation_max]
        has_range = all(isinstance(bound, float) and math.isfinite(bound) for bound in bounds)
        if not (has_range or (bounds == [None, None] and not axes.is_conv and not record.is_static)):
            raise ValueError(f"{name}: expected a finite activation range, got {bounds}")
        qparams = QuantizationParams(
            activation_min=record.activation_min,
            activation_max=record.activation_max,
            is_static=record.is_static is True,
            dtype_name=dtype_name,
            **scale_bytes,
        )
        return cls(values, qparams, axes, _DTYPES[record.dtype_name])


def _check_scales(name: str, scales: Tensor, size: int, *, must_be_positive: bool) -> None:
    if scales.shape != (size,) or scales.dtype != torch.float32:
        raise ValueError(f"{name}: expected float32 of [{size}], got {scales.dtype} of {list(scales.shape)}")
    if not is_finite(scales) or (must_be_positive and not (scales > 0).all()):
        requirement = "finite and positive" if must_be_positive else "finite"
        raise ValueError(f"{name}: expected {requirement} values, got {float(scales.min())} to {float(scales.max())}")
