"""Turns the placeholders of `astra_fx.serving.lowering` into the nodes that `kernels.onnxruntime.opset` specifies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from astra_fx.export.bitmask import BitmaskTensor
from astra_fx.export.onnx.builder import GraphBuilder, replace_nodes
from astra_fx.export.onnx.constants import get_attributes
from astra_fx.kernels.cpu.packing import unpack_values
from astra_fx.kernels.cpu.packing_format import PackingFormat
from astra_fx.kernels.onnxruntime import opset
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.serving import fallbacks
from astra_fx.serving.fallbacks import WeightOperands

_MIN_IR_VERSION = 10
"""The first with overloaded functions."""


def complete_placeholders(model: onnx.ModelProto, weights: Mapping[str, PackedTensor]) -> None:
    """Rewrite ``model`` in place. ``weights`` are the packed parameters, by the names that the placeholders have."""
    builder = _LibraryGraphBuilder(model, weights)
    rewriters: dict[str, Callable[..., None]] = {
        "PackedMatMul": builder.rewrite_matmul,
        "Rows": builder.rewrite_rows,
        "Attention": builder.rewrite_attention,
        "Norm": builder.rewrite_norm,
    }
    for node in model.graph.node:
        if node.domain == opset.DOMAIN:
            rewriters[node.op_type](node, **get_attributes(node))
        else:
            builder.nodes.append(node)
    replace_nodes(model.graph, builder.nodes)
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)


def _get_inputs(node: onnx.NodeProto, count: int) -> list[str]:
    """Return ``count`` input names. An absent input is empty, and the exporter omits those at the end."""
    return [*node.input, *[""] * (count - len(node.input))]


class _LibraryGraphBuilder(GraphBuilder):
    def __init__(self, model: onnx.ModelProto, weights: Mapping[str, PackedTensor]) -> None:
        super().__init__(model.graph, "astra_fx")
        self.model, self.weights = model, weights
        self.overloads: dict[bytes, str] = {}
        self.table_names = {
            get_attributes(node)["weight"].decode()
            for node in model.graph.node
            if (node.domain, node.op_type) == (opset.DOMAIN, "Rows") and node.input
        }
        """The weights whose rows are looked up, which are stored without a mask."""

    def add_weight(self, name: str) -> WeightOperands:
        """Add the initializers of a packed weight."""
        data, descriptor = self.weights[name].packed_data, self.weights[name].descriptor
        kernel, spec, qparams = descriptor.kernel, descriptor.spec, descriptor.problem.qparams
        shape = spec.out_features[0], spec.in_features
        if kernel.supports_matmul:
            matrix = unpack_values(data, PackingFormat.parse(spec.variant), *shape)
        else:
            matrix = kernel.split_data(data, spec)[0]  # type: ignore[attr-defined]
        values, mask, scales = matrix if kernel.is_quantized else matrix.float(), "", ["", ""]
        encoded = BitmaskTensor.from_dense(values)
        if name not in self.table_names and encoded.mask.nbytes + encoded.values.nbytes < values.nbytes:
            values, mask = encoded.values, self.add_constant(encoded.mask.numpy(), f"{name}.mask")
        if kernel.is_quantized and qparams:
            scales = [self.add_constant(vector.numpy()) for vector in (qparams.row_scales, qparams.input_scales)]
        return WeightOperands(shape, mask, self.add_constant(values.numpy(), f"{name}.values"), *scales)

    def add_library_node(
        self, placeholder: onnx.NodeProto, operands: Sequence[str], add_body: Callable[..., Any], **attributes: Any
    ) -> None:
        """Add a node and its fallback function. ``add_body`` takes a builder, and a name for each operand."""
        inputs = [placeholder.input[0], *filter(None, operands)]
        indices = [inputs.index(name, 1) if name else 0 for name in operands]
        attributes |= {"version": opset.VERSION, "operands": indices}
        function = fallbacks.create_function(self.model, placeholder.op_type, len(inputs), attributes, add_body)
        if (key := function.SerializeToString(deterministic=True)) not in self.overloads:
            self.overloads[key] = function.overload = str(len(self.overloads))
            self.model.functions.append(function)
        identity = {"domain": opset.DOMAIN, "overload": self.overloads[key], "name": placeholder.name}
        self.nodes.append(helper.make_node(placeholder.op_type, inputs, placeholder.output, **identity, **attributes))

    def rewrite_matmul(
        self,
        node: onnx.NodeProto,
        weights: list[bytes],
        activations: list[int],
        geometry: list[int],
        transform_size: int,
    ) -> None:
        """Add a ``PackedMatMul``."""
        stored = [self.add_weight(name.decode()) for name in weights]
        _, transform, *epilogues = _get_inputs(node, 2 + 4 * len(weights))
        operands = [stored[0].input_scales, transform]
        for index, weight in enumerate(stored):
            operands += [weight.mask, weight.values, weight.row_scales, *epilogues[4 * index :][:4]]
        attributes: dict[str, Any] = {
            "in_features": stored[0].shape[1],
            "out_features": [weight.shape[0] for weight in stored],
            "activations": activations,
            "geometry": geometry,
        }
        add_body = functools.partial(fallbacks.add_matmul_body, transform_size=transform_size, **attributes)
        self.add_library_node(node, operands, add_body, **attributes)

    def rewrite_rows(self, node: onnx.NodeProto, weight: bytes) -> None:
        """Add the standard operators that dequantize some rows of a weight, or all."""
        rows = fallbacks.add_row_nodes(self, self.add_weight(weight.decode()), *node.input)
        self.add_node("Identity", rows, output=node.output[0])

    def rewrite_attention(
        self, node: onnx.NodeProto, head_counts: list[int], ranks: list[int], allow_int16: int, **attributes: Any
    ) -> None:
        """Add an ``Attention``."""
        add_body = functools.partial(fallbacks.add_attention_body, head_counts=head_counts, ranks=ranks, **attributes)
        self.add_library_node(node, _get_inputs(node, 4)[1:], add_body, allow_int16=allow_int16, **attributes)

    def rewrite_norm(self, node: onnx.NodeProto, **attributes: Any) -> None:
        """Add a ``Norm``."""
        add_body = functools.partial(fallbacks.add_norm_body, **attributes)
        self.add_library_node(node, _get_inputs(node, 3)[1:], add_body, **attributes)
