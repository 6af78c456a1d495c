"""Evaluates the constants of an ONNX graph, and finds the weights among them by the nodes that consume them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from astra_fx.export.bitmask import BitmaskTensor
from astra_fx.kernels.onnxruntime import opset
from astra_fx.sparsity.layouts import Axes

_FOLDABLE_OPS = {"Constant", "Identity", "Cast", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice"}
_FOLDABLE_OPS |= {"Split", "Gather", "CumSum", "Mul", "Add", "Sub", "Div", "Mod", "Concat"}
_FOLDABLE_OPS |= {"QuantizeLinear", "DequantizeLinear"}
"""Operators that exporters leave between a large weight and its matmul, and those of the compact and QDQ formats."""
_MATMUL_INPUTS: dict[str, dict[int, int | None]] = {
    "MatMul": {0: None, 1: None},
    "Gemm": {0: None, 1: None},
    "Conv": {1: None},
    "MatMulInteger": {0: 2, 1: 3},
    "ConvInteger": {1: 3},
    "QLinearMatMul": {0: 2, 3: 5},
    "QLinearConv": {3: 5},
    "QGemm": {0: 2, 3: 5},
    "DynamicQuantizeMatMul": {1: 3},
    "MatMulIntegerToFloat": {1: 5},
}
"""For each matmul operator, the indices of the inputs that can be weights, each with the index of its zero point."""


class GraphConstants:
    """The values in a graph that do not depend on its inputs, computed on demand."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producers = {output: node for node in model.graph.node for output in node.output}
        self.opsets = {entry.domain: entry.version for entry in model.opset_import}
        self.names = {"", *self.initializers}
        for node in model.graph.node:
            if node.op_type in _FOLDABLE_OPS and self.names.issuperset(node.input):
                self.names.update(node.output)

    def find_source(self, name: str) -> tuple[str, bool] | None:
        """Return the constant that the value ``name`` transposes or selects experts from, and whether it transposes."""
        is_transposed, visited_names = False, set()
        while name not in self.names and (node := self.producers.get(name)):
            if name in visited_names:
                raise ValueError(f"its graph has a cycle through {name}")
            visited_names.add(name)
            attributes = get_attributes(node)
            permutation = list(attributes.get("perm", []))
            if node.op_type == "Transpose" and permutation[-2:] == [len(permutation) - 1, len(permutation) - 2]:
                is_transposed = not is_transposed
            elif not (node.op_type in ("Gather", "GatherND") and attributes.get("axis", 0) == 0):
                return None
            name = node.input[0]
        return (name, is_transposed) if name in self.names else None

    def evaluate_value(self, name: str, cache: dict[str, np.ndarray] | None = None) -> np.ndarray:
        """Return the constant ``name``. ``cache`` holds the intermediate values of one evaluation."""
        if name in self.initializers:
            return numpy_helper.to_array(self.initializers[name])
        cache = {} if cache is None else cache
        if name not in cache:
            node = self.producers[name]
            inputs = {key: self.evaluate_value(key, cache) for key in node.input if key}
            outputs: Any = ReferenceEvaluator(node, opsets=self.opsets).run(None, inputs)
            cache[name] = outputs[list(node.output).index(name)]
        return cache[name]


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attributes of ``node`` by name."""
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def iterate_weights(model: onnx.ModelProto) -> Iterator[tuple[str, Tensor, Axes]]:
    """Yield the name, the values and the axes of each constant operand of a matmul or a convolution."""
    constants = GraphConstants(model)
    visited_uses: set[tuple[str, Axes]] = set()
    for node in model.graph.node:
        if (node.domain, node.op_type) == (opset.DOMAIN, "PackedMatMul"):
            yield from _iterate_packed_weights(node, constants)
        if node.op_type not in _MATMUL_INPUTS or len(node.input) < 2:
            continue
        attributes, is_conv = get_attributes(node), "Conv" in node.op_type
        for input_index, zero_point_index in _MATMUL_INPUTS[node.op_type].items():
            reduces_last_dim = bool(attributes.get("transB")) if input_index else not attributes.get("transA")
            if (source := constants.find_source(node.input[input_index])) is None:
                continue
            name, is_transposed = source
            array = constants.evaluate_value(name)
            if array.ndim < 2 or array.dtype.kind in "OSU":
                continue
            axes = Axes(array.shape, array.ndim - (2 if reduces_last_dim == is_transposed else 1))
            if is_conv:
                axes = Axes(array.shape, 1, is_conv=True, groups=attributes.get("group", 1))
            if zero_point_index and any(zero_point_names := node.input[zero_point_index : zero_point_index + 1]):
                zero_point = constants.evaluate_value(zero_point_names[0]).astype(np.int16)
                if zero_point.ndim == 1 and (is_conv or axes.reduce_dim == array.ndim - 1):  # One per row.
                    zero_point = zero_point.reshape(-1, *[1] * (array.ndim - 1 if is_conv else 1))
                array = array - zero_point
            if (name, axes) not in visited_uses:
                has_other_use = any(name == other_name for other_name, _ in visited_uses)
                label = f"{name} (as {node.name} reads it)" if has_other_use else name
                visited_uses.add((name, axes))
                yield label, torch.from_numpy(array.astype(np.float64 if array.itemsize == 8 else np.float32)), axes


def _iterate_packed_weights(node: onnx.NodeProto, constants: GraphConstants) -> Iterator[tuple[str, Tensor, Axes]]:
    attributes = get_attributes(node)
    if attributes["version"] > opset.VERSION:
        raise ValueError(f"it has operators of version {attributes['version']}; this astra_fx reads {opset.VERSION}")
    geometry = opset.Geometry(*attributes["geometry"])
    operands = iter(attributes["operands"][len(opset.MATMUL_SHARED_ROLES) :])
    for out_features in attributes["out_features"]:
        indices = dict(zip(opset.MATMUL_WEIGHT_ROLES, operands, strict=False))
        name, shape = node.input[indices["values"]], (out_features, attributes["in_features"])
        matrix = torch.tensor(constants.evaluate_value(name))
        if indices["mask"]:
            mask = torch.tensor(constants.evaluate_value(node.input[indices["mask"]]))
            matrix = BitmaskTensor(mask, matrix.flatten(), shape).to_dense()
        weight = matrix.reshape(shape).float()
        if geometry.is_convolution:
            weight = weight.view(out_features, geometry.kernel_height, geometry.kernel_width, -1).movedim(-1, 1)
        yield name, weight, Axes(tuple(weight.shape), 1, is_conv=bool(geometry.is_convolution))
