"""What all operators share: the state of a node, and running a kernel on onnxruntime's threads."""

from __future__ import annotations

from typing import NamedTuple

from llvmlite import ir

from astra_fx.kernels.cpu.codegen.builder import Builder, Module, StructView, create_struct
from astra_fx.kernels.cpu.codegen.values import I32, I64, Value
from astra_fx.kernels.cpu.structs import Context
from astra_fx.kernels.onnxruntime.c_api import Api
from astra_fx.kernels.onnxruntime.opset import MATMUL_SHARED_ROLES, MATMUL_WEIGHT_ROLES, MAX_WEIGHTS, VERSION

_MAX_OPERANDS = len(MATMUL_SHARED_ROLES) + MAX_WEIGHTS * len(MATMUL_WEIGHT_ROLES)
_MAX_THREADS = 64
_SC_NPROCESSORS_ONLN = 84
_INITIAL_PROBES, _PROBE_INTERVAL = 4, 32
"""onnxruntime does not tell the size of its thread pool. The first calls, and one call per interval, offer work to
every processor. The others use as many threads as have been observed to run at once."""


class Node(NamedTuple):
    """The start of a node's zero-initialized state. Its ``operands`` attribute and the operator's own state follow."""

    functions: int = 0
    """A `astra_fx.kernels.onnxruntime.dispatch.FunctionTable`."""
    processor_count: int = 0
    observed_thread_count: int = 0
    call_count: int = 0


OPERANDS_OFFSET = 8 * len(Node._fields)
STATE_OFFSET = OPERANDS_OFFSET + 8 * _MAX_OPERANDS


class _Call(NamedTuple):
    ort_context: int = 0
    node: int = 0
    worker: int = 0
    data: int = 0
    running_count: int = 0
    status: int = 0


def initialize_node(api: Api, info: Value, address: Value, operand_count: Value | int) -> None:
    """Check the version and the CPU, and read the ``operands`` attribute."""
    b = api.b
    node, version = StructView(b, Node, address), api.read_int(info, "version", 1, 2**31)
    api.require_condition(
        version <= VERSION, f"this library supports operator version {VERSION}: use the one exported with the model"
    )
    node.functions = b.call_symbol("select_function_table")
    api.require_condition(
        node.functions != 0,
        "this CPU lacks AVX2 and FMA, or the instruction set in ASTRA_FX_CPU_ISA: run the model without the library",
    )
    node.processor_count = b.call_symbol("sysconf", _SC_NPROCESSORS_ONLN).clamp_max(_MAX_THREADS).clamp_min(1)
    last_input = api.query_result("KernelInfo_GetInputCount", info) - 1
    api.read_ints(info, "operands", address + OPERANDS_OFFSET, operand_count, 0, last_input)


def get_operand_index(b: Builder, node: Value, role_index: Value | int) -> Value:
    """Return the index of the input that has a role, or 0."""
    return b.load_value(I64, node + OPERANDS_OFFSET, 8 * b.to_value(role_index))


def define_launcher(module: Module) -> None:
    """Define ``run_kernel(node, ort_context, plan_entry, args)``. ``plan_entry`` is a field of the function table."""
    module.define_function("run_task", _emit_run_task)
    module.define_function("run_parallel", _emit_run_parallel)
    module.define_function("run_kernel", _emit_run_kernel)


def _emit_run_task(b: Builder, address: Value, task_index: Value) -> None:
    call = StructView(b, _Call, address)
    node, counter = StructView(b, Node, call.node), call.get_field_address("running_count")
    b.update_atomically(
        "max", node.get_field_address("observed_thread_count"), b.update_atomically("add", counter, 1) + 1
    )
    b.call_address(call.worker, call.data)
    b.update_atomically("add", counter, -1)


def _emit_run_parallel(b: Builder, worker: Value, data: Value, thread_count: Value, address: Value) -> None:
    call = StructView(b, _Call, address)
    call.worker, call.data = worker, data
    operands = (
        call.ort_context,
        b.get_global_address("run_task"),
        thread_count.convert_type(I32).convert_type(I64),
        0,
        address,
    )
    with b.branch_if(call.status == 0):
        call.status = Api(b).call_unchecked("KernelContext_ParallelFor", *operands)


def _emit_run_kernel(b: Builder, address: Value, ort_context: Value, plan_entry: Value, args: Value) -> Value:
    node = StructView(b, Node, address)
    call_number = b.update_atomically("add", node.get_field_address("call_count"), 1)
    is_probe = (call_number < _INITIAL_PROBES) | (call_number % _PROBE_INTERVAL == 0)
    b.store_value(
        is_probe.select_value(node.processor_count, node.observed_thread_count), args
    )  # Field 0 is thread_count.
    memory = Api(b).allocate_memory(b.call_address(b.load_value(I64, plan_entry), args) + 64)
    call = create_struct(b, _Call, ort_context=ort_context, node=address)
    parallel = {"parallel_function": b.get_global_address("run_parallel"), "parallel_argument": call.address}
    context = create_struct(b, Context, workspace=memory + 63 & -64, **parallel)
    b.call_address(b.load_value(I64, plan_entry, 8), args, context.address)
    free_memory(b, memory)
    return call.status


def free_memory(b: Builder, address: Value) -> None:
    """Free heap memory, or nothing for 0."""
    b.call_symbol("free", address, return_type=ir.VoidType())
