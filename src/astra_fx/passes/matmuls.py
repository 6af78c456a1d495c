"""Finding the matmuls and convolutions that read a weight, and the reduction dimension of each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx

from astra_fx.passes.capture import CapturedGraph, get_node_tensor
from astra_fx.passes.derived_weights import Derivation, find_derivation
from astra_fx.passes.operators import CONVOLUTION_OPS, COPY_OPS, MATMUL_OPS, SLICE_OPS, VIEW_OPS, get_op_name
from astra_fx.sparsity.layouts import Axes


@dataclass(frozen=True)
class MatmulUse:
    """One node that multiplies ``input`` by the weight ``name``."""

    node: fx.Node
    input: fx.Node
    name: str
    axes: Axes
    derivation: Derivation | None = None
    """Set if the operand is not the weight itself, but a tensor that the forward computes from it."""


def find_matmuls(captured: CapturedGraph) -> list[MatmulUse]:
    """Return every matmul or convolution with a parameter in ``captured``, in execution order."""
    uses = []
    for node in captured.graph.nodes:
        if use := _match_per_head_einsum(node, captured):
            uses.append(use)
            continue
        for operand, dim, other_operand in _iterate_operands(node):
            source, dim = _find_source_dim(operand, dim)
            derivation = find_derivation(source, captured) if get_op_name(source) else None
            source = derivation.parameter if derivation else source
            weight = get_node_tensor(source)
            if source not in captured.tensor_names or weight is None or weight.dim() < 2:
                continue
            shape, op = tuple(weight.shape), get_op_name(node)
            if op in CONVOLUTION_OPS and shape == operand.meta["val"].shape:
                groups = node.args[CONVOLUTION_OPS[op]] if len(node.args) > CONVOLUTION_OPS[op] else 1
                axes = Axes(shape, 1, is_conv=True, groups=groups)
            elif op not in CONVOLUTION_OPS and dim >= -2:
                axes = Axes(shape, len(shape) + dim)
            else:
                continue
            uses.append(MatmulUse(node, other_operand, captured.tensor_names[source], axes, derivation))
    return uses


def _match_per_head_einsum(node: fx.Node, captured: CapturedGraph) -> MatmulUse | None:
    """Match an einsum ``node`` that splits its input into heads, such as ``"ibh,hnd->ibnd"``, or merges heads."""
    args: Any = node.args
    if get_op_name(node) != "einsum" or len(args[1]) != 2 or args[1][1] not in captured.tensor_names:
        return None
    (x, weight), terms = args[1], re.split(",|->", args[0].replace(" ", ""))
    if len(terms) != 3 or len(terms[1]) != 3:
        return None
    input_term, weight_term, output_term = terms
    hidden_label, head_labels = weight_term[0], weight_term[1:]
    for reduce_dim, reduced_labels, output_labels in ((0, hidden_label, head_labels), (2, head_labels, hidden_label)):
        batch_labels = input_term.removesuffix(reduced_labels)
        is_match = batch_labels != input_term and output_term == batch_labels + output_labels
        if is_match and not set(batch_labels) & set(weight_term):
            axes = Axes(tuple(weight.meta["val"].shape), reduce_dim, is_per_head=True)
            return MatmulUse(node, x, captured.tensor_names[weight], axes)
    return None


def find_embedding_weights(captured: CapturedGraph) -> set[str]:
    """Return the names of the weights that ``captured`` uses as embedding tables."""
    lookups = (node for node in captured.graph.nodes if get_op_name(node) in ("embedding", "embedding_bag"))
    return {captured.tensor_names[node.args[0]] for node in lookups if node.args[0] in captured.tensor_names}


def _iterate_operands(node: fx.Node) -> Iterator[tuple[Any, int, Any]]:
    """Yield each operand of ``node`` that may be a weight, its negative reduction dimension, and the other operand."""
    op = get_op_name(node)
    args: Any = node.args
    if op == "linear":
        yield args[1], -1, args[0]
    elif op in CONVOLUTION_OPS and not (op == "convolution" and args[6]):
        yield args[1], 1 - args[1].meta["val"].dim(), args[0]
    elif op in MATMUL_OPS:
        left, right = args[MATMUL_OPS[op] :][:2]
        yield from ((right, -2, left), (left, -1, right))
    elif op == "einsum" and len(args[1]) == 2 and "->" in args[0]:
        inputs, output = args[0].replace(" ", "").split("->")
        terms = inputs.split(",")
        reduced_labels = set(terms[0]) & set(terms[1]) - set(output) - {"."}
        for label in reduced_labels if len(reduced_labels) == 1 else ():
            for index in (0, 1):
                yield args[1][index], terms[index].index(label) - len(terms[index]), args[1][1 - index]


def _find_source_dim(node: Any, dim: int) -> tuple[Any, int]:
    """Trace ``dim`` of ``node`` back through casts, views and expert indexing. Return the source node and dimension."""
    while (tensor := get_node_tensor(node)) is not None and tensor.dim() >= -dim:
        op = get_op_name(node)
        is_expert_index = op == "index" and len(node.args[1]) == 1
        if op in COPY_OPS or (is_expert_index and dim >= -2):
            node = node.args[0]
            continue
        if op not in VIEW_OPS | SLICE_OPS:
            break
        source = node.args[0].args[0] if op == "getitem" and get_op_name(node.args[0]) in SLICE_OPS else node.args[0]
        if (base := get_node_tensor(source)) is None:
            break
        matching_dims = [
            base_dim
            for base_dim in range(-base.dim(), 0)
            if (base.size(base_dim), base.stride(base_dim)) == (tensor.size(dim), tensor.stride(dim))
        ]
        if not matching_dims:
            break
        node, dim = source, matching_dims[-1]
    return node, dim
