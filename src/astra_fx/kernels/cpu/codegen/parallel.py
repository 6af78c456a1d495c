"""Work stealing on the caller's threads.

The workspace holds one cursor per thread, the kernel's shared data, and then each thread's scratch memory. A thread
takes tasks from its own contiguous range first, so that it gets the same tokens and weights in consecutive kernels.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from astra_fx._utils.math import round_up
from astra_fx.kernels.cpu.codegen.builder import Builder, StructView, create_struct
from astra_fx.kernels.cpu.codegen.values import I32, Value
from astra_fx.kernels.cpu.structs import Context

_CURSOR_BYTES = 64
_MIN_WORK_PER_THREAD = 1 << 16


class _Launch(NamedTuple):
    args: int = 0
    workspace: int = 0
    task_count: int = 0
    started_count: int = 0
    has_non_finite: int = 0


def plan_workspace(args: StructView, work: Value, task_count: Value, shared_bytes: Any, thread_bytes: Any) -> Value:
    """Lower ``args.thread_count`` to suit ``work`` multiplications, and return the size of the workspace."""
    args.thread_count = args.thread_count.clamp_max(1 + work // _MIN_WORK_PER_THREAD).clamp_max(task_count).clamp_min(1)
    args.shared_bytes, args.thread_bytes = round_up(shared_bytes, 64), round_up(thread_bytes, 64)
    return args.shared_bytes + args.thread_count * (_CURSOR_BYTES + args.thread_bytes)


def get_shared_memory(args: StructView, workspace: Value) -> Value:
    """Return the address of the ``args.shared_bytes`` that all threads access."""
    return workspace + args.thread_count * _CURSOR_BYTES


def launch_workers(b: Builder, worker_name: str, args: StructView, context_address: Value, task_count: Value) -> Value:
    """Run a worker until all tasks are done. Return whether it reported a non-finite input."""
    context, thread_count = StructView(b, Context, context_address), args.thread_count
    launch = create_struct(b, _Launch, args=args.address, workspace=context.workspace, task_count=task_count)
    for thread_index in b.loop_range(thread_count):
        b.store_value(task_count * thread_index // thread_count, context.workspace, thread_index * _CURSOR_BYTES)
    for is_parallel in b.branch_on((thread_count > 1) & (context.parallel_function != 0)):
        if is_parallel:
            operands = b.get_global_address(worker_name), launch.address, thread_count.convert_type(I32)
            b.call_address(context.parallel_function, *operands, context.parallel_argument, return_type=ir.VoidType())
        else:
            b.call_symbol(worker_name, launch.address)
    return launch.has_non_finite


class Worker:
    """The view of a launch from inside a worker function."""

    def __init__(self, b: Builder, args_type: Any, launch_address: Value) -> None:
        self._builder, self._launch = b, StructView(b, _Launch, launch_address)
        self.args = StructView(b, args_type, self._launch.args)
        self._thread_index = b.update_atomically("add", self._launch.get_field_address("started_count"), 1)
        self.shared_memory = get_shared_memory(self.args, self._launch.workspace)
        self.scratch = self.shared_memory + self.args.shared_bytes + self._thread_index * self.args.thread_bytes

    def loop_tasks(self) -> Iterator[Value]:
        """Emit a loop over the indices of the tasks that this thread claims."""
        b, launch, thread_count = self._builder, self._launch, self.args.thread_count
        for distance in b.loop_range(thread_count):
            owner = (self._thread_index + distance) % thread_count
            cursor, stop = launch.workspace + owner * _CURSOR_BYTES, launch.task_count * (owner + 1) // thread_count
            task_index = b.create_variable(b.update_atomically("add", cursor, 1))
            with b.loop_while(lambda: task_index < stop):  # noqa: B023
                yield task_index.get_value()
                task_index.set_value(b.update_atomically("add", cursor, 1))

    def report_non_finite(self, flag: Value) -> None:
        """Make `launch_workers` return 1 if ``flag`` is not 0."""
        with self._builder.branch_if(flag != 0):
            self._launch.has_non_finite = 1
