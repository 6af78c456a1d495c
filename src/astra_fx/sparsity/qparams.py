"""The int8 or float8 quantization parameters of one weight.

A fake-quantized weight is ``values[o, i] * row_scales[o] * input_scales[i]``, with int8 or float8 values. A
kernel multiplies the activations by ``input_scales`` before it quantizes them, which smooths their outliers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from astra_fx._utils.key_table import KeyTable
from astra_fx.sparsity.layouts import Axes

QUANT_MAX = 127
"""The largest magnitude that `quantize` gives an int8 value. torchao's weights also have -128."""
DTYPE_NAMES = {torch.int8: "int8", torch.float8_e4m3fn: "float8"}
"""The names are stored."""
MAX_VALUES = {torch.int8: QUANT_MAX, torch.float8_e4m3fn: 448}
MIN_ROW_MAGNITUDE = 1e-30
"""It keeps the scale of a row of zeros positive."""
QPARAMS_KEYS = KeyTable(
    "quantization parameters",
    {
        "row_scale_bytes": "rows",
        "input_scale_bytes": "inputs",
        "activation_min": "low",
        "activation_max": "high",
        "is_static": "static",
        "output_range_bytes": "output_ranges",
        "dtype_name": "dtype",
    },
    optional=("output_range_bytes", "dtype_name"),
)


def round_to_dtype(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the nearest values in an 8-bit ``dtype``, saturating. ``scaled`` is overwritten."""
    if dtype == torch.int8:
        return scaled.round_().clamp_(-QUANT_MAX - 1, QUANT_MAX).to(dtype)
    return clear_negative_zeros(scaled.clamp_(-MAX_VALUES[dtype], MAX_VALUES[dtype]).to(dtype))


def clear_negative_zeros(values: Tensor) -> Tensor:
    """Replace ``-0.0`` in float8 ``values`` by ``+0.0``, in place, so that each zero has no set bit."""
    bits = values.view(torch.uint8)
    bits.masked_fill_(bits == 0x80, 0)
    return values


def quantize_rows(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the symmetrically quantized rows of a float32 ``matrix``, and their scales. A compiler can fuse this."""
    scales = matrix.abs().amax(-1).clamp_min(MIN_ROW_MAGNITUDE) / MAX_VALUES[dtype]
    scaled = matrix * scales.reciprocal()[..., None]
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scales


def dequantize_affine(values: Tensor, row_scales: Tensor, input_scales: Tensor) -> Tensor:
    """Return ``values`` times both scales in float32. All readers use this order, so their results are bit-equal."""
    return values.float() * row_scales[..., None] * input_scales


def decode_floats(data: bytes) -> Tensor:
    """Return the flat float32 tensor that `encode_floats` encoded as ``data``."""
    return torch.from_numpy(np.frombuffer(data, "<f4").copy())


def encode_floats(tensor: Tensor) -> bytes:
    """Return ``tensor`` as little-endian float32 bytes, which compare by value and pickle without torch."""
    return tensor.detach().float().cpu().numpy().astype("<f4").tobytes()


@dataclass(frozen=True, repr=False)
class QuantizationParams:
    """The scales of a weight in the shape of `Axes.to_matrices`, and the ranges of its inputs and outputs."""

    row_scale_bytes: bytes
    input_scale_bytes: bytes
    activation_min: float | None = None
    activation_max: float | None = None
    """The range of the scaled input over the calibration data; None if no data reached the weight."""
    is_static: bool = False
    """Whether that single range is accurate enough for all tokens, which ONNX and convolutions require."""
    output_range_bytes: bytes = b""
    """For a convolution, the minimum of each output channel, followed by the maximum of each."""
    dtype_name: str = "int8"
    """A value of `DTYPE_NAMES`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(QPARAMS_KEYS.rename_keys(state))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the quantized values."""
        return {name: dtype for dtype, name in DTYPE_NAMES.items()}[self.dtype_name]

    @property
    def row_scales(self) -> Tensor:
        """The scale of each row of each matrix, flattened."""
        return decode_floats(self.row_scale_bytes)

    @property
    def input_scales(self) -> Tensor:
        """The scale of each input feature."""
        return decode_floats(self.input_scale_bytes)

    @property
    def output_range(self) -> Tensor:
        """The minimum and maximum of each output channel, as ``[2, out]``."""
        return decode_floats(self.output_range_bytes).view(2, -1)

    def get_int8_scale(self) -> float:
        """Return the symmetric scale that maps the activation range into [-127, 127]."""
        return max(-(self.activation_min or 0.0), self.activation_max or 0.0, 1e-20) / QUANT_MAX

    def quantize_exact(self, weight: Tensor, axes: Axes) -> Tensor | None:
        """Return the 8-bit values of ``weight`` as ``[rows, in]``, or None unless they reproduce it exactly.

        A weight that was stored in 16 bits and then upcast, as by ``model.float()``, still counts as exact.
        """
        if weight.shape != axes.shape:
            return None
        matrix = axes.to_matrices(weight.detach()).flatten(0, 1)
        row_scales, input_scales = self.row_scales.to(weight.device), self.input_scales.to(weight.device)
        if matrix.shape != (len(row_scales), len(input_scales)):
            return None
        scaled = (matrix.float() / input_scales).div_(row_scales[:, None])
        values = round_to_dtype(scaled, self.dtype)
        del scaled  # Free the float32 temporary before dequantizing.
        dequantized = dequantize_affine(values, row_scales, input_scales)
        dtypes = (weight.dtype, torch.bfloat16, torch.float16)
        return values if any(dequantized.to(dtype).to(weight.dtype).equal(matrix) for dtype in dtypes) else None

    def dequantize_weight(self, values: Tensor, axes: Axes, dtype: torch.dtype) -> Tensor:
        """Return the weight for the 8-bit ``values``, in ``dtype``. This is the inverse of `quantize_exact`."""
        matrix = dequantize_affine(values, self.row_scales.to(values.device), self.input_scales.to(values.device))
        return axes.from_matrices(matrix.to(dtype)).contiguous()
