"""The row operations of attention."""

from __future__ import annotations

import math
import operator

import numpy as np

from astra_fx.kernels.cpu.codegen.builder import Builder
from astra_fx.kernels.cpu.codegen.elementwise import LOG2_E, ROUNDING_OFFSET, compute_exp2, get_integer_bits
from astra_fx.kernels.cpu.codegen.spans import Reduction, loop_spans
from astra_fx.kernels.cpu.codegen.values import F32, I16, I32, I64, Value

INT16_MAX = 32767.0


def round_to_word(values: Value, factor: Value) -> Value:
    """Return int32 words whose lower halves are ``values * factor``, which has to be in range, as int16."""
    return get_integer_bits(values.multiply_add(factor, ROUNDING_OFFSET))


def round_to_int16(values: Value, factor: Value) -> Value:
    """Return ``values * factor``, which has to be in range, as int16."""
    return round_to_word(values, factor).convert_type(I16)


def transpose_tile(b: Builder, source: Value, source_stride: Value, target: Value, target_stride: int) -> None:
    """Transpose a square of ``lane_count`` by ``lane_count`` 32-bit words."""
    lane_count, half = b.lane_count, b.lane_count // 2
    vectors = [b.load_value(b.ints, source + row * source_stride) for row in range(lane_count)]
    for _ in range(lane_count.bit_length() - 1):
        vectors = [
            first.shuffle_lanes([start + lane + side for lane in range(half) for side in (0, lane_count)], second)
            for first, second in zip(vectors[:half], vectors[half:], strict=True)
            for start in (0, half)
        ]
    for row, vector in enumerate(vectors):
        b.store_value(vector, target, row * target_stride)


def emit_measure_magnitude(b: Builder, x: Value, stride: Value, row_count: Value, row_length: Value) -> Value:
    """Return the bits of the largest magnitude in a matrix. As integers, they order a NaN above infinity."""
    largest = Reduction(b, Value.clamp_min, 0, b.ints)
    for span in loop_spans(b, row_length):
        for row in b.loop_range(row_count):
            largest.add_values(span.load_value(I32, x + row * stride) & 0x7FFFFFFF)
    return largest.get_result().convert_type(I64)


def count_visible_keys(b: Builder, bias: Value, stride: Value, row_count: Value, key_count: Value) -> Value:
    """Return the number of keys, at least 1, after which all rows of ``bias`` are ``-inf``."""
    visible_count = b.create_variable(1)
    for index in b.loop_range((stride != 0).select_value(row_count, 1)):
        row, count = bias + (row_count - 1 - index) * stride, b.create_variable(key_count)
        with b.loop_while(lambda: count - b.lane_count >= visible_count) as break_if:  # noqa: B023
            break_if((b.load_value(b.floats, row, 4 * (count - b.lane_count)) != -math.inf).has_any_lane())
            count.set_value(count - b.lane_count)
        with b.loop_while(lambda: count > visible_count) as break_if:  # noqa: B023
            break_if(b.load_value(F32, row, 4 * (count - 1)) != -math.inf)
            count.set_value(count - 1)
        visible_count.set_value(count)
    return visible_count.get_value()


def scale_scores(b: Builder, scores: Value, length: Value, scale: Value, bias: Value, *, is_int16: bool) -> Value:
    """Replace a padded row of sums by the float32 ``scale * sums + bias``, and return its finite maximum."""
    largest = Reduction(b, Value.clamp_min, float(np.finfo(np.float32).min))
    for span in loop_spans(b, length):
        sums = (
            span.load_value(I32, scores, is_padded=True).convert_type(F32)
            if is_int16
            else span.load_value(F32, scores, is_padded=True)
        )
        values = b.create_variable(sums * scale)
        with b.branch_if(bias != 0):
            values.set_value(values + span.load_value(F32, bias))
        masked = span.fill_inactive(values.get_value(), -math.inf)
        span.store_value(masked, scores, is_padded=True)
        largest.add_values(masked)
    return largest.get_result()


def exponentiate_scores(b: Builder, scores: Value, length: Value, largest: Value, *, is_int16: bool) -> Value:
    """Replace a padded row by ``exp(scores - largest)``. Return the inverse of its sum, or 0 if all is masked."""
    total = Reduction(b, operator.add, 0.0)
    for span in loop_spans(b, length):
        weights = compute_exp2((span.load_value(F32, scores, is_padded=True) - largest) * LOG2_E, 3 if is_int16 else 5)
        span.store_value(weights, scores, is_padded=True)
        total.add_values(weights)
    row_sum = total.get_result()
    return (row_sum == 0.0).select_value(row_sum, 1.0 / row_sum)
