"""Packs a row-major matrix into the layout of `astra_fx.kernels.cpu.packing_format`, and reads rows back.

The code is scalar and takes the format at run time, so it also reads weights that were packed for another CPU.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from astra_fx.kernels.cpu.codegen.builder import Builder, Module, StructView
from astra_fx.kernels.cpu.codegen.values import I8, I16, I32, I64, Value, Variable
from astra_fx.kernels.cpu.packing_format import CORRECTION_BYTES, WeightLayout, compute_weight_layout
from astra_fx.kernels.cpu.structs import FormatInfo

_MAX_PAIR_SUM = 128
"""``255 * 128`` fits an int16, so no pair whose sum is at most this in magnitude can saturate."""
_MAX_WINDOW = 16
_VARIANTS = ((1, 1), (2, 2), (4, 2), (4, 4))
"""``(item_bytes, value_bytes)``"""


def define_packing_functions(module: Module, prefix: str) -> None:
    """Define ``pack_weight`` and ``unpack_rows``, with ``prefix`` before their names."""
    for name, emit_body in (("pack_weight", _emit_pack_weight), ("unpack_rows", _emit_unpack_rows)):
        module.define_function(prefix + name, emit_body, is_exported=True)


class _Chunk:
    """Addresses the stored slots of one row in one chunk. Slots are numbered in window order."""

    def __init__(self, b: Builder, info: StructView, item_bytes: int, value_bytes: int) -> None:
        self.b, self.value_type, self.position_type = b, ir.IntType(8 * value_bytes), ir.IntType(8 * item_bytes)
        self.item_bytes, self.value_bytes = item_bytes, value_bytes
        self.line_bytes, self.position_bits = 4 * info.group_rows, info.position_bits
        self.is_sparse = info.kept < info.window
        self.values_offset = self.is_sparse.select_value(self.line_bytes, 0)

    def locate_value(self, lane: Value, slot: Value) -> Value:
        byte_index = slot * self.value_bytes
        return lane + self.values_offset + (byte_index >> 2) * self.line_bytes + (byte_index & 3)

    def locate_position(self, lane: Value, slot: Value) -> tuple[Value, Value]:
        """Return the address of the element that holds the position, and the position's bit offset in it."""
        byte_index = slot * self.item_bytes
        return lane + (byte_index & 3), (byte_index >> 2) * self.position_bits


def _loop_variants(b: Builder, info: StructView) -> Iterator[_Chunk]:
    for item_bytes, value_bytes in _VARIANTS:
        with b.branch_if((info.item_bytes == item_bytes) & (info.value_bytes == value_bytes)):
            yield _Chunk(b, info, item_bytes, value_bytes)


def _loop_windows(b: Builder, info: StructView, first_lane: Value, in_features: Value) -> Iterator[tuple[Value, ...]]:
    """Yield the row's lane in the chunk, the first slot and the first input of each window."""
    kept, window, chunk_inputs, chunk_bytes = info.kept, info.window, info.chunk_inputs, info.chunk_bytes
    lane = b.create_variable(first_lane)
    for chunk_start in b.loop_range(in_features, step=chunk_inputs):
        slot = b.create_variable(0)
        for start in b.loop_range((chunk_start + chunk_inputs).clamp_max(in_features), start=chunk_start, step=window):
            yield lane.get_value(), slot.get_value(), start
            slot.set_value(slot + kept)
        lane.set_value(lane + chunk_bytes)


def _emit_pack_weight(
    b: Builder,
    format_info: Value,
    matrix: Value,
    out_features: Value,
    in_features: Value,
    row_scales: Value,
    input_scales: Value,
    packed: Value,
) -> Value:
    """Pack into ``compute_max_packed_bytes`` of uninitialized memory. The scales are read only for int8.

    Returns:
        The bytes used, or -1 if a window has more than ``kept`` nonzeros.
    """
    info = StructView(b, FormatInfo, format_info)
    layout, group_rows = compute_weight_layout(info, out_features, in_features), info.group_rows
    for offset in b.loop_range(layout.corrections, step=4):
        b.store_value(b.to_value(0, I32), packed, offset)
    corrections = packed + layout.corrections
    corrections_end = b.create_variable(corrections)
    for row in b.loop_range(out_features):
        group_index, lane_offset = row // group_rows, 4 * (row % group_rows)
        source = matrix + row * in_features * info.value_bytes
        first_lane = packed + group_index * layout.group_bytes + lane_offset
        append_correction = functools.partial(_append_correction, b, corrections_end, lane_offset)
        row_sum = _pack_row(b, info, source, in_features, first_lane, append_correction)
        with b.branch_if(info.item_bytes == 1):
            b.store_value(row_sum.convert_type(I32), packed + layout.row_sums, 4 * row)
            correction_count = (corrections_end - corrections) // CORRECTION_BYTES
            b.store_value(correction_count, packed + layout.correction_starts, 8 * (group_index + 1))
    with b.branch_if(info.item_bytes == 1):
        copy_words(b, row_scales, packed + layout.row_scales, 4 * out_features)
        copy_words(b, input_scales, packed + layout.input_scales, 4 * in_features)
    return corrections_end - packed


def _pack_row(
    b: Builder, info: StructView, source: Value, in_features: Value, first_lane: Value, append_correction: Any
) -> Value:
    """Return the sum of the row's values."""
    entries = b.reserve_stack(8 * (_MAX_WINDOW + 1))  # Each is `value << 8 | position`, so it sorts by value.
    kept, window, has_corrections, total = info.kept, info.window, info.has_corrections != 0, b.create_variable(0)
    for chunk in _loop_variants(b, info):
        is_int8 = chunk.value_bytes == 1
        for lane, first_slot, start in _loop_windows(b, info, first_lane, in_features):
            for offset in range(0, 64, b.vector_bytes):
                b.store_value(b.to_value(0, b.ints), entries, offset)
            count = b.create_variable(0)
            for position in b.loop_range((in_features - start).clamp_max(window)):
                value = b.load_value(chunk.value_type, source, (start + position) * chunk.value_bytes).convert_type(I64)
                magnitude = value if is_int8 else value & (1 << 8 * chunk.value_bytes - 1) - 1  # -0.0 is a zero.
                is_kept = (magnitude != 0) | ~chunk.is_sparse
                b.store_value((value << 8 | position) & -is_kept.convert_type(I64), entries, 8 * count)
                count.set_value(count + is_kept.convert_type(I64))
                total.set_value(total + value)
            b.return_if(count > kept, -1)
            if is_int8:
                with b.branch_if(has_corrections):
                    _bound_pairs(b, entries, kept, chunk.is_sparse, functools.partial(append_correction, start))
            for index in b.loop_range(kept):
                entry = b.load_value(I64, entries, 8 * index)
                b.store_value((entry >> 8).convert_type(chunk.value_type), chunk.locate_value(lane, first_slot + index))
                with b.branch_if(chunk.is_sparse):
                    address, shift = chunk.locate_position(lane, first_slot + index)
                    bits = ((entry & 255) << shift).convert_type(chunk.position_type)
                    b.store_value(b.load_value(chunk.position_type, address) | bits, address)
    return total.get_value()


def _bound_pairs(b: Builder, entries: Value, kept: Value, is_sparse: Value, append_correction: Any) -> None:
    """Reorder the entries of a sparse window, and then reduce any pair that could saturate."""
    for quad in b.loop_range(entries + 8 * kept, start=entries, step=32):
        with b.branch_if(is_sparse):
            order = [b.load_value(I64, quad, 8 * index) for index in range(4)]
            for low, high in ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2)):
                order[low], order[high] = order[low].clamp_max(order[high]), order[low].clamp_min(order[high])
            for index, rank in enumerate((0, 3, 1, 2)):
                b.store_value(order[rank], quad, 8 * index)
        for pair in b.loop_range(quad + 32, start=quad, step=16):
            first_value = b.load_value(I8, pair, 1).convert_type(I64)
            pair_sum = first_value + b.load_value(I8, pair, 9).convert_type(I64)
            excess = pair_sum - pair_sum.clamp_max(_MAX_PAIR_SUM).clamp_min(-_MAX_PAIR_SUM)
            with b.branch_if(excess != 0):
                b.store_value((first_value - excess).convert_type(I8), pair, 1)
                append_correction(b.load_value(I8, pair).convert_type(I64), excess)


def _append_correction(
    b: Builder, end: Variable, sum_offset: Value, start: Value, position: Value, value: Value
) -> None:
    b.store_value((start + position).convert_type(I32), end)
    b.store_value(sum_offset.convert_type(I16), end, 4)
    b.store_value(value.convert_type(I16), end, 6)
    end.set_value(end + CORRECTION_BYTES)


def read_correction(b: Builder, address: Value) -> tuple[Value, Value, Value]:
    """Return a correction's input index, the byte offset of its row in a group's sums, and its int32 value."""
    return (
        b.load_value(I32, address).convert_type(I64),
        b.load_value(I16, address, 4).convert_type(I64),
        b.load_value(I16, address, 6).convert_type(I32),
    )


def _emit_unpack_rows(
    b: Builder,
    format_info: Value,
    packed: Value,
    out_features: Value,
    in_features: Value,
    row_indices: Value,
    row_count: Value,
    matrix: Value,
) -> None:
    """Add the rows at the int64 ``row_indices``, which have to be in range, to a zeroed matrix of stored values."""
    info = StructView(b, FormatInfo, format_info)
    layout, kept, window = compute_weight_layout(info, out_features, in_features), info.kept, info.window
    for chunk in _loop_variants(b, info):
        for index in b.loop_range(row_count):
            row, target = b.load_value(I64, row_indices, 8 * index), matrix + index * in_features * chunk.value_bytes
            group_index, lane_offset = row // info.group_rows, 4 * (row % info.group_rows)

            def add_value(value: Value, column: Value, target: Value = target, chunk: _Chunk = chunk) -> None:
                address = target + column.clamp_max(in_features - 1) * chunk.value_bytes  # Padding is zero.
                b.store_value(b.load_value(chunk.value_type, address) + value, address)

            first_lane = packed + group_index * layout.group_bytes + lane_offset
            for lane, first_slot, start in _loop_windows(b, info, first_lane, in_features):
                for slot in b.loop_range(first_slot + kept, start=first_slot):
                    address, shift = chunk.locate_position(lane, slot)
                    bits = b.load_value(chunk.position_type, address).convert_type(I64) >> (shift & 31)
                    position = chunk.is_sparse.select_value(bits & window - 1, slot - first_slot)
                    add_value(b.load_value(chunk.value_type, chunk.locate_value(lane, slot)), start + position)
            if chunk.value_bytes == 1:
                start, stop = locate_corrections(b, packed, layout, group_index)
                for correction in b.loop_range(stop, start=start, step=CORRECTION_BYTES):
                    column, sum_offset, value = read_correction(b, correction)
                    with b.branch_if(sum_offset == lane_offset):
                        add_value(value.convert_type(I8), column)


def locate_corrections(b: Builder, packed: Value, layout: WeightLayout, group_index: Value) -> tuple[Value, Value]:
    """Return the start and the end address of a group's corrections, in an int8 weight."""
    start, stop = (b.load_value(I64, packed + layout.correction_starts, 8 * (group_index + side)) for side in (0, 1))
    corrections = packed + layout.corrections
    return corrections + start * CORRECTION_BYTES, corrections + stop * CORRECTION_BYTES


def copy_words(b: Builder, source: Value, target: Value, byte_count: Value) -> None:
    """Copy a multiple of 4 bytes in ascending order."""
    for offset in b.loop_range(byte_count, step=4):
        b.store_value(b.load_value(I32, source, offset), target, offset)
