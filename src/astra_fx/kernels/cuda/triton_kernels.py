"""Triton kernels for the steps before and after an 8-bit matmul. Importing this module imports Triton."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from astra_fx.sparsity.qparams import MAX_VALUES, MIN_ROW_MAGNITUDE

BLOCK_SIZE = 2048


@triton.jit
def _quantize_kernel(  # type: ignore[no-untyped-def]
    x,
    input_scales,
    values,
    token_scales,
    COLUMN_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    MAX_VALUE: tl.constexpr,
    MIN_MAGNITUDE: tl.constexpr,
    IS_INTEGER: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    magnitudes, nans = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, COLUMN_COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < COLUMN_COUNT
        scaled = tl.load(x + row * COLUMN_COUNT + columns, mask, 0.0).to(tl.float32)
        scaled *= tl.load(input_scales + columns, mask, 0.0)
        magnitudes = tl.maximum(magnitudes, tl.abs(scaled))
        nans += scaled * 0.0  # ``tl.max`` ignores a NaN, which has to reach the token's scale.
    scale = tl.maximum(tl.max(magnitudes), MIN_MAGNITUDE) / MAX_VALUE + tl.sum(nans)
    tl.store(token_scales + row, scale)
    for start in range(0, COLUMN_COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < COLUMN_COUNT
        scaled = tl.load(x + row * COLUMN_COUNT + columns, mask, 0.0).to(tl.float32)
        scaled = scaled * tl.load(input_scales + columns, mask, 0.0) * (1.0 / scale)
        if IS_INTEGER:
            scaled = tl.floor(scaled + 0.5)
        tl.store(values + row * COLUMN_COUNT + columns, scaled.to(values.dtype.element_ty), mask)


@triton.jit
def _scale_kernel(  # type: ignore[no-untyped-def]
    product, token_scales, row_scales, bias, y, COLUMN_COUNT: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < COLUMN_COUNT
    result = tl.load(product + row * COLUMN_COUNT + columns, mask).to(tl.float32) * tl.load(token_scales + row)
    result *= tl.load(row_scales + columns, mask)
    if bias is not None:
        result += tl.load(bias + columns, mask).to(tl.float32)
    tl.store(y + row * COLUMN_COUNT + columns, result.to(y.dtype.element_ty), mask)


def _get_block_size(column_count: int) -> int:
    return min(BLOCK_SIZE, 1 << (column_count - 1).bit_length())


def quantize_tokens(x: Tensor, input_scales: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Launch `astra_fx.kernels.cuda.scaling.quantize_tokens` on the current device."""
    token_count, column_count = x.shape
    values, token_scales = x.new_empty(x.shape, dtype=dtype), x.new_empty(token_count, dtype=torch.float32)
    constants = _get_block_size(column_count), MAX_VALUES[dtype], MIN_ROW_MAGNITUDE, not dtype.is_floating_point
    _quantize_kernel[(token_count,)](x.contiguous(), input_scales, values, token_scales, column_count, *constants)
    return values, token_scales


def scale_product(
    product: Tensor, token_scales: Tensor, row_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Launch `astra_fx.kernels.cuda.scaling.scale_product` on the current device."""
    (token_count, column_count), y = product.shape, product.new_empty(product.shape, dtype=dtype)
    block_size, bias = _get_block_size(column_count), None if bias is None else bias.contiguous()
    grid = token_count, -(-column_count // block_size)
    _scale_kernel[grid](product, token_scales, row_scales, bias, y, column_count, block_size)
    return y
