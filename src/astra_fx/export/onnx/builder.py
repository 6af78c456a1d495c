"""Adding constants and nodes to an ONNX graph."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class GraphBuilder:
    """Appends constants to ``graph`` and nodes to ``nodes``, without duplicates."""

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self.graph, self.prefix = graph, prefix
        self.nodes: list[onnx.NodeProto] = []
        self.names_by_key: dict[Any, str] = {}

    def add_constant(self, array: np.ndarray, name: str | None = None) -> str:
        """Add an initializer unless an equal one exists, and return its name."""
        key = name or (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self.names_by_key:
            self.names_by_key[key] = name or f"{self.prefix}.constant_{len(self.names_by_key)}"
            self.graph.initializer.append(numpy_helper.from_array(array, self.names_by_key[key]))
        return self.names_by_key[key]

    def add_integers(self, *values: int) -> str:
        """Add an int64 vector, such as a shape."""
        return self.add_constant(np.array(values, np.int64))

    def add_float(self, value: float) -> str:
        """Add a float32 scalar."""
        return self.add_constant(np.array(value, np.float32))

    def add_node(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Add a node unless an equal one exists, and return the name of its output."""
        key = (op_type, inputs, output, repr(attributes))
        if key not in self.names_by_key:
            name = self.names_by_key[key] = output or f"{self.prefix}.{op_type}_{len(self.names_by_key)}"
            self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return self.names_by_key[key]


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Make ``nodes`` the nodes of ``graph``, and remove everything that no output depends on."""
    live_names, live_nodes = {output.name for output in graph.output}, []
    for node in reversed(list(nodes)):
        if not live_names.isdisjoint(node.output):
            live_nodes.append(copy.deepcopy(node))
            live_names.update(_iterate_input_names(node))
    del graph.node[:]
    graph.node.extend(reversed(live_nodes))
    for entries in (graph.initializer, graph.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name not in live_names:
                del entries[index]


def _iterate_input_names(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for subgraph_node in attribute.g.node:
            yield from _iterate_input_names(subgraph_node)
