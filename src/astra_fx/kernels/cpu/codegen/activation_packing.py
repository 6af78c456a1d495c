"""Converts activations to the microkernel's dtype, and gathers them into a thread's panel.

int8 activations are quantized dynamically, so no input is ever clamped: per token for a linear layer or a 1x1
convolution, and per image for any other convolution. The quantization parameters take `QPARAMS_BYTES`: the float32
scale, which is NaN for a non-finite input, the int32 zero point and the float32 inverse scale.
"""

from __future__ import annotations

import functools
import operator

from astra_fx.kernels.cpu.codegen.builder import Builder, Module, StructView
from astra_fx.kernels.cpu.codegen.elementwise import ROUNDING_OFFSET, get_integer_bits
from astra_fx.kernels.cpu.codegen.spans import Reduction, fill_bytes, loop_spans
from astra_fx.kernels.cpu.codegen.values import F32, I8, I32, I64, Value

QPARAMS_BYTES = 16
_STEP_COUNT = 254.0
"""One less than uint8 has, so that rounding the zero point cannot push a value out of range."""
_MIN_RANGE = 1e-30


def define_row_functions(module: Module, item_bytes: int) -> None:
    """Define the functions that convert rows for a microkernel whose activations have ``item_bytes``."""
    if item_bytes == 1:
        module.define_function("measure_range", _emit_measure_range)
        module.define_function("quantize_rows", _emit_quantize_rows)
    else:
        module.define_function("convert_row", functools.partial(_emit_convert_row, item_bytes=item_bytes))


def _emit_measure_range(
    b: Builder, x: Value, x_item_bytes: Value, input_scales: Value, row_length: Value, row_count: Value, result: Value
) -> None:
    """Store the float32 minimum and maximum of 0 and the scaled rows. The maximum is NaN if one is not finite."""
    low, high = Reduction(b, Value.clamp_max, 0.0), Reduction(b, Value.clamp_min, 0.0)
    checksum = Reduction(b, operator.add, 0.0)  # Unlike vmaxps, a sum keeps a NaN from either operand.
    for source_bytes in b.switch_on(x_item_bytes, (4, 2)):
        for row in b.loop_range(row_count):
            for span in loop_spans(b, row_length):
                values = span.load_floats(x + row * row_length * source_bytes, source_bytes) * span.load_value(
                    F32, input_scales
                )
                for reduction in (low, high, checksum):
                    reduction.add_values(values)
    b.store_value(low.get_result(), result)
    b.store_value(checksum.get_result().multiply_add(0.0, high.get_result()), result, 4)


def store_qparams(b: Builder, low: Value, high: Value, qparams: Value) -> Value:
    """Store the quantization parameters for a range. Return 1 if it is not finite, and otherwise 0."""
    extent = (high - low).clamp_min(_MIN_RANGE)
    scale, inverse_scale = extent.multiply_add(0.0, extent * (1 / _STEP_COUNT)), _STEP_COUNT / extent
    zero_point = get_integer_bits((-low * inverse_scale).call_intrinsic("ceil") + ROUNDING_OFFSET) & 255
    for offset, value in ((0, scale), (4, zero_point), (8, inverse_scale)):
        b.store_value(value, qparams, offset)
    return (scale != scale).convert_type(I64)


def _emit_quantize_rows(
    b: Builder,
    x: Value,
    x_item_bytes: Value,
    input_scales: Value,
    row_length: Value,
    row_count: Value,
    qparams: Value,
    target: Value,
) -> None:
    offset, inverse_scale = (
        b.load_value(I32, qparams, 4).convert_type(F32) + ROUNDING_OFFSET,
        b.load_value(F32, qparams, 8),
    )
    for source_bytes in b.switch_on(x_item_bytes, (4, 2)):
        for row in b.loop_range(row_count):
            for span in loop_spans(b, row_length):
                values = span.load_floats(x + row * row_length * source_bytes, source_bytes) * span.load_value(
                    F32, input_scales
                )
                quantized = get_integer_bits(values.multiply_add(inverse_scale, offset)).convert_type(I8)
                span.store_value(quantized, target + row * row_length)


def _emit_convert_row(
    b: Builder, x: Value, x_item_bytes: Value, length: Value, target: Value, *, item_bytes: int
) -> Value:
    """Return 1 if an element is not finite. The write may run up to one vector past the end."""
    checksum = Reduction(b, operator.add, 0.0)
    for source_bytes in b.switch_on(x_item_bytes, (4, 2)):
        for span in loop_spans(b, length):
            values = span.load_floats(x, source_bytes)
            checksum.add_values(values)
            span.store_floats(values, target, item_bytes, is_padded=True)
    return (checksum.get_result() * 0.0 != 0.0).convert_type(I64)


def locate_token(args: StructView, token: Value) -> tuple[Value, Value, Value]:
    """Return the image of an output pixel, and the top row and the left column of its patch."""
    image_pixels = args.out_height * args.out_width
    pixel = token % image_pixels
    top = pixel // args.out_width * args.stride_height - args.padding_top
    return token // image_pixels, top, pixel % args.out_width * args.stride_width - args.padding_left


def gather_patch(
    b: Builder,
    args: StructView,
    images: Value,
    patch: tuple[Value, ...],
    target: Value,
    padding: Value,
    item_bytes: int,
) -> Value:
    """Copy the patch that `locate_token` gave to ``target``. Return 1 if it has a non-finite element.

    For int8, ``images`` are already quantized and may be read up to one vector past their end. ``padding`` is the
    byte that represents zero.
    """
    (image, top, left), channel_count, has_non_finite = patch, args.channel_count, b.create_variable(0)
    height, width, kernel_width = args.height, args.width, args.kernel_width
    is_contiguous = (args.dilation_width == 1) & (left >= 0) & (left + kernel_width <= width)
    run_pixels, cursor = is_contiguous.select_value(kernel_width, 1), b.create_variable(target)
    length = run_pixels * channel_count
    for kernel_row in b.loop_range(args.kernel_height):
        row = top + kernel_row * args.dilation_height
        for kernel_column in b.loop_range(kernel_width, step=run_pixels):
            column = left + kernel_column * args.dilation_width
            start = ((image * height + row) * width + column) * channel_count
            for is_inside in b.branch_on((row >= 0) & (row < height) & (column >= 0) & (column < width)):
                if not is_inside:
                    fill_bytes(b, cursor.get_value(), length * item_bytes, padding)
                elif item_bytes == 1:
                    for offset in b.loop_range(length, step=b.vector_bytes):
                        b.store_value(b.load_value(b.ints, images + start, offset), cursor, offset)
                else:
                    source = images + start * args.x_item_bytes
                    has_non_finite.set_value(
                        has_non_finite | b.call_symbol("convert_row", source, args.x_item_bytes, length, cursor)
                    )
            cursor.set_value(cursor + length * item_bytes)
    return has_non_finite.get_value()
