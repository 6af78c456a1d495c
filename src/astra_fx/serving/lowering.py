"""Exports a packed model to a graph of the library's operators.

The fused ATen graph's own operators are replaced by placeholders, which torch's exporter copies into the ONNX graph.
`astra_fx.serving.library_nodes` then gives those their weights and their fallback functions.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from operator import getitem
from typing import Any

import onnx
import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map_only

from astra_fx._utils.model_calls import CallArgs
from astra_fx.export.onnx.graph_io import export_float_graph
from astra_fx.inference.fusion.nodes import aten, find_calls, get_value, is_call, replace_node
from astra_fx.inference.fusion.operators import attention, compute_attention, compute_norm, norm
from astra_fx.inference.fusion.pipeline import fuse_graph
from astra_fx.kernels.cpu.structs import ACTIVATIONS, TRANSFORM_MULTIPLE
from astra_fx.kernels.onnxruntime import opset
from astra_fx.kernels.ops import flatten_matmul_call, packed_matmul, unflatten_matmul_call, unpack_rows
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.serving.library_nodes import complete_placeholders
from astra_fx.sparsity.block_diagonal import multiply_block_diagonal

_TO_NHWC, _TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]
_MIN_OPSET = 18


def export_library_graph(model: nn.Module, call: CallArgs, options: dict[str, Any]) -> onnx.ModelProto:
    """Return the graph of a model that `pack_for_library` packed. ``options`` are for ``torch.onnx.export``."""
    if options.get("dynamic_axes"):
        raise ValueError("runtime='onnxruntime' does not support dynamic_axes: pass dynamic_shapes")
    if (opset_version := options.get("opset_version") or _MIN_OPSET) < _MIN_OPSET:
        raise ValueError(f"opset_version: runtime='onnxruntime' needs {_MIN_OPSET} or higher, got {opset_version}")
    weights = {name: weight for name, weight in model.named_parameters() if isinstance(weight, PackedTensor)}
    capture = functools.partial(_capture_program, model, weights, options.get("dynamic_shapes"))
    proto = export_float_graph(model, call, options, capture)
    complete_placeholders(proto, weights)
    return proto


def _capture_program(
    model: nn.Module, weights: Mapping[str, PackedTensor], dynamic_shapes: Any, call: CallArgs
) -> torch.export.ExportedProgram:
    dynamic_shapes = tree_map_only(str, lambda _: torch.export.Dim.DYNAMIC, dynamic_shapes)
    # With this setting, a dynamic dimension may have size 1 in the example.
    with torch.no_grad(), fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(model, *call, dynamic_shapes=dynamic_shapes, strict=False).run_decompositions({})
    fuse_graph(program.graph_module)
    graph, names = program.graph, _find_weight_names(program, weights)
    is_int8 = any(weight.descriptor.spec.input_key for weight in weights.values())
    for node in find_calls(graph, packed_matmul):
        _lower_matmul(node, names)
    for node in find_calls(graph, unpack_rows):
        data, _, in_features, out_features, indices, dtype = node.args
        node.target, node.args = _emit_rows, (names[data], out_features, in_features, indices, dtype)
    for node in find_calls(graph, attention, norm):
        is_float32 = get_value(node).dtype == torch.float32
        if node.target is norm:
            node.target = _emit_norm if is_float32 else compute_norm
        elif is_float32:
            node.target, node.args = _emit_attention, (*node.args, is_int8)
        else:
            node.target = compute_attention
    graph.eliminate_dead_code()
    program.graph_module.recompile()
    return program


def _find_weight_names(program: torch.export.ExportedProgram, weights: Mapping[str, PackedTensor]) -> dict[Any, str]:
    """Return the parameter's name for each input node that holds packed data."""
    names_by_address = {weight.packed_data.data_ptr(): name for name, weight in weights.items()}
    tensors, names = program.state_dict | program.constants, {}
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        tensor = tensors.get(spec.target)
        if isinstance(tensor, Tensor) and tensor.dtype == torch.uint8 and tensor.data_ptr() in names_by_address:
            names[node] = names_by_address[tensor.data_ptr()]
    return names


def _lower_matmul(node: fx.Node, names: Mapping[Any, str]) -> None:
    """Replace a `packed_matmul` by `_emit_matmul`. Between two convolutions, the permutations cancel."""
    graph, (x, weights, spec, transform, epilogues) = node.graph, unflatten_matmul_call(node.args)

    def to_nhwc(source: Any) -> Any:
        if source is None or spec.geometry is None:
            return source
        if is_call(source, aten.permute.default) and list(source.args[1]) == _TO_NCHW:
            return source.args[0]
        with graph.inserting_before(node):
            return graph.call_function(aten.permute.default, (source, _TO_NHWC))

    epilogues = [item._replace(gate=to_nhwc(item.gate), residual=to_nhwc(item.residual)) for item in epilogues]
    node.args = flatten_matmul_call(to_nhwc(x), [names[data] for data in weights], spec, transform, epilogues)
    node.target = _emit_matmul
    for output in list(node.users) if spec.geometry else ():
        with graph.inserting_before(output):
            permuted = graph.call_function(aten.permute.default, (graph.call_function(getitem, output.args), _TO_NCHW))
        name, permuted.meta = output.name, output.meta
        replace_node(output, permuted)
        permuted.name = name  # The program's signature refers to an output by name.


def _emit_placeholder(
    op_type: str, inputs: Sequence[Tensor | None], shapes: Sequence[Sequence[Any]], **attributes: Any
) -> list[Tensor]:
    dtypes, name = [torch.float32] * len(shapes), f"{opset.DOMAIN}::{op_type}"
    return list(
        torch.onnx.ops.symbolic_multi_out(name, inputs, attributes, dtypes=dtypes, shapes=shapes, version=opset.VERSION)
    )


def _emit_matmul(*arguments: Any) -> list[Tensor]:
    """The placeholder's inputs are ``x``, ``transform``, and the four tensors of each epilogue."""
    x, names, spec, transform, epilogues = unflatten_matmul_call(arguments)
    if transform is not None and transform.shape[-1] % TRANSFORM_MULTIPLE:
        x, transform = multiply_block_diagonal(x, transform), None
    leading_shape, geometry = x.shape[:-1], opset.Geometry()
    if spec.geometry:
        leading_shape = torch.Size([x.shape[0], *spec.geometry.compute_output_size(x.shape[1:3])])
        geometry = opset.Geometry(1, *(size for field in spec.geometry for size in field))
    outputs = []
    for start in range(0, len(names), opset.MAX_WEIGHTS):
        chunk = slice(start, start + opset.MAX_WEIGHTS)
        outputs += _emit_placeholder(
            "PackedMatMul",
            [x, transform, *(operand for epilogue in epilogues[chunk] for operand in epilogue[:-1])],
            [(*leading_shape, size) for size in spec.out_features[chunk]],
            weights=list(names[chunk]),
            activations=[ACTIVATIONS.index(epilogue.activation) for epilogue in epilogues[chunk]],
            geometry=list(geometry),
            transform_size=0 if transform is None else int(transform.shape[-1]),
        )
    return outputs


def _emit_rows(name: str, out_features: int, in_features: int, indices: Tensor | None, dtype: torch.dtype) -> Tensor:
    shape = (*((out_features,) if indices is None else indices.shape), in_features)
    return _emit_placeholder("Rows", [] if indices is None else [indices], [shape], weight=name)[0].to(dtype)


def _emit_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    head_size: int,
    scale: float,
    is_causal: bool,
    allow_int16: bool,
) -> Tensor:
    head_counts = [int(x.shape[1] if x.dim() == 4 else x.shape[2] // head_size) for x in (query, key, value)]
    return _emit_placeholder(
        "Attention",
        [query, key, value, bias],
        [(query.shape[0], query.shape[-2], head_counts[0] * head_size)],
        head_size=head_size,
        scale=float(scale),
        is_causal=int(is_causal),
        allow_int16=int(allow_int16),
        head_counts=head_counts,
        ranks=[x.dim() for x in (query, key, value)],
    )[0]


def _emit_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, subtracts_mean: bool) -> Tensor:
    inputs = [x, *(None if operand is None else operand.float() for operand in (weight, bias))]
    return _emit_placeholder("Norm", inputs, [x.shape], epsilon=float(epsilon), subtracts_mean=int(subtracts_mean))[0]
