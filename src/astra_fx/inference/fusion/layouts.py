"""Lets the passes ignore strides and aliasing, and restores both wherever they are observable.

`pin_layouts` inserts a marker after each tensor whose memory is read by an output or by an operator such as
``as_strided``. `restore_layouts` replaces a marker by a copy if the passes have changed that memory. All other tensors
keep the layout that their producer gives them, so convolutions stay channels-last.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from astra_fx.inference.fusion.nodes import are_equal, aten, get_value, insert_call, is_call, replace_node, update_value

_TRACED_INPUTS = "astra_fx_traced_inputs"
_MEMORY_OPERATORS = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten._reshape_alias.default,
    aten.resize.default,
    aten.sym_storage_offset.default,
    aten.sym_stride.int,
    aten.view.dtype,
    aten.view_as_complex.default,
    aten.view_as_real.default,
)


def _mark_layout(tensor: Tensor) -> Tensor:
    """The target of a marker, which no pass matches."""
    return tensor


def is_view(node: Any) -> bool:
    """Return whether a node's value may alias its first argument."""
    return getattr((node.args[0] if is_call(node, getitem) else node).target, "is_view", False)


def _find_base(node: Any) -> fx.Node:
    while is_view(node):
        node = node.args[0]
    return node


def _observes_memory(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        is_foreign = node.target.namespace not in ("aten", "prims", "astra_fx")
        is_data_dependent = "unbacked_bindings" in node.meta  # Recomputing its value would allocate new symbols.
        return is_foreign or is_data_dependent or node.target._schema.is_mutable or node.target in _MEMORY_OPERATORS
    return node.target is not getitem


def _describe_inputs(node: fx.Node) -> str:
    values = tree_leaves(fx.map_arg((node.args, node.kwargs), get_value))
    layouts = [id(value) if is_call(node, getitem) else value.stride() for value in values if _is_strided(value)]
    return repr((node.args, layouts))


def _is_strided(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def has_dim_order(tensor: Tensor, dim_order: Sequence[int]) -> bool:
    """Return whether ``tensor`` is dense for every input of the graph, with its outermost dimension first."""
    stride, clamped_stride = 1, 1
    for dim in reversed(dim_order):
        size, actual = tensor.shape[dim], [tensor.stride(dim)]
        if not (are_equal([size], [1]) or are_equal(actual, [stride]) or are_equal(actual, [clamped_stride])):
            return False
        stride, clamped_stride = stride * size, clamped_stride * torch.sym_max(size, 1)
    return True


def insert_copy(successor: fx.Node, source: fx.Node, dim_order: Sequence[int]) -> fx.Node:
    """Insert a dense copy of ``source`` that has ``dim_order``."""
    if list(dim_order) == sorted(dim_order):
        return insert_call(successor, aten.clone.default, source, memory_format=torch.contiguous_format)
    permuted = insert_call(successor, aten.permute.default, source, list(dim_order))
    inverse_order = [dim_order.index(dim) for dim in range(len(dim_order))]
    return insert_call(
        successor, aten.permute.default, insert_copy(successor, permuted, sorted(dim_order)), inverse_order
    )


def pin_layouts(graph: fx.Graph) -> None:
    """Insert the markers. The views between a marked tensor and its observer are duplicated."""

    @functools.cache
    def pin_tensor(node: Any) -> fx.Node:
        base = _find_base(node)
        if base.op != "call_function" or not _is_strided(get_value(base)):
            return node
        source = node if node is base else pin_tensor(node.args[0])
        with graph.inserting_after(node):
            if node is base:
                pinned = graph.call_function(_mark_layout, (node,))
            else:
                pinned = graph.call_function(node.target, (source, *node.args[1:]), node.kwargs)
        pinned.meta["val"] = get_value(node)
        return pinned

    for node in list(graph.nodes):
        if _observes_memory(node):
            for source in node.all_input_nodes:
                if (pinned := pin_tensor(source)) is not source:
                    node.replace_input_with(source, pinned)
    for node in graph.nodes:
        node.meta[_TRACED_INPUTS] = _describe_inputs(node)


def restore_layouts(graph: fx.Graph) -> None:
    """Recompute the fake values whose inputs have new strides, and remove the markers."""
    observed_bases = set()
    for node in list(graph.nodes):
        traced_inputs = node.meta.pop(_TRACED_INPUTS, None)
        if is_call(node, _mark_layout):
            source, expected = node.all_input_nodes[0], get_value(node)
            base, dim_order = _find_base(source), expected.dim_order()
            is_shared = base.op != "call_function" or base in observed_bases
            is_whole = are_equal([get_value(base).numel()], [expected.numel()])
            is_unchanged = get_value(source) is expected or (is_whole and has_dim_order(get_value(source), dim_order))
            if is_shared or not is_unchanged:
                source = insert_copy(node, source, dim_order)
            observed_bases.add(_find_base(source))
            replace_node(node, source)
        elif node.op == "call_function" and traced_inputs != _describe_inputs(node):
            if is_call(node, aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
            if node.target in _MEMORY_OPERATORS or not _observes_memory(node):
                update_value(node)
