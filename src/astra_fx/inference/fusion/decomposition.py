"""Decomposes the operators that were kept whole for the passes and that remain in the graph afterward."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import getitem
from typing import Any

from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from astra_fx.inference.fusion.nodes import aten, find_calls, get_value, is_call, replace_node
from astra_fx.inference.fusion.operators import attention, compute_attention, compute_norm, norm

MATCHED_OPERATORS = (
    aten._native_batch_norm_legit_no_training.default,
    aten.gelu.default,
    aten.native_layer_norm.default,
    aten.silu.default,
)
"""The passes match these, so a tracer must not decompose them."""


def decompose_operators(graph: fx.Graph, decompositions: Mapping[Any, Callable[..., Any]]) -> None:
    """Apply ``decompositions`` to the operators that the passes match or emit."""
    implementations = {attention: compute_attention, norm: compute_norm}
    for node in find_calls(graph, *MATCHED_OPERATORS, aten._to_copy.default, *implementations):
        function: Any = implementations.get(node.target, node.target)
        result = inline_call(node, function, node.args, decompositions, node.kwargs)
        if isinstance(result, fx.Node):
            replace_node(node, result)
            continue
        for user in list(node.users):
            assert is_call(user, getitem)
            replace_node(user, result[user.args[1]])
        graph.erase_node(node)
    graph.eliminate_dead_code()


def inline_call(
    successor: fx.Node,
    function: Callable[..., Any],
    args: Sequence[Any],
    decompositions: Mapping[Any, Callable[..., Any]],
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Insert the operators of a call whose arguments contain nodes before ``successor``, and return its result."""
    sources = list(dict.fromkeys(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, fx.Node)))

    def call_function(*values: Any) -> Any:
        values_by_node = dict(zip(sources, values, strict=True))
        traced_args, traced_kwargs = tree_map_only(fx.Node, values_by_node.get, (args, kwargs or {}))
        return function(*traced_args, **traced_kwargs)

    values = [get_value(source) for source in sources]
    with detect_fake_mode(values), enable_python_dispatcher():  # type: ignore[union-attr]
        traced = make_fx(call_function, decompositions)(*values).graph
    with successor.graph.inserting_before(successor):
        return successor.graph.graph_copy(traced, dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True)))
