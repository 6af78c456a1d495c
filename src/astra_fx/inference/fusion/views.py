"""Removes copies and views that leave the values as they are, and composes consecutive views."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from astra_fx.inference.fusion.nodes import aten, get_arguments, get_value, have_same_type, is_call, replace_node

RESHAPE_OPERATORS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
SQUEEZE_OPERATORS = (aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default)
_SHAPE_OR_DTYPE_OPERATORS = (
    *RESHAPE_OPERATORS,
    *SQUEEZE_OPERATORS,
    aten._to_copy.default,
    aten.alias.default,
    aten.clone.default,
    aten.contiguous.default,
    aten.expand.default,
    aten.slice.Tensor,
    aten.type_as.default,
    torch.ops.prims.convert_element_type.default,
)
"""Each is the identity if its result has the shape, the dtype and the device of its input."""


def simplify_views(graph: fx.Graph) -> None:
    """Afterward every transposition is a ``permute``. Strides change, so the layouts must be pinned."""
    for node in list(graph.nodes):
        if is_call(node, aten.transpose.int, aten.permute.default):
            _simplify_permutation(node)
        elif is_call(node, aten.dropout.default) and not get_arguments(node)["train"]:
            replace_node(node, node.args[0])
        elif is_call(node, *_SHAPE_OR_DTYPE_OPERATORS):
            _simplify_reshape(node)
    graph.eliminate_dead_code()


def _simplify_reshape(node: Any) -> None:
    source = node.args[0]
    while is_call(node, *RESHAPE_OPERATORS) and is_call(source, *RESHAPE_OPERATORS, *SQUEEZE_OPERATORS):
        source = source.args[0]
        node.update_arg(0, source)
    if is_call(node, *SQUEEZE_OPERATORS) and is_call(source, *SQUEEZE_OPERATORS):
        source = source.args[0]
    if have_same_type(node, source):
        replace_node(node, source)


def _simplify_permutation(node: Any) -> None:
    source, dim_count = node.args[0], get_value(node).dim()
    if not dim_count:
        return
    if is_call(node, aten.transpose.int):
        dims, (first, second) = list(range(dim_count)), node.args[1:]
        dims[first], dims[second] = dims[second], dims[first]
    else:
        dims = [dim % dim_count for dim in node.args[1]]
    if is_call(source, aten.permute.default):
        source, dims = source.args[0], [source.args[1][dim] for dim in dims]
    if dims == sorted(dims):
        replace_node(node, source)
    else:
        node.target, node.args = aten.permute.default, (source, dims)
