"""Tiling and threading for linear layers and convolutions.

A thread converts a *panel* of tokens into its scratch memory, and multiplies it by one *block* of output features
per task. A convolution's token is an output pixel, and only the panel's patches are gathered: there is no im2col copy.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from astra_fx._utils.math import ceil_div, round_up
from astra_fx.kernels.cpu.codegen import activation_packing
from astra_fx.kernels.cpu.codegen.activation_packing import QPARAMS_BYTES, gather_patch, locate_token, store_qparams
from astra_fx.kernels.cpu.codegen.builder import Builder, Module, StructView
from astra_fx.kernels.cpu.codegen.epilogue import BLOCK_ROWS, SUMS_STRIDE, emit_epilogue
from astra_fx.kernels.cpu.codegen.parallel import Worker, get_shared_memory, launch_workers, plan_workspace
from astra_fx.kernels.cpu.codegen.rotation import emit_rotate_rows
from astra_fx.kernels.cpu.codegen.spans import fill_bytes
from astra_fx.kernels.cpu.codegen.values import F32, I8, I64, Value
from astra_fx.kernels.cpu.codegen.weight_packing import copy_words, locate_corrections
from astra_fx.kernels.cpu.packing_format import compute_weight_layout
from astra_fx.kernels.cpu.structs import Context, FormatInfo, GemmArgs, GemmOutput

_PANEL_TOKENS = 64
"""Enough to amortize fetching a group of weights."""
_SLICE_ELEMENTS = 1 << 14
"""The activations of one task when whole images are quantized."""
_ARGS_BYTES, _OUTPUT_BYTES = 8 * len(GemmArgs._fields), 8 * len(GemmOutput._fields)


def define_gemm_functions(module: Module, prefix: str, item_bytes: int) -> None:
    """Define ``{prefix}plan`` and ``{prefix}run`` for all formats whose activations have ``item_bytes``."""
    activation_packing.define_row_functions(module, item_bytes)
    module.define_function("rotate_rows", emit_rotate_rows)
    module.define_function("apply_epilogue", functools.partial(emit_epilogue, is_int8=item_bytes == 1))
    module.define_function("prepare_panel", functools.partial(_emit_prepare_panel, item_bytes=item_bytes))
    module.define_function("gemm_worker", functools.partial(_emit_gemm_worker, is_int8=item_bytes == 1))
    if item_bytes == 1:
        module.define_function("range_worker", functools.partial(_emit_slice_worker, quantizes=False))
        module.define_function("quantize_worker", functools.partial(_emit_slice_worker, quantizes=True))
    module.define_function(prefix + "plan", _emit_plan, is_exported=True)
    module.define_function(prefix + "run", functools.partial(_emit_run, is_int8=item_bytes == 1), is_exported=True)


class _Scratch(NamedTuple):
    """The addresses in a thread's scratch memory."""

    sums: Value
    panel: Value
    qparams: Value
    rotated: Value
    end: Value


def _locate_scratch(args: StructView, start: Value) -> _Scratch:
    panel = start + args.panel_tokens * SUMS_STRIDE
    qparams = panel + args.panel_tokens * args.row_stride
    rotated = qparams + args.panel_tokens * QPARAMS_BYTES
    rotated_bytes = (args.transform_size != 0).select_value(4 * args.panel_tokens * args.in_features, 0)
    return _Scratch(start, panel, qparams, rotated, rotated + rotated_bytes)


class _QuantizedImages(NamedTuple):
    """The addresses in shared memory, for an int8 convolution that is not pointwise."""

    qparams: Value
    slice_ranges: Value
    values: Value
    end: Value


def _locate_images(args: StructView, start: Value) -> _QuantizedImages:
    slice_ranges = start + args.image_count * QPARAMS_BYTES
    values = slice_ranges + round_up(8 * args.image_count * args.slice_count, 64)
    value_count = args.image_count * args.height * args.width * args.channel_count
    return _QuantizedImages(start, slice_ranges, values, values + value_count + 64)


def _get_output(b: Builder, args: StructView, index: Value | int) -> StructView:
    return StructView(b, GemmOutput, args.address + _ARGS_BYTES + index * _OUTPUT_BYTES)


def _locate_input_scales(b: Builder, args: StructView) -> Value:
    output, info = _get_output(b, args, 0), StructView(b, FormatInfo, args.format_info)
    return output.weight + compute_weight_layout(info, output.out_features, args.in_features).input_scales


def _count_tasks(args: StructView) -> Value:
    return ceil_div(args.token_count, args.panel_tokens) * args.block_count


def _emit_plan(b: Builder, address: Value) -> Value:
    args = StructView(b, GemmArgs, address)
    info, kernel_size = StructView(b, FormatInfo, args.format_info), args.kernel_height * args.kernel_width
    args.in_features = kernel_size * args.channel_count
    args.token_count = args.image_count * args.out_height * args.out_width
    is_inside = (args.out_height - 1) * args.stride_height < args.height
    is_inside &= (args.out_width - 1) * args.stride_width < args.width
    args.is_pointwise = ((kernel_size == 1) & (args.padding_top | args.padding_left == 0) & is_inside).convert_type(I64)
    panel_count = ceil_div(args.token_count, _PANEL_TOKENS).clamp_min(1)
    args.panel_tokens = round_up(ceil_div(args.token_count, panel_count).clamp_min(1), info.pass_tokens)
    # One spare vector for writes past the end, and an odd number of cache lines so that rows use different sets.
    args.row_stride = round_up(round_up(args.in_features, info.chunk_inputs) * info.item_bytes + 64, 64) | 64
    args.block_count = 0
    for index in b.loop_range(args.output_count):
        args.block_count += ceil_div(_get_output(b, args, index).out_features, BLOCK_ROWS)
    args.slice_pixels = ceil_div(b.to_value(_SLICE_ELEMENTS), args.channel_count)
    args.slice_count = ceil_div(args.height * args.width, args.slice_pixels)
    zero = b.to_value(0)
    shared_bytes = ((info.item_bytes == 1) & (args.is_pointwise == 0)).select_value(_locate_images(args, zero).end, 0)
    work = args.token_count * args.in_features * args.block_count * BLOCK_ROWS
    return plan_workspace(args, work, _count_tasks(args), shared_bytes, _locate_scratch(args, zero).end)


def _emit_run(b: Builder, address: Value, context: Value, *, is_int8: bool) -> Value:
    args, has_non_finite = StructView(b, GemmArgs, address), b.create_variable(0)
    if is_int8:
        with b.branch_if(args.is_pointwise == 0):
            images, slice_count = (
                _locate_images(args, get_shared_memory(args, StructView(b, Context, context).workspace)),
                args.slice_count,
            )
            launch_workers(b, "range_worker", args, context, args.image_count * slice_count)
            for image in b.loop_range(args.image_count):
                low, high = b.create_variable(0, F32), b.create_variable(0, F32)
                for index in b.loop_range((image + 1) * slice_count, start=image * slice_count):
                    slice_high = b.load_value(F32, images.slice_ranges, 8 * index + 4)
                    low.set_value(low.clamp_max(b.load_value(F32, images.slice_ranges, 8 * index)))
                    high.set_value(slice_high.multiply_add(0.0, high.clamp_min(slice_high)))
                has_non_finite.set_value(
                    has_non_finite | store_qparams(b, low, high, images.qparams + image * QPARAMS_BYTES)
                )
            launch_workers(b, "quantize_worker", args, context, args.image_count * slice_count)
    return has_non_finite | launch_workers(b, "gemm_worker", args, context, _count_tasks(args))


def _emit_slice_worker(b: Builder, launch: Value, *, quantizes: bool) -> None:
    """Measure the range of each slice of pixels, or quantize it."""
    worker = Worker(b, GemmArgs, launch)
    args, input_scales = worker.args, _locate_input_scales(b, worker.args)
    images, image_pixels = _locate_images(args, worker.shared_memory), args.height * args.width
    for task in worker.loop_tasks():
        image, first_pixel = task // args.slice_count, task % args.slice_count * args.slice_pixels
        start = (image * image_pixels + first_pixel) * args.channel_count
        pixel_count = (image_pixels - first_pixel).clamp_max(args.slice_pixels)
        rows = args.x + start * args.x_item_bytes, args.x_item_bytes, input_scales, args.channel_count, pixel_count
        if quantizes:
            b.call_symbol("quantize_rows", *rows, images.qparams + image * QPARAMS_BYTES, images.values + start)
        else:
            b.call_symbol("measure_range", *rows, images.slice_ranges + 8 * task)


def _emit_prepare_panel(
    b: Builder,
    address: Value,
    scratch_start: Value,
    shared_memory: Value,
    first_token: Value,
    token_count: Value,
    *,
    item_bytes: int,
) -> Value:
    """Return 1 if a token has a non-finite element."""
    args, has_non_finite = StructView(b, GemmArgs, address), b.create_variable(0)
    scratch, in_features, row_stride = _locate_scratch(args, scratch_start), args.in_features, args.row_stride
    images, input_scales = _locate_images(args, shared_memory), _locate_input_scales(b, args)
    first_row = b.create_variable(args.x + first_token * in_features * args.x_item_bytes)
    source_bytes = b.create_variable(args.x_item_bytes)
    with b.branch_if(args.transform_size != 0):
        operands = token_count, in_features, args.transform, args.transform_size, scratch.rotated
        b.call_symbol("rotate_rows", first_row, source_bytes, *operands)
        first_row.set_value(scratch.rotated)
        source_bytes.set_value(4)

    def locate_row(token: Value) -> Value:
        row = b.create_variable(first_row + token * in_features * source_bytes)
        with b.branch_if((args.out_height != args.height) | (args.out_width != args.width)):
            image, top, left = locate_token(args, first_token + token)
            row.set_value(args.x + ((image * args.height + top) * args.width + left) * in_features * source_bytes)
        return row.get_value()

    def measure_token(token: Value) -> None:
        qparams = scratch.qparams + token * QPARAMS_BYTES
        b.call_symbol("measure_range", locate_row(token), source_bytes, input_scales, in_features, 1, qparams)
        has_non_finite.set_value(
            has_non_finite | store_qparams(b, b.load_value(F32, qparams), b.load_value(F32, qparams, 4), qparams)
        )

    if item_bytes == 1:
        with b.branch_if(args.is_pointwise != 0):
            measure_token(b.to_value(0))
    for token in b.loop_range(token_count):
        target, qparams = scratch.panel + token * row_stride, scratch.qparams + token * QPARAMS_BYTES
        for is_pointwise in b.branch_on(args.is_pointwise != 0):
            if is_pointwise and item_bytes == 1:
                with b.branch_if(token + 1 < token_count):  # One token ahead, which hides the latency of the reduction.
                    measure_token(token + 1)
                b.call_symbol(
                    "quantize_rows", locate_row(token), source_bytes, input_scales, in_features, 1, qparams, target
                )
            elif is_pointwise:
                has_non_finite.set_value(
                    has_non_finite | b.call_symbol("convert_row", locate_row(token), source_bytes, in_features, target)
                )
            elif item_bytes == 1:
                patch = locate_token(args, first_token + token)
                copy_words(b, images.qparams + patch[0] * QPARAMS_BYTES, qparams, b.to_value(8))
                gather_patch(b, args, images.values, patch, target, b.load_value(I8, qparams, 4), item_bytes)
            else:
                patch = locate_token(args, first_token + token)
                has_non_finite.set_value(
                    has_non_finite | gather_patch(b, args, args.x, patch, target, b.to_value(0, I8), item_bytes)
                )
        if item_bytes > 1:  # The padding meets zero weights, so it only has to be finite.
            padding_count = (
                round_up(in_features, StructView(b, FormatInfo, args.format_info).chunk_inputs) - in_features
            )
            fill_bytes(b, target + in_features * item_bytes, padding_count * item_bytes, b.to_value(0, I8))
    return has_non_finite.get_value()


def _emit_gemm_worker(b: Builder, launch: Value, *, is_int8: bool) -> None:
    worker = Worker(b, GemmArgs, launch)
    args, scratch, prepared_token = worker.args, _locate_scratch(worker.args, worker.scratch), b.create_variable(-1)
    info = StructView(b, FormatInfo, args.format_info)
    for task in worker.loop_tasks():
        first_token = task // args.block_count * args.panel_tokens
        token_count = (args.token_count - first_token).clamp_max(args.panel_tokens)
        with b.branch_if(first_token != prepared_token):
            operands = args.address, worker.scratch, worker.shared_memory, first_token, token_count
            worker.report_non_finite(b.call_symbol("prepare_panel", *operands))
            prepared_token.set_value(first_token)

        output_index, first_row = b.create_variable(0), b.create_variable(task % args.block_count * BLOCK_ROWS)
        with b.loop_while(lambda: first_row >= _get_output(b, args, output_index).out_features):  # noqa: B023
            first_row.set_value(first_row - round_up(_get_output(b, args, output_index).out_features, BLOCK_ROWS))
            output_index.set_value(output_index + 1)
        output = _get_output(b, args, output_index)
        weight, layout = output.weight, compute_weight_layout(info, output.out_features, args.in_features)
        row_count = (output.out_features - first_row).clamp_max(BLOCK_ROWS)
        for row in b.loop_range(row_count, step=info.group_rows):
            group_index = (first_row + row) // info.group_rows
            corrections = locate_corrections(b, weight, layout, group_index) if is_int8 else (0, 0)
            group, sums = weight + group_index * layout.group_bytes, scratch.sums + 4 * row
            arguments = group, layout.chunk_count, scratch.panel, args.row_stride, token_count, sums, SUMS_STRIDE
            b.call_address(
                info.microkernel, *arguments, *corrections, *_list_prefetches(b, output, first_token, first_row + row)
            )
        row_constants = (weight + offset + 4 * first_row for offset in (layout.row_scales, layout.row_sums))
        block = scratch.sums, first_token, token_count, first_row, row_count
        b.call_symbol("apply_epilogue", output.address, *block, scratch.qparams, *row_constants)


def _list_prefetches(b: Builder, output: StructView, first_token: Value, first_row: Value) -> tuple[Value, Value]:
    """Return the microkernel's table of the output and the residual, which the epilogue will access."""
    table, start = b.reserve_stack(32), first_token * output.out_features + first_row
    for index, (array, item_bytes) in enumerate(
        [(output.y, output.y_item_bytes), (output.residual, output.residual_item_bytes)]
    ):
        b.store_value(array + start * item_bytes, table, 16 * index)
        b.store_value(output.out_features * item_bytes, table, 16 * index + 8)
    return table, table + (output.residual != 0).select_value(32, 16)
