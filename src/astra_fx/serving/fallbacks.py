"""The library's operators as model-local functions of standard operators, which run where the library is absent.

They round no activation. A runtime folds the decoding of the weights when it loads the file. Each ``add_*_body`` takes
the name of each of its operator's roles, which is empty for an absent one, and returns the names of the outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from astra_fx.export.onnx.bitmask import add_expansion_nodes
from astra_fx.export.onnx.builder import GraphBuilder
from astra_fx.kernels.cpu.structs import ACTIVATIONS
from astra_fx.kernels.onnxruntime import opset


class WeightOperands(NamedTuple):
    """A matrix's shape, and the names of the values that encode it. Only int8 has scales."""

    shape: tuple[int, int]
    mask: str
    values: str
    row_scales: str
    input_scales: str


def create_function(
    model: onnx.ModelProto,
    op_type: str,
    input_count: int,
    attributes: Mapping[str, Any],
    add_body: Callable[..., list[str]],
) -> onnx.FunctionProto:
    """Return the function for a node of ``model`` that has ``attributes``."""
    builder, inputs = GraphBuilder(onnx.GraphProto(), "body"), [f"input_{index}" for index in range(input_count)]
    outputs = add_body(builder, inputs[0], *(inputs[index] if index else "" for index in attributes["operands"]))
    constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in builder.graph.initializer]
    imports = [entry for entry in model.opset_import if not entry.domain]
    return helper.make_function(
        opset.DOMAIN, op_type, inputs, outputs, constants + builder.nodes, imports, sorted(attributes)
    )


def _add_optional_nodes(builder: GraphBuilder, y: str, *steps: tuple[str, str]) -> str:
    """Apply each ``(op_type, operand)`` whose operand is present."""
    for op_type, operand in steps:
        y = builder.add_node(op_type, y, operand) if operand else y
    return y


def add_row_nodes(builder: GraphBuilder, weight: WeightOperands, indices: str = "") -> str:
    """Add nodes that compute the float32 rows of ``weight`` at ``indices``, or all rows."""
    rows = weight.values
    if weight.mask:
        dtype = np.int8 if weight.row_scales else np.float32
        rows = add_expansion_nodes(builder, weight.mask, rows, weight.shape, dtype)
    rows = _add_optional_nodes(builder, rows, ("Gather", indices))
    if not weight.row_scales:
        return rows
    row_scales = builder.add_node("Unsqueeze", weight.row_scales, builder.add_integers(1))
    row_scales = _add_optional_nodes(builder, row_scales, ("Gather", indices))
    rows = builder.add_node("Cast", rows, to=TensorProto.FLOAT)
    return builder.add_node("Mul", builder.add_node("Mul", rows, row_scales), weight.input_scales)


def add_matmul_body(
    builder: GraphBuilder,
    x: str,
    input_scales: str,
    transform: str,
    *weight_roles: str,
    in_features: int,
    out_features: Sequence[int],
    activations: Sequence[int],
    geometry: Sequence[int],
    transform_size: int,
) -> list[str]:
    """Implement ``PackedMatMul``."""
    if transform:
        blocks = builder.add_node("Reshape", x, builder.add_integers(-1, in_features // transform_size, transform_size))
        rotated = builder.add_node("MatMul", builder.add_node("Transpose", blocks, perm=[1, 0, 2]), transform)
        rotated = builder.add_node("Transpose", rotated, perm=[1, 0, 2])
        x = builder.add_node("Reshape", rotated, builder.add_node("Shape", x), allowzero=1)
    outputs, role_count = [], len(opset.MATMUL_WEIGHT_ROLES)
    for index, (row_count, activation) in enumerate(zip(out_features, activations, strict=True)):
        mask, values, row_scales, scale, bias, gate, residual = weight_roles[role_count * index :][:role_count]
        weight = WeightOperands((row_count, in_features), mask, values, row_scales, input_scales)
        y = _add_product_nodes(builder, x, add_row_nodes(builder, weight), row_count, opset.Geometry(*geometry))
        y = _add_optional_nodes(builder, y, ("Mul", scale), ("Add", bias), ("Mul", gate), ("Add", residual))
        outputs.append(_add_activation_nodes(builder, y, ACTIVATIONS[activation]))
    return outputs


def _add_product_nodes(builder: GraphBuilder, x: str, matrix: str, row_count: int, geometry: opset.Geometry) -> str:
    if not geometry.is_convolution:
        return builder.add_node("MatMul", x, builder.add_node("Transpose", matrix, perm=[1, 0]))
    shape = builder.add_integers(row_count, geometry.kernel_height, geometry.kernel_width, -1)
    images, weight = (
        builder.add_node("Transpose", tensor, perm=[0, 3, 1, 2])
        for tensor in (x, builder.add_node("Reshape", matrix, shape))
    )
    y = builder.add_node("Conv", images, weight, strides=geometry[3:5], pads=geometry[5:9], dilations=geometry[9:])
    return builder.add_node("Transpose", y, perm=[0, 2, 3, 1])


def _add_activation_nodes(builder: GraphBuilder, y: str, activation: str) -> str:
    add_node, add_float = builder.add_node, builder.add_float
    if activation in ("", "relu"):
        return add_node("Relu", y) if activation else y
    if activation == "silu":
        return add_node("Mul", y, add_node("Sigmoid", y))
    if activation == "gelu":
        signed = add_node("Erf", add_node("Div", y, add_float(math.sqrt(2))))
    else:
        assert activation == "gelu_tanh"
        cubic = add_node("Add", y, add_node("Mul", add_node("Pow", y, add_float(3)), add_float(0.044715)))
        signed = add_node("Tanh", add_node("Mul", cubic, add_float(math.sqrt(2 / math.pi))))
    return add_node("Mul", add_node("Mul", y, add_node("Add", signed, add_float(1))), add_float(0.5))


def add_attention_body(
    builder: GraphBuilder,
    *roles: str,
    head_size: int,
    scale: float,
    is_causal: int,
    head_counts: Sequence[int],
    ranks: Sequence[int],
) -> list[str]:
    """Implement ``Attention``. ``head_counts`` and ``ranks`` are those of the query, the key and the value."""
    add_node, (*inputs, bias) = builder.add_node, roles

    def split_heads(x: str, head_count: int, rank: int) -> str:
        if rank == 3:
            x = add_node("Reshape", x, builder.add_integers(0, 0, head_count, head_size))
            x = add_node("Transpose", x, perm=[0, 2, 1, 3])
        if head_count == head_counts[0]:
            return x
        head_indices = np.arange(head_count).repeat(head_counts[0] // head_count)
        return add_node("Gather", x, builder.add_constant(head_indices), axis=1)

    query, key, value = map(split_heads, inputs, head_counts, ranks)
    scores = add_node("MatMul", query, add_node("Transpose", key, perm=[0, 1, 3, 2]))
    scores = _add_optional_nodes(builder, scores, ("Mul", builder.add_float(scale)), ("Add", bias))
    if is_causal:
        fill_value = numpy_helper.from_array(np.array([-math.inf], np.float32))
        filled = add_node("ConstantOfShape", add_node("Shape", scores, start=2), value=fill_value)
        scores = add_node("Add", scores, add_node("Trilu", filled, builder.add_constant(np.array(1))))
    y = add_node("MatMul", add_node("Softmax", scores), value)
    if bias:  # As in torch, a query whose keys are all masked gives zeros.
        max_scores = add_node("ReduceMax", scores, builder.add_integers(-1))
        y = add_node("Where", add_node("IsInf", max_scores, detect_positive=0), builder.add_float(0), y)
    y = add_node("Transpose", y, perm=[0, 2, 1, 3])
    return [add_node("Reshape", y, builder.add_integers(0, 0, head_counts[0] * head_size))]


def add_norm_body(
    builder: GraphBuilder, x: str, weight: str, bias: str, *, epsilon: float, subtracts_mean: int
) -> list[str]:
    """Implement ``Norm``."""
    add_node, last_axis = builder.add_node, builder.add_integers(-1)
    centered = add_node("Sub", x, add_node("ReduceMean", x, last_axis)) if subtracts_mean else x
    variance = add_node("ReduceMean", add_node("Pow", centered, builder.add_float(2)), last_axis)
    y = add_node("Div", centered, add_node("Sqrt", add_node("Add", variance, builder.add_float(epsilon))))
    return [_add_optional_nodes(builder, y, ("Mul", weight), ("Add", bias))]
