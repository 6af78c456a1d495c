"""Multiplies a panel of tokens by a block-diagonal transform."""

from __future__ import annotations

from llvmlite import ir

from astra_fx.kernels.cpu.codegen.builder import Builder
from astra_fx.kernels.cpu.codegen.spans import UNROLL, Span
from astra_fx.kernels.cpu.codegen.values import F32, Value


def emit_rotate_rows(
    b: Builder,
    x: Value,
    x_item_bytes: Value,
    token_count: Value,
    row_length: Value,
    transform: Value,
    block_size: Value,
    target: Value,
) -> None:
    """Write float32 rows. The outer loop is over the transform, so that each block is read from memory once."""
    pass_tokens = 6 if b.lane_count == 16 else 2  # Their sums fill the vector registers.
    unrolled_lanes = UNROLL * b.lane_count
    span_lanes = (block_size % unrolled_lanes == 0).select_value(unrolled_lanes, b.lane_count)
    full_count = token_count // pass_tokens * pass_tokens
    for source_bytes in b.switch_on(x_item_bytes, (4, 2)):
        for lane_count in b.switch_on(span_lanes, (unrolled_lanes, b.lane_count)):
            sum_type = ir.VectorType(F32, lane_count)
            for column in b.loop_range(row_length, step=lane_count):
                block_start = column - column % block_size
                weights = transform + 4 * (block_start * block_size + column - block_start)
                for step, start, stop in ((pass_tokens, 0, full_count), (1, full_count, token_count)):
                    for token in b.loop_range(stop, start=start, step=step):
                        sums = [b.create_variable(0, sum_type) for _ in range(step)]
                        for index in b.loop_range(block_size):
                            weight_row = b.load_value(sum_type, weights, 4 * index * block_size)
                            for row, total in enumerate(sums):
                                source = x + ((token + row) * row_length + block_start) * source_bytes
                                factor = Span(b, index, 1).load_floats(source, source_bytes).extract_lane(0)
                                total.set_value(weight_row.multiply_add(factor, total))
                        for row, total in enumerate(sums):
                            b.store_value(total, target, 4 * ((token + row) * row_length + column))
