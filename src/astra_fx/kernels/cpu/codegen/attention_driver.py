"""Attention on the matmul microkernel: the keys and the values of one head are its dense weights.

int16 matmuls have twice the throughput of float32. A head uses them if the caller allows it and the rounding error
of its scores is at most `_MAX_SCORE_ERROR`.
"""

from __future__ import annotations

import functools
from typing import Any

from astra_fx._utils.math import ceil_div, round_up
from astra_fx.kernels.cpu.codegen import softmax
from astra_fx.kernels.cpu.codegen.builder import Builder, Module, StructView
from astra_fx.kernels.cpu.codegen.microkernel import emit_microkernel
from astra_fx.kernels.cpu.codegen.parallel import Worker, launch_workers, plan_workspace
from astra_fx.kernels.cpu.codegen.softmax import INT16_MAX, round_to_int16
from astra_fx.kernels.cpu.codegen.spans import fill_bytes, loop_spans
from astra_fx.kernels.cpu.codegen.values import F32, I8, I32, I64, Value
from astra_fx.kernels.cpu.packing_format import PackingFormat
from astra_fx.kernels.cpu.structs import AttentionArgs

_BLOCK_QUERIES = 24
"""The queries whose scores are stored at once. It is at least the lane count."""
_MAX_SCORE_ERROR = 0.05
_MAX_INT16_KEYS = 1024
"""Probabilities are rounded to multiples of ``1 / INT16_MAX``, which is too coarse for more keys."""
_MIN_MAGNITUDE = 1e-15


def define_attention_functions(module: Module, prefix: str) -> None:
    """Define ``{prefix}plan`` and ``{prefix}run``."""
    module.define_function("measure_magnitude", softmax.emit_measure_magnitude)
    for dtype in ("float32", "int16"):
        packing_format = PackingFormat.create_dense(dtype, module.isa)
        module.define_function(f"multiply_{dtype}", functools.partial(emit_microkernel, packing_format=packing_format))
        module.define_function(f"attend_{dtype}", functools.partial(_emit_attend, packing_format=packing_format))
    module.define_function("attention_worker", _emit_worker)
    module.define_function(prefix + "plan", _emit_plan, is_exported=True)
    module.define_function(prefix + "run", _emit_run, is_exported=True)


class _Head:
    """The operands of one head, and the layout of the scratch memory that computes it."""

    def __init__(
        self, b: Builder, args: StructView, task: Value, scratch: Value, packing_format: PackingFormat
    ) -> None:
        self.b, self.args, self.info, self.dtype = b, args, packing_format.info, packing_format.dtype
        self.is_int16, self.line_bytes = self.dtype == "int16", 4 * self.info.group_rows
        batch, head = task // args.head_count, task % args.head_count
        self.query = args.query + batch * args.query_batch_stride + head * args.query_head_stride
        self.key = args.key + batch * args.key_batch_stride + head // args.heads_per_key * args.key_head_stride
        self.value = args.value + batch * args.value_batch_stride + head // args.heads_per_key * args.value_head_stride
        self.bias = args.bias + batch * args.bias_batch_stride + head * args.bias_head_stride
        self.y_stride = 4 * args.head_count * args.head_size
        self.y = args.y + batch * args.query_count * self.y_stride + 4 * head * args.head_size

        group_rows, item_bytes = self.info.group_rows, self.info.item_bytes
        padded_keys, self.row_bytes = round_up(args.key_count, group_rows), round_up(args.head_size * item_bytes, 64)
        self.key_group_bytes, self.value_group_bytes = (
            self.row_bytes * group_rows,
            padded_keys * group_rows * item_bytes,
        )
        self.staged_stride, self.scores_stride = self.row_bytes + 64, 4 * padded_keys + 128 | 64
        self.sums_stride = 4 * round_up(args.head_size, group_rows)
        self.packed_keys = scratch
        self.packed_values = scratch + padded_keys * self.row_bytes
        self.staged = self.packed_values + ceil_div(args.head_size, group_rows) * self.value_group_bytes
        self.scores = self.staged + _BLOCK_QUERIES * self.staged_stride
        self.sums = self.scores + _BLOCK_QUERIES * self.scores_stride
        self.row_statistics = self.sums + _BLOCK_QUERIES * self.sums_stride
        self.scratch_end = self.row_statistics + 4 * _BLOCK_QUERIES

    def count_visible_keys(self, first_query: Any, query_count: Value) -> Value:
        """Return the number of keys that these queries attend to. Trailing masked keys cost no time."""
        b, args = self.b, self.args
        count = b.create_variable((args.is_causal != 0).select_value(query_count + first_query, args.key_count))
        count.set_value(count.clamp_max(args.key_count))
        with b.branch_if(args.bias != 0):
            bias = self.bias + args.bias_token_stride * first_query
            count.set_value(softmax.count_visible_keys(b, bias, args.bias_token_stride, query_count, count.get_value()))
        return count.get_value()

    def stage_rows(self, source: Value, stride: Value, row_count: Value, factor: Value) -> None:
        """Copy queries or keys in the microkernel's dtype, padded with zeros."""
        b, head_size = self.b, self.args.head_size
        size = head_size * self.info.item_bytes
        for row in b.loop_range(row_count):
            target = self.staged + row * self.staged_stride
            for span in loop_spans(b, head_size):
                values = span.load_value(F32, source + row * stride)
                span.store_value(round_to_int16(values, factor) if self.is_int16 else values, target, is_padded=True)
            fill_bytes(b, target + size, self.row_bytes - size, b.to_value(0, I8))

    def pack_keys(self, key_count: Value, factor: Value) -> None:
        b, stride, group_rows = self.b, self.args.key_token_stride, self.info.group_rows
        for key in b.loop_range(key_count, step=b.lane_count):
            self.stage_rows(self.key + key * stride, stride, (key_count - key).clamp_max(b.lane_count), factor)
            target = self.packed_keys + key // group_rows * self.key_group_bytes + 4 * (key % group_rows)
            for offset in b.loop_range(self.row_bytes, step=b.vector_bytes):
                softmax.transpose_tile(
                    b, self.staged + offset, self.staged_stride, target + offset * group_rows, self.line_bytes
                )

    def pack_values(self, key_count: Value, factor: Value) -> None:
        """Rows past ``key_count`` repeat the last one. Their probabilities are zero."""
        b, stride, info = self.b, self.args.value_token_stride, self.info
        keys_per_line = 4 // info.item_bytes
        for key in b.loop_range(round_up(key_count, info.chunk_inputs), step=keys_per_line):
            rows = [self.value + (key + index).clamp_max(key_count - 1) * stride for index in range(keys_per_line)]
            for span in loop_spans(b, self.args.head_size, unroll=False):
                values = span.load_value(F32, rows[0])
                if self.is_int16:
                    low, high = (
                        softmax.round_to_word(part, factor) for part in (values, span.load_value(F32, rows[1]))
                    )
                    values = low & 0xFFFF | high << 16
                group = self.packed_values + span.index // info.group_rows * self.value_group_bytes
                b.store_value(
                    values, group + key // keys_per_line * self.line_bytes, 4 * (span.index % info.group_rows)
                )

    def multiply_rows(self, weights: Value, group_bytes: Value, shape: tuple[Value, ...], x: Any, sums: Any) -> None:
        """``shape`` is the token, input and output count. ``x`` and ``sums`` are each an address and a stride."""
        token_count, in_features, out_features = shape
        chunk_count = ceil_div(in_features, self.info.chunk_inputs)
        for group in self.b.loop_range(ceil_div(out_features, self.info.group_rows)):
            operands = weights + group * group_bytes, chunk_count, *x, token_count, sums[0] + group * self.line_bytes
            self.b.call_symbol(f"multiply_{self.dtype}", *operands, sums[1], 0, 0, 0, 0)

    def prefetch_token(self, next_head: _Head, token: Value) -> None:
        """Prefetch one token of this head's output and of the next head's inputs."""
        rows = [self.y + token * self.y_stride]
        rows += [
            getattr(next_head, name) + token * getattr(self.args, f"{name}_token_stride")
            for name in ("query", "key", "value")
        ]
        for offset in self.b.loop_range(4 * self.args.head_size, step=64):
            for row in rows:
                self.b.prefetch_line(row, offset, cache_level=2)

    def apply_softmax(
        self, first_query: Value, query_count: Value, key_count: Value, scale: Value, next_head: _Head
    ) -> None:
        """Turn the scores into weights, and store each row's inverse sum. Separate loops let the rows overlap."""
        b, args, item_bytes = self.b, self.args, self.info.item_bytes
        for phase in range(3):
            for row in b.loop_range(query_count):
                scores, statistic = self.scores + row * self.scores_stride, self.row_statistics + 4 * row
                length = (args.is_causal != 0).select_value((first_query + row + 1).clamp_max(key_count), key_count)
                if phase == 0:
                    bias = (args.bias != 0).select_value(self.bias + (first_query + row) * args.bias_token_stride, 0)
                    b.store_value(
                        softmax.scale_scores(b, scores, length, scale, bias, is_int16=self.is_int16), statistic
                    )
                elif phase == 1:
                    self.prefetch_token(next_head, first_query + row)
                    largest = b.load_value(F32, statistic)
                    b.store_value(
                        softmax.exponentiate_scores(b, scores, length, largest, is_int16=self.is_int16), statistic
                    )
                else:
                    if self.is_int16:
                        inverse_sum = b.load_value(F32, statistic)
                        for span in loop_spans(b, length):
                            weights = round_to_int16(
                                span.load_value(F32, scores, is_padded=True), inverse_sum * INT16_MAX
                            )
                            span.store_value(weights, scores, is_padded=True)
                        b.store_value(inverse_sum.multiply_add(0.0, 1 / INT16_MAX), statistic)  # Keeps a NaN.
                    padding_count = round_up(key_count, self.info.chunk_inputs) - length
                    fill_bytes(b, scores + length * item_bytes, padding_count * item_bytes, b.to_value(0, I8))


def _emit_attend(
    b: Builder,
    address: Value,
    task: Value,
    scratch: Value,
    key_count: Value,
    factors: Value,
    *,
    packing_format: PackingFormat,
) -> None:
    """Compute one head. ``factors`` has the float32 quantization factors of the queries, the keys and the values."""
    args = StructView(b, AttentionArgs, address)
    head, head_size = _Head(b, args, task, scratch, packing_format), args.head_size
    query_factor, key_factor, value_factor = (
        b.load_value(F32, factors, offset) if head.is_int16 else b.to_value(1, F32) for offset in (0, 4, 8)
    )
    next_head = _Head(b, args, task + 1, scratch, packing_format)
    head.pack_keys(key_count, key_factor)
    head.pack_values(key_count, value_factor)
    scores, sums = (head.scores, head.scores_stride), (head.sums, head.sums_stride)
    for first_query in b.loop_range(args.query_count, step=_BLOCK_QUERIES):
        query_count = (args.query_count - first_query).clamp_max(_BLOCK_QUERIES)
        visible_count, y = head.count_visible_keys(first_query, query_count), head.y + first_query * head.y_stride
        head.stage_rows(
            head.query + first_query * args.query_token_stride, args.query_token_stride, query_count, query_factor
        )
        staged = head.staged, head.staged_stride
        head.multiply_rows(
            head.packed_keys, head.key_group_bytes, (query_count, head_size, visible_count), staged, scores
        )
        head.apply_softmax(first_query, query_count, visible_count, args.scale / query_factor / key_factor, next_head)
        head.multiply_rows(
            head.packed_values, head.value_group_bytes, (query_count, visible_count, head_size), scores, sums
        )
        for row in b.loop_range(query_count):
            factor, row_sums = (
                b.load_value(F32, head.row_statistics, 4 * row) / value_factor,
                head.sums + row * head.sums_stride,
            )
            for span in loop_spans(b, head_size):
                values = (
                    span.load_value(I32, row_sums).convert_type(F32)
                    if head.is_int16
                    else span.load_value(F32, row_sums)
                )
                span.store_value(values * factor, y + row * head.y_stride)


def _create_float_head(b: Builder, args: StructView, task: Value, scratch: Value) -> _Head:
    """Its scratch memory is at least that of an int16 head."""
    return _Head(b, args, task, scratch, PackingFormat.create_dense("float32", b.isa))


def _emit_worker(b: Builder, launch: Value) -> None:
    worker, factors = Worker(b, AttentionArgs, launch), b.reserve_stack(12)
    args = worker.args
    for task in worker.loop_tasks():
        head, uses_int16 = _create_float_head(b, args, task, worker.scratch), b.create_variable(0)
        key_count = head.count_visible_keys(0, args.query_count)
        with b.branch_if((args.allow_int16 != 0) & (key_count <= _MAX_INT16_KEYS)):
            magnitudes = []
            for name, row_count in (("query", args.query_count), ("key", key_count), ("value", key_count)):
                matrix = getattr(head, name), getattr(args, f"{name}_token_stride"), row_count, args.head_size
                magnitudes.append(
                    b.call_symbol("measure_magnitude", *matrix)
                    .convert_type(I32)
                    .cast_bits(F32)
                    .clamp_min(_MIN_MAGNITUDE)
                )
            root_size = args.head_size.convert_type(F32).call_intrinsic("sqrt")
            limit = (46000.0 / root_size).clamp_max(INT16_MAX) - 1.0  # head_size * limit**2 fits an int32.
            for index, (magnitude, bound) in enumerate(zip(magnitudes, (limit, limit, INT16_MAX), strict=True)):
                b.store_value(bound / magnitude, factors, 4 * index)
            score_error = args.scale.call_intrinsic("fabs") * magnitudes[0] * magnitudes[1] * root_size / limit
            uses_int16.set_value((magnitudes[2].multiply_add(0.0, score_error) <= _MAX_SCORE_ERROR).convert_type(I64))
        for is_int16 in b.branch_on(uses_int16 != 0):
            b.call_symbol(
                "attend_int16" if is_int16 else "attend_float32", args.address, task, worker.scratch, key_count, factors
            )


def _emit_plan(b: Builder, address: Value) -> Value:
    args, zero = StructView(b, AttentionArgs, address), b.to_value(0)
    task_count = args.batch_size * args.head_count
    work = task_count * args.query_count * args.key_count * args.head_size
    return plan_workspace(args, work, task_count, 0, _create_float_head(b, args, zero, zero).scratch_end)


def _emit_run(b: Builder, address: Value, context: Value) -> Value:
    args = StructView(b, AttentionArgs, address)
    return launch_workers(b, "attention_worker", args, context, args.batch_size * args.head_count)
