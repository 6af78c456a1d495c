"""Rewrites the quantized layers of a float graph with QuantizeLinear and DequantizeLinear.

The QDQ format is the one that TensorRT documents: symmetric, signed, one scale for an activation and one for each
output channel of a weight, and a float bias. onnxruntime fuses it to integer kernels too, if a matmul's input has
three dimensions and a convolution's output is quantized as well.
"""

from __future__ import annotations

import collections
import copy
import itertools
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from astra_fx.export.onnx.builder import GraphBuilder, replace_nodes
from astra_fx.export.onnx.byte_packing import add_unpack_nodes, pack_bytes
from astra_fx.export.onnx.constants import GraphConstants, get_attributes
from astra_fx.model.plan import Plan
from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.qparams import QUANT_MAX, QuantizationParams

_HEADROOM = 1.25
"""A convolution's output may exceed its calibrated range by this factor before it is clipped."""
_MAX_INTEGER_BIAS = 2**30
"""onnxruntime rounds a convolution's bias to int32. The other half of that range is left for the sum of products."""
_MIN_16_BIT_OPSET = 19
_FLOAT_DTYPES = [
    helper.tensor_dtype_to_np_dtype(code) for code in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
]


class Int8Weight(NamedTuple):
    """A fake-quantized weight of the model. ``values`` are int8, as ``[out_features, in_features]``."""

    qparams: QuantizationParams
    axes: Axes
    values: Tensor

    def fit_row_scales(self, matrix: Tensor) -> Tensor | None:
        """Return the row scales that dequantize ``values`` to ``matrix``, or None if there are none.

        They can differ from those in ``qparams``, because the exporter folds BatchNorm into the weight.
        """
        if matrix.shape != self.values.shape:
            return None
        for rows in (slice(0, 2), slice(None)):  # Two rows reject most other weights.
            unscaled = self.values[rows] * self.qparams.input_scales
            scales = (matrix[rows] * unscaled).sum(1) / unscaled.square().sum(1).clamp_min(1e-30)
            error = (unscaled * scales[:, None] - matrix[rows]).abs().amax(1)
            if (error > 1e-2 * matrix[rows].abs().amax(1)).any():
                return None
        return scales


def collect_int8_weights(model: nn.Module, plan: Plan) -> list[Int8Weight]:
    """Return the int8 weights of ``model``, except stacks of matrices."""
    weights = []
    for name, weight_plan in plan.items():
        qparams, axes = weight_plan.qparams, weight_plan.axes
        if qparams and qparams.dtype_name == "int8" and axes and (axes.is_conv or len(axes.shape) == 2):
            values = qparams.quantize_exact(model.get_parameter(name), axes)
            if values is not None:
                weights.append(Int8Weight(qparams, axes, values.cpu()))
    return weights


def _compute_saturation_factors(values: Tensor) -> Tensor:
    """Return the factor on each row's scale that keeps the sum of any two adjacent values within 128.

    On a CPU without VNNI, onnxruntime adds two adjacent products in 16 bits, and saturates the sum with no error.
    An input is at most 255 there, and 255 * 128 fits an int16. This costs less than one bit of precision.
    """
    float_values = values.float()
    return ((float_values + float_values.roll(1, 1)).abs().amax(1) / QUANT_MAX).clamp_min(1)


class _QdqRewriter(GraphBuilder):
    def __init__(self, model: onnx.ModelProto, weights: list[Int8Weight]) -> None:
        super().__init__(model.graph, "astra_fx")
        self.weights, self.constants = weights, GraphConstants(model)
        self.consumer_types = collections.defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self.consumer_types[name].append(node.op_type)
        self.ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.graph.value_info}
        self.matmul_outputs: set[str] = set()
        """The outputs of int8 matmuls that have at least three dimensions."""
        self.renamed_weights: dict[str, str] = {}
        """For each float weight, the name of the value that replaces it."""

    def add_qdq_pair(self, name: str, scale: float, dtype: Any, output: str | None = None) -> str:
        """Quantize and dequantize the value ``name``.

        onnxruntime fuses only a pair with one consumer, and merges equal pairs. So the scales of pairs on the same
        value differ in the last bit.
        """
        unique_scale = np.array(scale, dtype)
        while ("qdq", name, float(unique_scale)) in self.names_by_key:
            unique_scale = np.nextafter(unique_scale, np.array(np.inf, dtype))
        self.names_by_key["qdq", name, float(unique_scale)] = name
        qparams = self.add_constant(np.asarray(unique_scale)), self.add_constant(np.array(0, np.int8))
        quantized = self.add_node("QuantizeLinear", name, *qparams)
        return self.add_node("DequantizeLinear", quantized, *qparams, output=output)

    def match_weight(self, matrix: np.ndarray) -> tuple[Int8Weight, Tensor] | None:
        """Return the weight that dequantizes to ``matrix``, and its row scales."""
        values = torch.from_numpy(matrix.astype(np.float32))
        for weight in self.weights:
            if (scales := weight.fit_row_scales(values)) is not None:
                return weight, scales
        return None

    def rewrite_node(self, node: onnx.NodeProto) -> bool:
        """Add the int8 equivalent of ``node``, and return whether it has one."""
        if node.op_type == "Add":
            return self._rewrite_bias(node)
        if node.op_type not in ("MatMul", "Gemm", "Conv", "Gather"):
            return False
        attributes, weight_name = get_attributes(node), node.input[0 if node.op_type == "Gather" else 1]
        if weight_name not in self.constants.names:
            return False
        array = self.constants.evaluate_value(weight_name)
        is_unscaled = attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
        is_plain = is_unscaled and not (attributes.get("transA") or attributes.get("axis"))
        is_matrix = array.ndim == 2 or node.op_type == "Conv"
        if not (is_plain and is_matrix and array.size and array.dtype in _FLOAT_DTYPES):
            return False
        if node.op_type in ("MatMul", "Gemm") and not attributes.get("transB"):
            array = array.T
        if (match := self.match_weight(np.moveaxis(array, 1, -1).reshape(len(array), -1))) is None:
            return False
        (self._rewrite_embedding if node.op_type == "Gather" else self._rewrite_matmul)(node, *match, array.dtype)
        return True

    def _rewrite_bias(self, node: onnx.NodeProto) -> bool:
        """Make a matmul's bias 3-D: onnxruntime would merge a 1-D bias and the matmul into a float Gemm."""
        for y, bias in itertools.permutations(node.input):
            is_constant_bias = y in self.matmul_outputs and bias in self.constants.names
            if is_constant_bias and (array := self.constants.evaluate_value(bias)).ndim == 1:
                self.add_node("Add", y, self.add_constant(array[None, None]), output=node.output[0])
                return True
        return False

    def _rewrite_embedding(self, node: onnx.NodeProto, weight: Int8Weight, scales: Tensor, dtype: np.dtype) -> None:
        # DequantizeLinear before the Gather would make onnxruntime convert the whole table on every call.
        words = self.add_node("Gather", self.add_constant(pack_bytes(weight.values.numpy())), node.input[1])
        rows = add_unpack_nodes(self, words, weight.values.shape[1])
        row_scales = self.add_node("Gather", self.add_constant(scales[:, None].numpy().astype(dtype)), node.input[1])
        float_rows = self.add_node("Cast", rows, to=helper.np_dtype_to_tensor_dtype(dtype))
        scaled_rows = self.add_node("Mul", float_rows, row_scales)
        input_scales = self.add_constant(weight.qparams.input_scales.numpy().astype(dtype))
        self.add_node("Mul", scaled_rows, input_scales, output=node.output[0])

    def _rewrite_matmul(self, node: onnx.NodeProto, weight: Int8Weight, scales: Tensor, dtype: np.dtype) -> None:
        is_conv = node.op_type == "Conv"
        if dtype.itemsize == 2 and (opset := self.constants.opsets[""]) < _MIN_16_BIT_OPSET:
            raise ValueError(
                f"int8 in a {dtype} model needs opset_version={_MIN_16_BIT_OPSET} or higher, but the opset is {opset}"
            )
        matrix = self.renamed_weights[node.input[1]] = self._add_weight(node, weight, scales, dtype)
        x = self._add_input(node, weight, dtype)
        [output], bias = node.output, [name for name in node.input[2:] if name]
        if is_conv and weight.qparams.is_static:
            y = self.add_node("Conv", x, matrix, *bias, **get_attributes(node))
            self.add_qdq_pair(y, self._compute_output_scale(node, weight, scales), dtype, output)
        elif node.op_type == "Gemm":
            y = self.add_node("MatMul", x, matrix)
            if bias:
                bias_shape = self.add_constant(np.array([1, -1, len(scales)]))
                y = self.add_node("Add", y, self.add_node("Reshape", *bias, bias_shape))
            self.add_node("Squeeze", y, self.add_constant(np.array([0])), output=output)
        else:
            self.add_node(node.op_type, x, matrix, *bias, output=output, **get_attributes(node))
            if not is_conv and self.ranks.get(output, 0) >= 3:
                self.matmul_outputs.add(output)

    def _add_weight(self, node: onnx.NodeProto, weight: Int8Weight, scales: Tensor, dtype: np.dtype) -> str:
        """Add the int8 initializer of ``weight`` and its DequantizeLinear node."""
        qparams, is_conv = weight.qparams, node.op_type == "Conv"
        row_scales = scales.abs() * (_compute_saturation_factors(weight.values) if qparams.is_static else 1.0)
        if is_conv and qparams.is_static:
            min_scales = self._read_bias(node).abs() / (qparams.get_int8_scale() * _MAX_INTEGER_BIAS)
            row_scales = row_scales.maximum(min_scales)
        row_scales = row_scales.clamp_min(2**-24 if dtype == np.float16 else 1e-20)  # A scale has to be positive.
        values = (weight.values * (scales / row_scales)[:, None]).round().to(torch.int8)
        values = weight.axes.from_matrices(values) if is_conv else values.T
        values_name = self.add_constant(values.contiguous().numpy())
        zero_points = self.add_constant(np.zeros(len(row_scales), np.int8))
        scales_name = self.add_constant(row_scales.numpy().astype(dtype))
        return self.add_node("DequantizeLinear", values_name, scales_name, zero_points, axis=0 if is_conv else 1)

    def _add_input(self, node: onnx.NodeProto, weight: Int8Weight, dtype: np.dtype) -> str:
        """Apply the SmoothQuant scales to the input of ``node``, and quantize it if its range is static."""
        x, input_scales, shape = node.input[0], weight.qparams.input_scales, weight.axes.shape
        if node.op_type == "Conv":
            input_scales = input_scales[: shape[1]].view(-1, *[1] * len(shape[2:]))
        if (input_scales != 1).any():
            x = self.add_node("Mul", x, self.add_constant(input_scales.numpy().astype(dtype)))
        if node.op_type == "Gemm":
            x = self.add_node("Unsqueeze", x, self.add_constant(np.array([0])))
        return self.add_qdq_pair(x, weight.qparams.get_int8_scale(), dtype) if weight.qparams.is_static else x

    def _read_bias(self, node: onnx.NodeProto) -> Tensor:
        if len(node.input) > 2 and node.input[2] in self.constants.names - {""}:
            return torch.from_numpy(self.constants.evaluate_value(node.input[2]).astype(np.float32))
        return torch.zeros(())

    def _compute_output_scale(self, node: onnx.NodeProto, weight: Int8Weight, scales: Tensor) -> float:
        ranges = weight.qparams.output_range * (scales / weight.qparams.row_scales) + self._read_bias(node)
        feeds_only_relu = set(self.consumer_types[node.output[0]]) == {"Relu"}
        max_output = float(ranges.amax() if feeds_only_relu else ranges.abs().amax())
        return _HEADROOM * max(max_output, 1e-6) / QUANT_MAX


def quantize_graph(model: onnx.ModelProto, weights: list[Int8Weight]) -> dict[str, str]:
    """Rewrite ``model`` in place, and return the new name of each matmul's weight.

    A layer for which one static activation range is too inaccurate gets int8 weights, and keeps float activations.
    """
    graph, rewriter = model.graph, _QdqRewriter(model, weights)
    for node in graph.node:
        if not rewriter.rewrite_node(node):
            rewriter.nodes.append(node)
    replace_nodes(graph, rewriter.nodes)
    return rewriter.renamed_weights


def simulate_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of a quantized ``model`` that rounds its activations in float, so nothing clips or overflows."""
    simulated = copy.deepcopy(model)
    del simulated.graph.node[:]
    builder, rounded_names = GraphBuilder(simulated.graph, "astra_fx.simulated"), set()
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear" and node.name.startswith("astra_fx."):
            rounded_names.add(
                builder.add_node("Round", builder.add_node("Div", *node.input[:2]), output=node.output[0])
            )
        elif node.op_type == "DequantizeLinear" and node.input[0] in rounded_names:
            builder.add_node("Mul", *node.input[:2], output=node.output[0])
        else:
            builder.nodes.append(node)
    replace_nodes(simulated.graph, builder.nodes)
    return simulated
