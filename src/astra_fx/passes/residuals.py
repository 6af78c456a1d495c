"""Finding residual additions, and the weights whose output is added to the residual stream unchanged."""

from __future__ import annotations

from torch import fx

from astra_fx.passes.capture import CapturedGraph, get_node_tensor
from astra_fx.passes.matmuls import MatmulUse
from astra_fx.passes.operators import COPY_OPS, RESHAPE_OPS, get_op_name

_IDENTITY_OPS = COPY_OPS | RESHAPE_OPS | {"dropout"}


def is_residual_add(node: fx.Node, captured: CapturedGraph) -> bool:
    """Return whether ``node`` adds two activations of the same shape."""
    if get_op_name(node) != "add" or any(operand in captured.tensor_names for operand in node.all_input_nodes):
        return False
    left, right = (get_node_tensor(operand) for operand in node.args[:2])
    return left is not None and right is not None and left.dim() >= 2 and left.shape == right.shape


def find_residual_adds(captured: CapturedGraph, matmuls: list[MatmulUse]) -> dict[str, fx.Node]:
    """Return the residual addition of each weight in ``matmuls`` that can cancel the stream's error at that node."""
    names_by_add: dict[fx.Node, str] = {}
    for use in matmuls:
        node = use.node
        while len(node.users) == 1 and not use.axes.is_conv and len(use.axes.shape) == 2:
            node = next(iter(node.users))
            if is_residual_add(node, captured) and not node.kwargs:
                names_by_add[node] = use.name  # If two matmuls feed one addition, the later one cancels the error.
            op = get_op_name(node)
            is_bias_add = op == "add" and any(source in captured.tensor_names for source in node.all_input_nodes)
            if not (op in _IDENTITY_OPS or is_bias_add):
                break
    return {name: node for node, name in names_by_add.items()}
