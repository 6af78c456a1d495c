"""Merges packed matmuls with one input, such as the query, key and value, which is then quantized once."""

from __future__ import annotations

from operator import getitem
from typing import Any

from torch import fx

from astra_fx.inference.fusion.nodes import find_calls, insert_call, is_call, replace_node
from astra_fx.kernels.ops import flatten_matmul_call, packed_matmul, unflatten_matmul_call


def merge_siblings(graph: fx.Graph) -> None:
    """Merge calls with equal input, transform, format, ``input_key`` and geometry, at the first one's position."""
    first_nodes: dict[Any, fx.Node] = {}
    for node in find_calls(graph, packed_matmul):
        x, _, spec, transform, _ = unflatten_matmul_call(node.args)
        key = x, transform, spec._replace(out_features=())
        first = first_nodes.get(key)
        if first is None or (dependencies := _find_later_dependencies(node, first)) is None:
            first_nodes[key] = node
            continue
        for dependency in sorted(dependencies):
            first.prepend(dependency)
        first_nodes[key] = _merge_calls(first, node)


def _find_later_dependencies(node: fx.Node, first: fx.Node) -> set[fx.Node] | None:
    """Return the nodes after ``first`` that ``node`` depends on. None if it depends on ``first`` or a later matmul."""
    dependencies, pending = set(), list(node.all_input_nodes)
    while pending:
        if (source := pending.pop()) not in dependencies and not source < first:
            if is_call(source, packed_matmul):
                return None
            dependencies.add(source)
            pending += source.all_input_nodes
    return dependencies


def _merge_calls(first: fx.Node, second: fx.Node) -> fx.Node:
    x, weights, spec, transform, epilogues = unflatten_matmul_call(first.args)
    _, second_weights, second_spec, _, second_epilogues = unflatten_matmul_call(second.args)
    spec = spec._replace(out_features=spec.out_features + second_spec.out_features)
    arguments = flatten_matmul_call(x, [*weights, *second_weights], spec, transform, [*epilogues, *second_epilogues])
    merged = insert_call(first, packed_matmul, *arguments)
    for node, offset in ((first, 0), (second, len(weights))):
        for output in list(node.users):
            replace_node(output, insert_call(first, getitem, merged, offset + output.args[1]))  # type: ignore[operator]
    for node in (first, second):
        node.graph.erase_node(node)
    return merged
