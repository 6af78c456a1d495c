"""The inner loop of every matmul: one group of a packed weight times a panel of tokens."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

from llvmlite import ir

from astra_fx._utils.math import ceil_div
from astra_fx.kernels.cpu.codegen.builder import Builder
from astra_fx.kernels.cpu.codegen.values import I8, I16, I32, I64, Value
from astra_fx.kernels.cpu.codegen.weight_packing import read_correction
from astra_fx.kernels.cpu.packing_format import CORRECTION_BYTES, PackingFormat

_STREAM_DISTANCE = 2048
"""A call with few tokens is memory-bound, and prefetches its weights this many bytes ahead."""
_PREFETCH_PASSES = 8
"""A call with many tokens prefetches the next group during this many passes."""


def emit_microkernel(
    b: Builder,
    group: Value,
    chunk_count: Value,
    x: Value,
    x_stride: Value,
    token_count: Value,
    sums: Value,
    sums_stride: Value,
    corrections: Value,
    corrections_end: Value,
    prefetches: Value,
    prefetches_end: Value,
    *,
    packing_format: PackingFormat,
) -> None:
    """Write one row of ``group_rows`` int32 or float32 sums per token.

    ``prefetches`` are pairs of an address and a stride: the rows of other matrices to prefetch along with each token.
    """
    info, emitter = packing_format.info, _StepEmitter(b, packing_format)
    prefetch_bytes = ceil_div(info.chunk_bytes, _PREFETCH_PASSES * 64) * 64
    next_group = group + chunk_count * info.chunk_bytes
    token, prefetched = b.create_variable(0), b.create_variable(next_group)
    for pass_tokens in sorted({info.pass_tokens, 4, 2, 1}, reverse=True):
        with b.loop_while(lambda: token + pass_tokens <= token_count):  # noqa: B023
            rows = [x + (token + index) * x_stride for index in range(pass_tokens)]
            for entry in b.loop_range(prefetches_end, start=prefetches, step=16):
                stride = b.load_value(I64, entry, 8)
                first_row = b.load_value(I64, entry) + token * stride
                for index, offset in itertools.product(range(pass_tokens), range(0, 4 * info.group_rows, 64)):
                    b.prefetch_line(first_row + index * stride, offset, cache_level=2)
            accumulators = emitter.create_accumulators(pass_tokens)
            for chunk_index in b.loop_range(chunk_count):
                chunk = group + chunk_index * info.chunk_bytes
                if pass_tokens == info.pass_tokens:
                    for offset in range(0, prefetch_bytes, 64):
                        b.prefetch_line(prefetched + chunk_index * prefetch_bytes, offset, cache_level=2)
                else:
                    for offset in range(0, info.chunk_bytes, 64):
                        b.prefetch_line(chunk, _STREAM_DISTANCE + offset)
                emitter.accumulate_chunk(accumulators, chunk, rows, chunk_index * (info.chunk_inputs * info.item_bytes))
            for index, tiles in enumerate(accumulators):
                for tile, chains in enumerate(tiles):
                    total = functools.reduce(operator.add, chains)
                    b.store_value(total, sums + (token + index) * sums_stride, tile * b.vector_bytes)
            if info.has_corrections:
                for correction in b.loop_range(corrections_end, start=corrections, step=CORRECTION_BYTES):
                    column, sum_offset, value = read_correction(b, correction)
                    for index, row in enumerate(rows):
                        target = sums + (token + index) * sums_stride + sum_offset
                        product = b.load_value(I8, row, column).convert_type(I32, signed=False) * value
                        b.store_value(b.load_value(I32, target) + product, target)
            prefetched.set_value((prefetched + chunk_count * prefetch_bytes).clamp_max(2 * next_group - group))
            token.set_value(token + pass_tokens)


class _StepEmitter:
    """Accumulators are indexed by token, tile and dependency chain. Operands are int32 vectors of raw bits."""

    def __init__(self, b: Builder, packing_format: PackingFormat) -> None:
        self.b, self.dtype, self.info, self.is_dense = (
            b,
            packing_format.dtype,
            packing_format.info,
            packing_format.is_dense,
        )
        self.tile_count, self.is_avx512 = self.info.group_rows // b.lane_count, b.lane_count == 16
        self.bytes, self.words = ir.VectorType(I8, b.vector_bytes), ir.VectorType(I16, 2 * b.lane_count)

    def create_accumulators(self, token_count: int) -> list[list[list[Any]]]:
        chain_count = max(1, min(self.info.field_count, 8 // (token_count * self.tile_count)))
        sum_type = self.b.ints if self.dtype.startswith("int") else self.b.floats
        return [
            [[self.b.create_variable(0, sum_type) for _ in range(chain_count)] for _ in range(self.tile_count)]
            for _ in range(token_count)
        ]

    def accumulate_chunk(self, accumulators: list[Any], chunk: Value, rows: list[Value], x_offset: Value) -> None:
        info, tiles = self.info, range(self.tile_count)
        for field in range(info.field_count):
            weights = [self._load_values(chunk, field, tile) for tile in tiles]
            positions = [self._load_positions(chunk, field, tile) for tile in tiles]
            window_index = field * 4 // (info.kept * info.item_bytes)
            for row, token_accumulators in zip(rows, accumulators, strict=True):
                window = self._load_window(row, x_offset + window_index * info.window * info.item_bytes)
                totals = [chains[field % len(chains)] for chains in token_accumulators]
                inputs = self._keep_order(self._select_inputs(window, selector) for selector in positions)
                for total, result in zip(totals, self._add_products(totals, inputs, weights), strict=True):
                    total.set_value(result)

    def _keep_order(self, values: Iterable[Value]) -> list[Value]:
        """Emit one instruction per tile, and keep LLVM from reordering them.

        A CPU assigns ports in program order. Independent neighbors balance the four operations of an int8 product.
        """
        is_ordered = self.dtype.startswith("int") and self.b.isa.name == "avx2"
        return [value.create_barrier() if is_ordered else value for value in values]

    def _load_values(self, chunk: Value, field: int, tile: int) -> Value:
        vector_index = (field // 2 if self.dtype == "narrow" else field) + (not self.is_dense)
        values = self.b.load_value(self.b.ints, chunk, (vector_index * self.tile_count + tile) * self.b.vector_bytes)
        if self.dtype != "narrow":
            return values
        return values & -65536 if field % 2 else values << 16  # A bfloat16 is the upper half of a float32.

    def _load_positions(self, chunk: Value, field: int, tile: int) -> Value | None:
        if self.is_dense:
            return None
        positions = self.b.load_value(self.b.ints, chunk, tile * self.b.vector_bytes) >> field * self.info.position_bits
        # A shuffle ignores the upper bits of an index, except that vpshufb returns zero if bit 7 is set.
        return positions & 0x0F0F0F0F if (self.info.item_bytes, self.info.window) == (1, 16) else positions

    def _load_window(self, row: Value, offset: Value) -> list[Value]:
        """Return the window repeated to fill a vector, or in two vectors if it is larger than one."""
        b, window_bytes = self.b, self.info.window * self.info.item_bytes
        if window_bytes >= b.vector_bytes:
            return [b.load_value(b.ints, row, offset + start) for start in range(0, window_bytes, b.vector_bytes)]
        repeat_count = b.vector_bytes // window_bytes
        if window_bytes <= 8:
            return [
                b.load_value(ir.IntType(8 * window_bytes), row, offset).broadcast_scalar(repeat_count).cast_bits(b.ints)
            ]
        words = b.load_value(ir.VectorType(I32, window_bytes // 4), row, offset)
        return [words.shuffle_lanes(list(range(words.lane_count)) * repeat_count)]

    def _select_inputs(self, window: list[Value], positions: Value | None) -> Value:
        b = self.b
        if positions is None:
            return window[0]
        if self.info.item_bytes == 1:
            names, data_type, index_type = ("avx2.pshuf.b", "avx512.pshuf.b.512"), self.bytes, self.bytes
        elif self.info.item_bytes == 2:
            names, data_type, index_type = ("", "avx512.permvar.hi.512"), self.words, self.words
        elif self.info.window == 4:
            names, data_type, index_type = ("avx.vpermilvar.ps.256", "avx512.vpermilvar.ps.512"), b.floats, b.ints
        else:
            names, data_type, index_type = ("avx2.permps", "avx512.permvar.sf.512"), b.floats, b.ints
        indices = positions.cast_bits(index_type)
        selected = [
            self._call_x86(names, data_type, part.cast_bits(data_type), indices).cast_bits(b.ints) for part in window
        ]
        return (
            selected[0] if len(window) == 1 else (positions & b.lane_count != 0).select_value(selected[1], selected[0])
        )

    def _add_products(self, totals: list[Value], inputs: list[Value], weights: list[Value]) -> list[Value]:
        """Return each tile's total plus its products."""
        b, operands = self.b, list(zip(totals, inputs, weights, strict=True))
        if self.info.item_bytes == 4:
            return [
                x.cast_bits(b.floats).multiply_add(weight.cast_bits(b.floats), total) for total, x, weight in operands
            ]
        if self.dtype == "bfloat16":
            return [self._call_x86(("", "avx512bf16.dpbf16ps.512"), b.floats, *tile) for tile in operands]
        if b.isa.has_vnni:
            name = "vpdpbusd" if self.dtype == "int8" else "vpdpwssd"
            return [self._call_x86((f"avx512.{name}.256", f"avx512.{name}.512"), b.ints, *tile) for tile in operands]
        if self.dtype == "int8":
            names = "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"
            inputs = self._keep_order(
                self._call_x86(names, self.words, x.cast_bits(self.bytes), weight.cast_bits(self.bytes))
                for _, x, weight in operands
            )
            weights = [b.to_value(1, self.words)] * len(inputs)
        names = "avx2.pmadd.wd", "avx512.pmaddw.d.512"
        products = self._keep_order(
            self._call_x86(names, b.ints, x.cast_bits(self.words), weight.cast_bits(self.words))
            for x, weight in zip(inputs, weights, strict=True)
        )
        return self._keep_order(total + product for total, product in zip(totals, products, strict=True))

    def _call_x86(self, names: tuple[str, str], return_type: Any, *operands: Value) -> Value:
        """``names`` are the x86 intrinsics for 256 and for 512 bits."""
        return self.b.call_symbol(f"llvm.x86.{names[self.is_avx512]}", *operands, return_type=return_type)
