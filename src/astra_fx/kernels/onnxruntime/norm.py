"""The ``Norm`` operator."""

from __future__ import annotations

from astra_fx.kernels.cpu.codegen.builder import Builder, StructView, create_struct
from astra_fx.kernels.cpu.codegen.values import Value
from astra_fx.kernels.cpu.structs import NormArgs
from astra_fx.kernels.onnxruntime.c_api import Api
from astra_fx.kernels.onnxruntime.dispatch import FunctionTable
from astra_fx.kernels.onnxruntime.node import STATE_OFFSET, Node, get_operand_index, initialize_node
from astra_fx.kernels.onnxruntime.opset import NORM_ROLES

STATE_BYTES = 8 * len(NormArgs._fields)
"""The state is the arguments that do not depend on the inputs."""


def emit_initialize(b: Builder, info: Value, node: Value) -> None:
    """Read the attributes."""
    api = Api(b)
    initialize_node(api, info, node, len(NORM_ROLES))
    StructView(b, NormArgs, node + STATE_OFFSET).assign_fields(
        epsilon=api.read_float(info, "epsilon"), subtracts_mean=api.read_int(info, "subtracts_mean", 0, 1)
    )


def emit_compute(b: Builder, node: Value, context: Value) -> Value:
    """Validate the inputs, allocate the output, and run the kernel."""
    api, attributes = Api(b), StructView(b, NormArgs, node + STATE_OFFSET)
    x = api.get_input(context, None, "x")
    api.require_condition(x.rank >= 1, "x: expected at least one dimension")
    y, feature_count = api.create_output(context, 0, x.shape, x.rank), api.get_size(x, x.rank - 1)
    b.return_if(x.element_count == 0)
    args = create_struct(
        b,
        NormArgs,
        **{
            role: api.get_sized_input(context, get_operand_index(b, node, index), role, feature_count)
            for index, role in enumerate(NORM_ROLES)
        },
        row_count=x.element_count // feature_count,
        feature_count=feature_count,
        subtracts_mean=attributes.subtracts_mean,
        epsilon=attributes.epsilon,
        x=x.data,
        y=y.data,
    )
    functions = StructView(b, FunctionTable, StructView(b, Node, node).functions)
    return b.call_symbol("run_kernel", node, context, functions.get_field_address("norm_plan"), args.address)
