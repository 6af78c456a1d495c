"""``RegisterCustomOps`` and the ``OrtCustomOp`` tables. This code is for baseline x86-64, so it runs on any CPU."""

from __future__ import annotations

import functools
from typing import Any

from astra_fx.kernels.cpu.codegen.builder import Builder, Module
from astra_fx.kernels.cpu.codegen.values import I64, Value
from astra_fx.kernels.cpu.isa import InstructionSet
from astra_fx.kernels.onnxruntime import attention, matmul, norm
from astra_fx.kernels.onnxruntime.c_api import API_VARIABLE, API_VERSION, FLOAT, Api, define_api_functions
from astra_fx.kernels.onnxruntime.dispatch import define_dispatch
from astra_fx.kernels.onnxruntime.node import STATE_OFFSET, define_launcher, free_memory
from astra_fx.kernels.onnxruntime.opset import DOMAIN

ENTRY_POINT = "RegisterCustomOps"
_OPERATORS = {"PackedMatMul": matmul, "Attention": attention, "Norm": norm}
_REQUIRED, _VARIADIC, _ANY_TYPE, _LAST_OPSET = 0, 2, 0, 2**31 - 1


def generate_registration() -> tuple[Module, list[tuple[str, InstructionSet]]]:
    """Return the module that onnxruntime calls, and the kernel units to link it with."""
    module = Module(InstructionSet("baseline", ()))
    define_api_functions(module)
    units = define_dispatch(module)
    define_launcher(module)
    for name, operator in _OPERATORS.items():
        _define_operator(module, name, operator)
    module.define_function(ENTRY_POINT, _emit_register, is_exported=True)
    return module, units


def _define_operator(module: Module, name: str, operator: Any) -> None:
    def define_callback(suffix: str, emit_body: Any) -> str:
        module.define_function(f"{name}_{suffix}", emit_body)
        return f"{name}_{suffix}"

    def define_getter(value: int) -> str:
        symbol = f"get_constant_{value}"
        if symbol not in module.ir_module.globals:
            module.define_function(symbol, lambda b: value)
        return symbol

    define_callback("initialize", operator.emit_initialize)
    destroy = define_callback("destroy", functools.partial(_emit_destroy, operator=operator))
    fields: dict[str, int | str] = {
        "version": API_VERSION,
        "CreateKernel": 0,
        "GetName": define_callback("get_name", lambda b: b.create_string(name)),
        "GetExecutionProviderType": define_getter(0),
        "GetInputType": define_getter(_ANY_TYPE),
        "GetInputTypeCount": define_getter(1),
        "GetOutputType": define_getter(FLOAT),
        "GetOutputTypeCount": define_getter(1),
        "KernelCompute": 0,
        "KernelDestroy": destroy,
        "GetInputCharacteristic": define_getter(_VARIADIC),
        "GetOutputCharacteristic": define_getter(_VARIADIC if operator is matmul else _REQUIRED),
        "GetInputMemoryType": define_getter(0),
        "GetVariadicInputMinArity": define_getter(1),
        "GetVariadicInputHomogeneity": define_getter(0),
        "GetVariadicOutputMinArity": define_getter(1),
        "GetVariadicOutputHomogeneity": define_getter(1),
        "CreateKernelV2": define_callback("create", functools.partial(_emit_create, name=name)),
        "KernelComputeV2": define_callback("compute", operator.emit_compute),
        "InferOutputShapeFn": 0,
        "GetStartVersion": define_getter(1),
        "GetEndVersion": define_getter(_LAST_OPSET),
    }
    module.define_table(f"{name}_operator", [*fields.values(), 0, 0, 0, 0])  # Later versions have four more fields.


def _emit_create(b: Builder, operator: Value, api_table: Value, info: Value, result: Value, *, name: str) -> Value:
    node = b.call_symbol("calloc", 1, STATE_OFFSET + _OPERATORS[name].STATE_BYTES)
    Api(b).require_condition(node != 0, "out of memory")
    status = b.call_symbol(f"{name}_initialize", info, node)
    with b.branch_if(status != 0):
        b.call_symbol(f"{name}_destroy", node)
    b.store_value((status != 0).select_value(0, node), result)
    return status


def _emit_destroy(b: Builder, node: Value, *, operator: Any) -> None:
    b.return_if(node == 0)
    if operator is matmul:
        matmul.emit_release(b, node)
    free_memory(b, node)


def _emit_register(b: Builder, options: Value, api_base: Value) -> Value:
    """The domain is never freed, because it has to outlive every session that uses ``options``."""
    api, variable, get_api = Api(b), b.get_global_address(API_VARIABLE), b.load_value(I64, api_base)
    table = b.call_address(get_api, API_VERSION)
    with b.branch_if(table == 0):
        b.store_value(b.call_address(get_api, 1), variable)
        b.ir_builder.ret(api.create_error(f"this library needs onnxruntime 1.{API_VERSION} or later").ir)
    b.store_value(table, variable)
    domain = api.query_result("CreateCustomOpDomain", b.create_string(DOMAIN))
    for name in _OPERATORS:
        api.propagate_error(api.call_unchecked("CustomOpDomain_Add", domain, b.get_global_address(f"{name}_operator")))
    return api.call_unchecked("AddCustomOpDomain", options, domain)
