"""Converts between torch matrices and the packed CPU layout."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from astra_fx.kernels.cpu import jit
from astra_fx.kernels.cpu.isa import InstructionSet, get_host_isa
from astra_fx.kernels.cpu.packing_format import (
    CORRECTION_BYTES,
    PackingFormat,
    compute_max_packed_bytes,
    compute_weight_layout,
)
from astra_fx.sparsity.counting import count_true
from astra_fx.sparsity.qparams import dequantize_affine

_VALUE_DTYPES = {"int8": torch.int8, "bfloat16": torch.bfloat16, "float32": torch.float32, "narrow": torch.bfloat16}


def require_host_isa() -> InstructionSet:
    """Return the host's instruction set, or raise if it has none that the kernels support."""
    if (isa := get_host_isa()) is None:
        raise RuntimeError("the CPU kernels need x86-64 with AVX2 and FMA, which this CPU does not have")
    return isa


def fits_format(matrix: Tensor, packing_format: PackingFormat) -> bool:
    """Return whether no window of ``matrix`` has more nonzeros than the format keeps."""
    if packing_format.is_dense:
        return True
    window = packing_format.window
    return all(  # Most formats that do not fit fail on the first row.
        int(count_true(F.pad(rows.bool(), (0, -matrix.shape[1] % window)).reshape(-1, window), 1).amax())
        <= packing_format.kept
        for rows in (matrix[:1], matrix)
    )


def pack_matrix(
    matrix: Tensor, packing_format: PackingFormat, row_scales: Tensor | None = None, input_scales: Tensor | None = None
) -> Tensor:
    """Return the packed bytes of an ``[out_features, in_features]`` matrix. int8 requires both scales."""
    (out_features, in_features), scales = matrix.shape, []
    if packing_format.dtype == "int8":
        scales = [torch.as_tensor(values).float().contiguous() for values in (row_scales, input_scales)]
        if [values.shape for values in scales] != [(out_features,), (in_features,)]:
            shapes = [list(values.shape) for values in scales]
            raise ValueError(f"scales: expected shapes [{out_features}] and [{in_features}], got {shapes}")
    values = matrix.to("cpu", _VALUE_DTYPES[packing_format.dtype]).contiguous()
    capacity = compute_max_packed_bytes(packing_format.info, out_features, in_features)
    data = torch.empty(capacity, dtype=torch.uint8, device="cpu")
    byte_count = jit.load_function("packing", require_host_isa(), "pack_weight", 7)(
        jit.get_format_info_address(packing_format, with_microkernel=False),
        values.data_ptr(),
        out_features,
        in_features,
        *([values.data_ptr() for values in scales] or [0, 0]),
        data.data_ptr(),
    )
    if byte_count < 0:
        raise ValueError(f"matrix: expected at most {packing_format.kept} nonzeros per {packing_format.window} weights")
    return data if byte_count == capacity else data[:byte_count].clone()


def check_packed_size(byte_count: int, packing_format: PackingFormat, out_features: int, in_features: int) -> None:
    """Raise unless a packed weight of this shape can have ``byte_count`` bytes."""
    layout = compute_weight_layout(packing_format.info, out_features, in_features)
    max_bytes = compute_max_packed_bytes(packing_format.info, out_features, in_features)
    if not layout.corrections <= byte_count <= max_bytes or (byte_count - layout.corrections) % CORRECTION_BYTES:
        raise RuntimeError(
            f"weight: expected {layout.corrections} bytes plus corrections for shape [{out_features}, {in_features}] "
            f"in format {packing_format.name}, got {byte_count}"
        )


def unpack_values(
    data: Tensor, packing_format: PackingFormat, out_features: int, in_features: int, indices: Tensor | None = None
) -> Tensor:
    """Return the stored values of the rows at the int64 ``indices``, or of all rows."""
    check_packed_size(data.nbytes, packing_format, out_features, in_features)
    indices = (
        torch.arange(out_features, device="cpu") if indices is None else indices.to("cpu", torch.int64).contiguous()
    )
    if len(indices):
        low, high = map(int, indices.aminmax())
        if low < 0 or high >= out_features:
            raise IndexError(f"indices: expected values in [0, {out_features}), got {low if low < 0 else high}")
    data = data.cpu().contiguous()
    values = torch.zeros(len(indices), in_features, dtype=_VALUE_DTYPES[packing_format.dtype], device="cpu")
    jit.load_function("packing", require_host_isa(), "unpack_rows", 7)(
        jit.get_format_info_address(packing_format, with_microkernel=False),
        data.data_ptr(),
        out_features,
        in_features,
        indices.data_ptr(),
        len(indices),
        values.data_ptr(),
    )
    return values


def get_scales(data: Tensor, packing_format: PackingFormat, out_features: int, in_features: int) -> list[Tensor]:
    """Return views of the row scales and the input scales of a packed int8 weight."""
    layout = compute_weight_layout(packing_format.info, out_features, in_features)
    sections = (layout.row_scales, out_features), (layout.input_scales, in_features)
    return [data[offset : offset + 4 * length].view(torch.float32) for offset, length in sections]


def unpack_matrix(
    data: Tensor, packing_format: PackingFormat, out_features: int, in_features: int, indices: Tensor | None = None
) -> Tensor:
    """Return the dequantized rows at ``indices``, or all rows."""
    values = unpack_values(data, packing_format, out_features, in_features, indices)
    if packing_format.dtype != "int8":
        return values
    row_scales, input_scales = get_scales(data, packing_format, out_features, in_features)
    return dequantize_affine(values, row_scales if indices is None else row_scales[indices], input_scales)
