"""Finding weights that read the same input, such as the query, key and value projections."""

from __future__ import annotations

from typing import Any

from torch import fx

from astra_fx.passes.capture import get_node_tensor
from astra_fx.passes.matmuls import MatmulUse
from astra_fx.passes.operators import COPY_OPS, RESHAPE_OPS, get_op_name


def find_shared_inputs(matmuls: list[MatmulUse]) -> dict[str, str]:
    """Map each weight in ``matmuls`` that shares its input to the name of the first weight with that input.

    Only matrices that are used once qualify, so that all of them receive identical rows.
    """
    uses_by_name: dict[str, list[MatmulUse]] = {}
    for use in matmuls:
        uses_by_name.setdefault(use.name, []).append(use)
    names_by_input: dict[fx.Node, list[str]] = {}
    for name, (first_use, *other_uses) in uses_by_name.items():
        if not other_uses and len(first_use.axes.shape) == 2:
            names_by_input.setdefault(_find_source_node(first_use.input), []).append(name)
    return {name: names[0] for names in names_by_input.values() if len(names) > 1 for name in names}


def _find_source_node(node: Any) -> fx.Node:
    """Trace ``node`` back through copies and reshapes that preserve the last dimension."""
    while get_op_name(node) in COPY_OPS | RESHAPE_OPS:
        source, result = get_node_tensor(node.args[0]), get_node_tensor(node)
        if source is None or result is None or source.shape[-1:] != result.shape[-1:]:
            break
        node = node.args[0]
    return node
