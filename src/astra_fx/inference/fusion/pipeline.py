"""The entry point of the fusion passes, for the ``astra`` backend and for exporters."""

from __future__ import annotations

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from astra_fx.inference.fusion.attention import recognize_attention
from astra_fx.inference.fusion.epilogues import fuse_epilogues
from astra_fx.inference.fusion.gelu import recognize_gelu
from astra_fx.inference.fusion.layouts import pin_layouts, restore_layouts
from astra_fx.inference.fusion.nodes import aten, find_calls
from astra_fx.inference.fusion.norms import recognize_norms
from astra_fx.inference.fusion.siblings import merge_siblings
from astra_fx.inference.fusion.subexpressions import merge_subexpressions
from astra_fx.inference.fusion.views import simplify_views


def find_mutation(graph: fx.Graph) -> fx.Node | None:
    """Return a node that mutates a tensor, other than the final write-backs to inputs. None if there is none."""
    is_write_back = True
    for node in reversed(graph.nodes):
        is_write_back = is_write_back and (node.op == "output" or node.target is aten.copy_.default)
        if not is_write_back and isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            return node
    return None


def fuse_graph(graph_module: fx.GraphModule) -> None:
    """Fuse an inference graph in place. Its weights stay inputs, and its outputs keep their strides.

    Args:
        graph_module: A functionalized ATen graph with fake values, from AOTAutograd or from
            ``torch.export.export(...).run_decompositions({})``.

    Raises:
        ValueError: If the graph is not functionalized.
    """
    graph = graph_module.graph
    if (node := find_mutation(graph)) is not None:
        raise ValueError(
            f"graph_module: expected a functionalized graph, but node {node.name} calls {node.target}; "
            "call run_decompositions({}) first"
        )
    for node in find_calls(graph, aten._assert_tensor_metadata.default):  # Each would count as a tensor's reader.
        graph.erase_node(node)
    graph.eliminate_dead_code()
    output_names = [getattr(output, "name", None) for output in tree_leaves(graph.output_node().args)]
    pin_layouts(graph)
    simplify_views(graph)
    recognize_attention(graph)
    simplify_views(graph)
    merge_subexpressions(graph)
    recognize_gelu(graph)
    recognize_norms(graph)
    fuse_epilogues(graph)
    merge_siblings(graph)
    restore_layouts(graph)
    _restore_output_names(graph, output_names)
    graph.lint()
    graph_module.recompile()


def _restore_output_names(graph: fx.Graph, names: list[str | None]) -> None:
    """The signature of an ``ExportedProgram`` refers to the outputs by name."""
    nodes = {node.name: node for node in graph.nodes}
    for output, name in zip(tree_leaves(graph.output_node().args), names, strict=True):
        if name is not None and output.name != name and output.op != "placeholder":
            if name in nodes:
                nodes[name].name, nodes[output.name] = output.name, nodes[name]
            output.name, nodes[name] = name, output
