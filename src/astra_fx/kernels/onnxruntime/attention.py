"""The ``Attention`` operator."""

from __future__ import annotations

from astra_fx.kernels.cpu.codegen.builder import Builder, StructView, create_struct
from astra_fx.kernels.cpu.codegen.values import Value
from astra_fx.kernels.cpu.codegen.weight_packing import copy_words
from astra_fx.kernels.cpu.structs import AttentionArgs
from astra_fx.kernels.onnxruntime.c_api import Api
from astra_fx.kernels.onnxruntime.dispatch import FunctionTable
from astra_fx.kernels.onnxruntime.node import STATE_OFFSET, Node, get_operand_index, initialize_node
from astra_fx.kernels.onnxruntime.opset import ATTENTION_ROLES

STATE_BYTES = 8 * len(AttentionArgs._fields)
"""The state is the arguments that do not depend on the inputs."""
_MAX_HEAD_SIZE = 1 << 16


def emit_initialize(b: Builder, info: Value, node: Value) -> None:
    """Read the attributes."""
    api = Api(b)
    initialize_node(api, info, node, len(ATTENTION_ROLES))
    StructView(b, AttentionArgs, node + STATE_OFFSET).assign_fields(
        head_size=api.read_int(info, "head_size", 1, _MAX_HEAD_SIZE),
        scale=api.read_float(info, "scale"),
        is_causal=api.read_int(info, "is_causal", 0, 1),
        allow_int16=api.read_int(info, "allow_int16", 0, 1),
    )


def _read_heads(api: Api, args: StructView, tensor: StructView, role: str) -> list[Value]:
    """Set a tensor's address and strides, and return its batch size, its head count and its token count."""
    head_size, has_heads = args.head_size, tensor.rank == 4
    api.require_condition(has_heads | (tensor.rank == 3), f"{role}: expected 3 or 4 dimensions")
    batch_size, middle_size, last_size = (api.get_size(tensor, dim) for dim in (0, 1, tensor.rank - 1))
    is_valid = has_heads.select_value(last_size == head_size, last_size % head_size == 0)
    api.require_condition(is_valid, f"the last dimension of {role} does not match head_size")
    head_count = has_heads.select_value(middle_size, last_size // head_size)
    token_count = has_heads.select_value(api.get_size(tensor, 2), middle_size)
    strides = head_count * token_count, has_heads.select_value(token_count, 1), has_heads.select_value(1, head_count)
    setattr(args, role, tensor.data)
    for name, stride in zip(("batch", "head", "token"), strides, strict=True):
        setattr(args, f"{role}_{name}_stride", 4 * head_size * stride)
    return [batch_size, head_count, token_count]


def _read_bias(api: Api, args: StructView, bias: StructView) -> None:
    b, message = api.b, "bias: expected a shape that expands to [batch, heads, queries, keys], with all keys"
    api.require_condition((bias.rank >= 1) & (bias.rank <= 4), message)
    api.require_condition(api.get_size(bias, bias.rank - 1) == args.key_count, message)
    args.bias, stride = bias.data, b.create_variable(4 * args.key_count)
    full_sizes = {"token": args.query_count, "head": args.head_count, "batch": args.batch_size}
    for distance, (name, full_size) in enumerate(full_sizes.items(), 2):
        with b.branch_if(bias.rank >= distance):
            size = api.get_size(bias, bias.rank - distance)
            api.require_condition((size == 1) | (size == full_size), message)
            setattr(args, f"bias_{name}_stride", (size == 1).select_value(0, stride.get_value()))
            stride.set_value(stride * size)


def emit_compute(b: Builder, node: Value, context: Value) -> Value:
    """Validate the inputs, allocate the output, and run the kernel."""
    api, args = Api(b), create_struct(b, AttentionArgs)
    copy_words(b, node + STATE_OFFSET, args.address, b.to_value(STATE_BYTES))
    key, value, bias = (
        api.get_input(context, get_operand_index(b, node, index), role) for index, role in enumerate(ATTENTION_ROLES)
    )
    args.batch_size, args.head_count, args.query_count = _read_heads(
        api, args, api.get_input(context, None, "query"), "query"
    )
    key_shape, value_shape = _read_heads(api, args, key, "key"), _read_heads(api, args, value, "value")
    for key_size, value_size in zip(key_shape, value_shape, strict=True):
        api.require_condition(
            key_size == value_size, "key and value: expected equal batch sizes, head counts and token counts"
        )
    batch_size, key_head_count, args.key_count = key_shape
    shape = b.reserve_stack(24)
    for dim, size in enumerate((args.batch_size, args.query_count, args.head_count * args.head_size)):
        b.store_value(size, shape, 8 * dim)
    y = api.create_output(context, 0, shape, 3)
    b.return_if(y.element_count == 0)
    api.require_condition(
        (batch_size == args.batch_size) & (key.element_count > 0), "key: expected the batch size of query, and a token"
    )
    api.require_condition(args.head_count % key_head_count == 0, "query: expected a multiple of the head count of key")
    args.heads_per_key, args.y = args.head_count // key_head_count, y.data
    with b.branch_if(bias.rank >= 0):
        _read_bias(api, args, bias)
    functions = StructView(b, FunctionTable, StructView(b, Node, node).functions)
    return b.call_symbol("run_kernel", node, context, functions.get_field_address("attention_plan"), args.address)
