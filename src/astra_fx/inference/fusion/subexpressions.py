"""Computes equal expressions once, such as the cast of a shared input or each layer's conversion of the mask."""

from __future__ import annotations

from operator import getitem
from typing import Any

import torch
from torch import fx

from astra_fx.inference.fusion.nodes import replace_node


def merge_subexpressions(graph: fx.Graph) -> None:
    """Merge deterministic ATen calls with equal arguments. Aliasing changes, so the layouts must be pinned."""
    first_nodes: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if node.target is getitem or _is_deterministic(node):
            key = node.target, repr(node.args), repr(node.kwargs)  # Unlike equality, repr tells 1 from 1.0.
            if first_nodes.setdefault(key, node) is not node:
                replace_node(node, first_nodes[key])


def _is_deterministic(node: Any) -> bool:
    if getattr(node.target, "namespace", None) not in ("aten", "prims") or "unbacked_bindings" in node.meta:
        return False
    return not node.target._schema.is_mutable and torch.Tag.nondeterministic_seeded not in node.target.tags
