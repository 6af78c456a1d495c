"""LayerNorm and RMSNorm."""

from __future__ import annotations

import operator

from astra_fx._utils.math import ceil_div
from astra_fx.kernels.cpu.codegen.builder import Builder, Module, StructView
from astra_fx.kernels.cpu.codegen.parallel import Worker, launch_workers, plan_workspace
from astra_fx.kernels.cpu.codegen.spans import Reduction, loop_spans
from astra_fx.kernels.cpu.codegen.values import F32, Value
from astra_fx.kernels.cpu.structs import NormArgs

_TASK_ROWS = 8
_WORK_PER_ELEMENT = 16
"""In units of one matmul multiplication."""


def define_norm_functions(module: Module, prefix: str) -> None:
    """Define ``{prefix}plan`` and ``{prefix}run``."""
    module.define_function("norm_worker", _emit_worker)
    module.define_function(prefix + "plan", _emit_plan, is_exported=True)
    module.define_function(prefix + "run", _emit_run, is_exported=True)


def _emit_plan(b: Builder, address: Value) -> Value:
    args = StructView(b, NormArgs, address)
    work = args.row_count * args.feature_count * _WORK_PER_ELEMENT
    return plan_workspace(args, work, ceil_div(args.row_count, _TASK_ROWS), 0, 0)


def _emit_run(b: Builder, address: Value, context: Value) -> Value:
    args = StructView(b, NormArgs, address)
    return launch_workers(b, "norm_worker", args, context, ceil_div(args.row_count, _TASK_ROWS))


def _emit_worker(b: Builder, launch: Value) -> None:
    worker = Worker(b, NormArgs, launch)
    args = worker.args
    feature_count, weight, bias = args.feature_count, args.weight, args.bias
    inverse_count = 1.0 / feature_count.convert_type(F32)
    for task in worker.loop_tasks():
        for row in b.loop_range(((task + 1) * _TASK_ROWS).clamp_max(args.row_count), start=task * _TASK_ROWS):
            x, y = args.x + 4 * row * feature_count, args.y + 4 * row * feature_count
            total, squares = Reduction(b, operator.add, 0.0), Reduction(b, operator.add, 0.0)
            with b.branch_if(args.subtracts_mean != 0):
                for span in loop_spans(b, feature_count):
                    total.add_values(span.load_value(F32, x))
            mean = total.get_result() * inverse_count
            for span in loop_spans(b, feature_count):
                centered = span.fill_inactive(span.load_value(F32, x) - mean, 0.0)
                squares.add_values(centered * centered)
            inverse_deviation = 1.0 / (squares.get_result() * inverse_count + args.epsilon).call_intrinsic("sqrt")
            for span in loop_spans(b, feature_count):
                values = b.create_variable((span.load_value(F32, x) - mean) * inverse_deviation)
                with b.branch_if(weight != 0):
                    values.set_value(values * span.load_value(F32, weight))
                with b.branch_if(bias != 0):
                    values.set_value(values + span.load_value(F32, bias))
                span.store_value(values.get_value(), y)
