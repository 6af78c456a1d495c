"""Turns a block of sums into outputs: dequantization, scale, bias, gate, residual and activation."""

from __future__ import annotations

import math

from astra_fx._utils.math import ceil_div
from astra_fx.kernels.cpu.codegen.activation_packing import QPARAMS_BYTES
from astra_fx.kernels.cpu.codegen.builder import Builder, StructView
from astra_fx.kernels.cpu.codegen.elementwise import apply_smooth_activation
from astra_fx.kernels.cpu.codegen.spans import UNROLL, Span, loop_spans
from astra_fx.kernels.cpu.codegen.values import F32, I32, Value
from astra_fx.kernels.cpu.structs import ACTIVATIONS, GemmOutput

BLOCK_ROWS = 64
"""The output features of one task. It is a multiple of every format's ``group_rows``."""
SUMS_STRIDE = 4 * BLOCK_ROWS
_FIRST_SMOOTH = ACTIVATIONS.index("gelu")


def emit_epilogue(
    b: Builder,
    output_address: Value,
    sums: Value,
    first_token: Value,
    token_count: Value,
    first_row: Value,
    row_count: Value,
    qparams: Value,
    row_scales: Value,
    row_sums: Value,
    *,
    is_int8: bool,
) -> None:
    """The last three arguments are read only for int8. They start at ``first_token`` and at ``first_row``."""
    output = StructView(b, GemmOutput, output_address)
    factors, biases = b.reserve_stack(SUMS_STRIDE), b.reserve_stack(SUMS_STRIDE)
    for span in loop_spans(b, row_count, unroll=False):
        factor = b.create_variable(span.load_value(F32, row_scales) if is_int8 else span.create_constant(1))
        bias = b.create_variable(span.create_constant(0))
        with b.branch_if(output.scale != 0):
            factor.set_value(factor * span.load_value(F32, output.scale + 4 * first_row))
        with b.branch_if(output.bias != 0):
            bias.set_value(span.load_floats(output.bias + first_row * output.bias_item_bytes, output.bias_item_bytes))
        span.store_value(factor.get_value(), factors, is_padded=True)
        span.store_value(bias.get_value(), biases, is_padded=True)

    activation, out_features = output.activation, output.out_features
    is_smooth = activation >= _FIRST_SMOOTH
    floor = (activation == ACTIVATIONS.index("relu")).select_value(b.to_value(0, F32), -math.inf)
    gate, residual, y = output.gate, output.residual, output.y
    gate_bytes, residual_bytes, y_bytes = output.gate_item_bytes, output.residual_item_bytes, output.y_item_bytes
    for token in b.loop_range(token_count):
        token_sums, start = sums + token * SUMS_STRIDE, (first_token + token) * out_features + first_row
        target, target_bytes = (
            is_smooth.select_value(token_sums, y + start * y_bytes),
            is_smooth.select_value(4, y_bytes),
        )
        if is_int8:
            scale, zero_point = (
                b.load_value(F32, qparams, token * QPARAMS_BYTES),
                b.load_value(I32, qparams, token * QPARAMS_BYTES + 4),
            )
        for span in loop_spans(b, row_count):
            if is_int8:
                total = (span.load_value(I32, token_sums) - span.load_value(I32, row_sums) * zero_point).convert_type(
                    F32
                ) * scale
            else:
                total = span.load_value(F32, token_sums)
            values = b.create_variable(total.multiply_add(span.load_value(F32, factors), span.load_value(F32, biases)))
            with b.branch_if(gate != 0):
                values.set_value(values * span.load_floats(gate + start * gate_bytes, gate_bytes))
            with b.branch_if(residual != 0):
                values.set_value(values + span.load_floats(residual + start * residual_bytes, residual_bytes))
            span.store_floats(values.clamp_min(floor), target, target_bytes)
    b.return_if(~is_smooth)

    lane_count = UNROLL * b.lane_count
    for index in b.switch_on(activation, range(_FIRST_SMOOTH, len(ACTIVATIONS))):
        for token in b.loop_range(token_count):
            for vector in b.loop_range(ceil_div(row_count, lane_count)):
                span, token_sums = Span(b, vector * lane_count, lane_count), sums + token * SUMS_STRIDE
                inputs = span.load_value(F32, token_sums)
                span.store_value(
                    apply_smooth_activation(ACTIVATIONS[index], inputs, is_precise=not is_int8), token_sums
                )
    for token in b.loop_range(token_count):
        target = y + ((first_token + token) * out_features + first_row) * y_bytes
        for span in loop_spans(b, row_count):
            span.store_floats(span.load_value(F32, sums + token * SUMS_STRIDE), target, y_bytes)
