"""Finding multi-head attention whose heads are slices of four linear layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import fx

from astra_fx.passes.capture import CapturedGraph
from astra_fx.passes.matmuls import MatmulUse, find_matmuls
from astra_fx.passes.operators import COPY_OPS, VIEW_OPS, get_op_name

_HEADWISE_OPS = VIEW_OPS | COPY_OPS | {"mul", "div"}
"""They keep the heads apart, if their other arguments are not tensors."""


class AttentionBlock(NamedTuple):
    """The projections around one call of ``scaled_dot_product_attention``."""

    query: MatmulUse
    key: MatmulUse
    value: MatmulUse
    output: MatmulUse
    node: fx.Node

    @property
    def head_size(self) -> int:
        """The number of features of each head."""
        return self.node.meta["val"].shape[-1]


def find_attention_blocks(captured: CapturedGraph) -> list[AttentionBlock]:
    """Return the blocks whose projections have equal widths, and whose tensors and activations have no other use.

    The graph does not show whether the Python code works with fewer heads.
    """
    linears = {use.node: use for use in find_matmuls(captured) if get_op_name(use.node) == "linear"}
    users_by_name = captured.collect_tensor_users()

    def is_exclusive(use: MatmulUse) -> bool:
        names = [captured.tensor_names.get(source, "") for source in use.node.all_input_nodes[1:]]
        return all(users_by_name.get(name) == {use.node} for name in names)

    blocks = []
    for node in captured.graph.nodes:
        if get_op_name(node) == "scaled_dot_product_attention":
            candidates = [
                *(_find_producer(operand, linears) for operand in node.args[:3]),
                _find_consumer(node, linears),
            ]
            uses = [use for use in candidates if use and is_exclusive(use)]
            widths = {use.axes.shape[0] for use in uses[:3]} | {use.axes.shape[1] for use in uses[3:]}
            if len({use.name for use in uses}) == 4 and len(widths) == 1:
                blocks.append(AttentionBlock(uses[0], uses[1], uses[2], uses[3], node))
    return blocks


def _is_headwise(node: fx.Node) -> bool:
    return get_op_name(node) in _HEADWISE_OPS and len(node.all_input_nodes) == 1


def _find_producer(node: Any, linears: Mapping[fx.Node, MatmulUse]) -> MatmulUse | None:
    while len(node.users) == 1 and _is_headwise(node):
        [node] = node.all_input_nodes
    return linears.get(node) if len(node.users) == 1 else None


def _find_consumer(node: fx.Node, linears: Mapping[fx.Node, MatmulUse]) -> MatmulUse | None:
    while len(node.users) == 1:
        [node] = node.users
        if not _is_headwise(node):
            return linears.get(node)
    return None
