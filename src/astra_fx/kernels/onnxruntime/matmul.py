"""The ``PackedMatMul`` operator. Its weights are packed for the host's instruction set when the session is created."""

from __future__ import annotations

from typing import NamedTuple

from llvmlite import ir

from astra_fx._utils.math import ceil_div
from astra_fx.kernels.cpu.codegen.builder import Builder, StructView
from astra_fx.kernels.cpu.codegen.values import I8, I64, Value
from astra_fx.kernels.cpu.packing_format import MAX_INT8_IN_FEATURES, compute_max_packed_bytes
from astra_fx.kernels.cpu.structs import ACTIVATIONS, TRANSFORM_MULTIPLE, FormatInfo, GemmArgs, GemmOutput
from astra_fx.kernels.onnxruntime.c_api import FLOAT, INT8, UINT8, Api
from astra_fx.kernels.onnxruntime.dispatch import FunctionTable
from astra_fx.kernels.onnxruntime.node import STATE_OFFSET, Node, free_memory, get_operand_index, initialize_node
from astra_fx.kernels.onnxruntime.opset import MATMUL_SHARED_ROLES, MATMUL_WEIGHT_ROLES, MAX_WEIGHTS, Geometry

_MAX_FEATURES, _MAX_GEOMETRY = 1 << 24, 1 << 10
_ARRAYS = ("out_features", "activations", "matrices", "row_scales", "packed_weights")


class _Header(NamedTuple):
    weight_count: int = 0
    in_features: int = 0
    element_type: int = 0
    format_info: int = 0


STATE_BYTES = 8 * (len(_Header._fields) + len(Geometry._fields) + len(_ARRAYS) * MAX_WEIGHTS)


class _State:
    """A `_Header`, a `Geometry`, and then each of `_ARRAYS`, which have one entry per weight."""

    def __init__(self, b: Builder, node: Value) -> None:
        self.b, self.node, self.header = b, node, StructView(b, _Header, node + STATE_OFFSET)
        self.geometry = StructView(b, Geometry, self.header.address + 8 * len(_Header._fields))

    def get_functions(self) -> StructView:
        return StructView(self.b, FunctionTable, StructView(self.b, Node, self.node).functions)

    def locate_entry(self, array: str, index: Value | int = 0) -> Value:
        return self.geometry.address + 8 * (len(Geometry._fields) + _ARRAYS.index(array) * MAX_WEIGHTS) + 8 * index

    def load_entry(self, array: str, index: Value) -> Value:
        return self.b.load_value(I64, self.locate_entry(array, index))

    def free_entry(self, array: str, index: Value) -> None:
        free_memory(self.b, self.load_entry(array, index))
        self.b.store_value(0, self.locate_entry(array, index))

    def get_input_index(self, role: str, weight_index: Value | None = None) -> Value:
        if weight_index is None:
            return get_operand_index(self.b, self.node, MATMUL_SHARED_ROLES.index(role))
        first_role = len(MATMUL_SHARED_ROLES) + weight_index * len(MATMUL_WEIGHT_ROLES)
        return get_operand_index(self.b, self.node, first_role + MATMUL_WEIGHT_ROLES.index(role))


def emit_initialize(b: Builder, info: Value, node: Value) -> None:
    """Validate the attributes and the initializers, and pack the weights."""
    api, state = Api(b), _State(b, node)
    header, geometry, weight_count = state.header, state.geometry, api.query_result("KernelInfo_GetOutputCount", info)
    api.require_condition((weight_count >= 1) & (weight_count <= MAX_WEIGHTS), f"expected 1 to {MAX_WEIGHTS} outputs")
    initialize_node(api, info, node, len(MATMUL_SHARED_ROLES) + weight_count * len(MATMUL_WEIGHT_ROLES))
    header.weight_count, header.in_features = weight_count, api.read_int(info, "in_features", 1, _MAX_FEATURES)
    api.read_ints(info, "out_features", state.locate_entry("out_features"), weight_count, 1, _MAX_FEATURES)
    api.read_ints(info, "activations", state.locate_entry("activations"), weight_count, 0, len(ACTIVATIONS) - 1)
    api.read_ints(info, "geometry", geometry.address, len(Geometry._fields), 0, _MAX_GEOMETRY)
    for name, default in list(Geometry._field_defaults.items())[1:]:
        value = getattr(geometry, name)
        is_valid = (geometry.is_convolution != 0).select_value(value >= default, value == default)
        api.require_condition(is_valid, f"attribute geometry has an invalid {name}")
    kernel_size = geometry.kernel_height * geometry.kernel_width
    api.require_condition(header.in_features % kernel_size == 0, "in_features: expected a multiple of the kernel size")
    for index in b.loop_range(weight_count):
        _expand_weight(api, info, state, index)
    input_scales = _get_scales(
        api, info, state, state.get_input_index("input_scales"), "input_scales", header.in_features
    )
    _pack_weights(api, state, input_scales)


def _get_scales(api: Api, info: Value, state: _State, input_index: Value, role: str, length: Value) -> Value:
    scales = api.get_constant(info, input_index, role)
    is_valid = (scales.element_type == FLOAT) & (scales.element_count == length)
    api.require_condition(is_valid | (state.header.element_type != INT8), f"{role}: expected one float32 per feature")
    return scales.data


def _expand_weight(api: Api, info: Value, state: _State, index: Value) -> None:
    """Create the dense matrix of one weight from its mask and its values."""
    b, header, out_features = api.b, state.header, state.load_entry("out_features", index)
    mask, values = (api.get_constant(info, state.get_input_index(role, index), role) for role in ("mask", "values"))
    header.element_type = (index == 0).select_value(values.element_type, header.element_type)
    is_int8, element_count = header.element_type == INT8, out_features * header.in_features
    is_valid = (values.element_type == header.element_type) & (is_int8 | (header.element_type == FLOAT))
    api.require_condition(is_valid, "values: expected int8 for all weights, or float32 for all")
    api.require_condition(
        ~is_int8 | (header.in_features <= MAX_INT8_IN_FEATURES), "in_features is too large for int32 sums"
    )
    row_scales = _get_scales(api, info, state, state.get_input_index("row_scales", index), "row_scales", out_features)
    b.store_value(row_scales, state.locate_entry("row_scales", index))
    has_mask = mask.rank >= 0
    is_mask_valid = (mask.element_type == UINT8) & (mask.element_count == ceil_div(element_count, 8))
    is_valid = has_mask.select_value(is_mask_valid, values.element_count == element_count)
    api.require_condition(
        is_valid, "expected a uint8 mask with one bit per weight, or no mask and one value per weight"
    )
    matrix = api.allocate_memory(element_count * is_int8.select_value(1, 4))
    b.store_value(matrix, state.locate_entry("matrices", index))
    # A read past the last value returns some valid element, and is masked or reported below.
    source, last_index = (
        (values.element_count > 0).select_value(values.data, matrix),
        (values.element_count - 1).clamp_min(0),
    )
    cursor, mask_data = b.create_variable(0), mask.data
    for size in b.switch_on(is_int8.select_value(1, 4), (1, 4)):
        element_type = ir.IntType(8 * size)
        for byte_index in b.loop_range(ceil_div(element_count, 8)):
            bits = b.create_variable(255)
            with b.branch_if(has_mask):
                bits.set_value(b.load_value(I8, mask_data, byte_index).convert_type(I64, signed=False))
            for position in b.loop_range((8 * byte_index + 8).clamp_max(element_count), start=8 * byte_index):
                value = b.load_value(element_type, source, size * cursor.clamp_max(last_index))
                b.store_value(value & (-(bits & 1)).convert_type(element_type), matrix, size * position)
                cursor.set_value(cursor + (bits & 1))
                bits.set_value(bits >> 1)
    api.require_condition(cursor == values.element_count, "values: expected one element per set bit of the mask")


def _pack_weights(api: Api, state: _State, input_scales: Value) -> None:
    """Pack all weights in the fastest format that holds them, and free their dense matrices."""
    b, header, functions = api.b, state.header, state.get_functions()
    header.format_info = (header.element_type == INT8).select_value(functions.int8_formats, functions.float32_formats)
    index = b.create_variable(0)
    with b.loop_while(lambda: index < header.weight_count):
        format_info, shape = (
            StructView(b, FormatInfo, header.format_info),
            (state.load_entry("out_features", index), header.in_features),
        )
        api.require_condition(format_info.item_bytes != 0, "a float32 weight has more than 8 nonzeros among 16")
        state.free_entry("packed_weights", index)
        packed = api.allocate_memory(compute_max_packed_bytes(format_info, *shape))
        operands = state.load_entry("matrices", index), *shape, state.load_entry("row_scales", index), input_scales
        byte_count = b.call_address(functions.pack_weight, format_info.address, *operands, packed)
        shrunk = b.call_symbol("realloc", packed, byte_count.clamp_min(1))
        b.store_value((shrunk != 0).select_value(shrunk, packed), state.locate_entry("packed_weights", index))
        header.format_info += (byte_count < 0).select_value(8 * len(FormatInfo._fields), 0)
        index.set_value((byte_count < 0).select_value(0, index + 1))
    for weight_index in b.loop_range(header.weight_count):
        state.free_entry("matrices", weight_index)


def emit_release(b: Builder, node: Value) -> None:
    """Free the memory that the state refers to, also after a failed initialization."""
    state = _State(b, node)
    for index in b.loop_range(state.header.weight_count):
        state.free_entry("matrices", index)
        state.free_entry("packed_weights", index)


def emit_compute(b: Builder, node: Value, context: Value) -> Value:
    """Validate the inputs, allocate the outputs, and run the kernel."""
    api, state = Api(b), _State(b, node)
    header, geometry, x = state.header, state.geometry, api.get_input(context, None, "x")
    args_bytes, output_bytes = 8 * len(GemmArgs._fields), 8 * len(GemmOutput._fields)
    args = StructView(b, GemmArgs, b.reserve_stack(args_bytes + MAX_WEIGHTS * output_bytes))
    channel_count = header.in_features // (geometry.kernel_height * geometry.kernel_width)
    api.require_condition(
        (geometry.is_convolution != 0).select_value(x.rank == 4, x.rank >= 1), "x has the wrong number of dimensions"
    )
    api.require_condition(
        api.get_size(x, x.rank - 1) == channel_count, "the last dimension of x does not match in_features"
    )
    token_count = x.element_count // channel_count
    args.assign_fields(
        **{name: getattr(geometry, name) for name in Geometry._fields if name in GemmArgs._fields},
        format_info=header.format_info,
        x=x.data,
        output_count=header.weight_count,
        channel_count=channel_count,
        width=token_count,
        out_width=token_count,
    )
    with b.branch_if(geometry.is_convolution != 0):
        args.image_count = api.get_size(x, 0)
        for dim, name, sides in ((1, "height", ("top", "bottom")), (2, "width", ("left", "right"))):
            size, extent = (
                api.get_size(x, dim),
                getattr(geometry, f"dilation_{name}") * (getattr(geometry, f"kernel_{name}") - 1) + 1,
            )
            slack = size + sum(getattr(geometry, f"padding_{side}") for side in sides) - extent
            api.require_condition(
                (size >= 1) & (size <= _MAX_FEATURES) & (slack >= 0), f"the {name} of x does not fit the kernel"
            )
            setattr(args, name, size)
            setattr(args, f"out_{name}", slack // getattr(geometry, f"stride_{name}") + 1)
            b.store_value(getattr(args, f"out_{name}"), x.shape, 8 * dim)  # From here on, x.shape is an output's.
    _read_transform(api, context, state, args)
    for index in b.loop_range(header.weight_count):
        out_features = state.load_entry("out_features", index)
        b.store_value(out_features, x.shape, 8 * (x.rank - 1))
        y = api.create_output(context, index, x.shape, x.rank)
        sizes = {"scale": out_features, "bias": out_features, "gate": y.element_count, "residual": y.element_count}
        StructView(b, GemmOutput, args.address + args_bytes + index * output_bytes).assign_fields(
            **{
                role: api.get_sized_input(context, state.get_input_index(role, index), role, size)
                for role, size in sizes.items()
            },
            weight=state.load_entry("packed_weights", index),
            out_features=out_features,
            activation=state.load_entry("activations", index),
            y=y.data,
        )
    b.return_if(token_count == 0)
    plan_entries = (state.get_functions().get_field_address(f"{dtype}_plan") for dtype in ("int8", "float32"))
    return b.call_symbol(
        "run_kernel", node, context, (header.element_type == INT8).select_value(*plan_entries), args.address
    )


def _read_transform(api: Api, context: Value, state: _State, args: StructView) -> None:
    transform = api.get_input(context, state.get_input_index("transform"), "transform")
    with api.b.branch_if(transform.rank >= 0):
        message = (
            f"transform: expected square blocks of a multiple of {TRANSFORM_MULTIPLE} that cover a linear layer's input"
        )
        api.require_condition((transform.rank == 3) & (state.geometry.is_convolution == 0), message)
        block_count, size, column_count = (api.get_size(transform, dim) for dim in range(3))
        is_valid = (
            (size == column_count) & (size % TRANSFORM_MULTIPLE == 0) & (block_count * size == args.channel_count)
        )
        api.require_condition(is_valid & (transform.element_count > 0), message)
        args.transform, args.transform_size = transform.data, size
