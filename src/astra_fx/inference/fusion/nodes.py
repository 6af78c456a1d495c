"""Reads and inserts the nodes of an ATen graph, whose ``meta["val"]`` holds a fake value. Nothing here adds a guard."""

from __future__ import annotations

from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten
ADD_OPERATORS = (aten.add.Tensor, aten.add.Scalar)
MULTIPLY_OPERATORS = (aten.mul.Tensor, aten.mul.Scalar)


def get_value(argument: Any) -> Any:
    """Return the fake value of a node. A constant is its own value."""
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def is_call(argument: Any, *targets: Any) -> bool:
    """Return whether ``argument`` is a node that calls one of ``targets``."""
    return isinstance(argument, fx.Node) and argument.op == "call_function" and argument.target in targets


def find_calls(graph: fx.Graph, *targets: Any) -> list[fx.Node]:
    """Return the nodes that call one of ``targets``, in execution order."""
    return [node for node in graph.nodes if is_call(node, *targets)]


def get_arguments(node: Any) -> dict[str, Any]:
    """Return all arguments of an operator's node by their names in its schema, with the defaults filled in."""
    parameters = node.target._schema.arguments
    positional = {parameter.name: argument for parameter, argument in zip(parameters, node.args, strict=False)}
    return {parameter.name: parameter.default_value for parameter in parameters} | positional | dict(node.kwargs)


def list_operand_orders(node: Any, targets: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return both orders of the operands of a commutative operator in ``targets``, or no order for another node."""
    if not is_call(node, *targets) or len(node.args) != 2 or node.kwargs.get("alpha", 1) != 1:
        return []
    return [node.args, node.args[::-1]]


def get_first_result(node: fx.Node) -> fx.Node | None:
    """Return the node that holds an operator's first result. None if another result is read."""
    if isinstance(get_value(node), Tensor):
        return node
    users = list(node.users)
    return users[0] if len(users) == 1 and is_call(users[0], getitem) and users[0].args[1] == 0 else None


def are_equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Return whether two sequences of sizes are equal for every input of the graph."""
    return len(left) == len(right) and statically_known_true(sym_eq(tuple(left), tuple(right)))


def have_same_type(left: Any, right: Any) -> bool:
    """Return whether two nodes hold tensors of the same shape, dtype and device."""
    left, right = get_value(left), get_value(right)
    if not (isinstance(left, Tensor) and isinstance(right, Tensor)):
        return False
    return (left.dtype, left.device) == (right.dtype, right.device) and are_equal(left.shape, right.shape)


def is_feature_vector(argument: Any, tensor: Tensor, feature_dim: int) -> bool:
    """Return whether ``argument`` broadcasts against ``tensor`` with one element per index of a negative dimension."""
    vector = get_value(argument)
    if not isinstance(vector, Tensor) or vector.dim() < -feature_dim:
        return False
    return are_equal(vector.shape, [tensor.shape[dim] if dim == feature_dim else 1 for dim in range(-vector.dim(), 0)])


def update_value(node: Any) -> None:
    """Compute the node's fake value from those of its inputs."""
    values = [get_value(source) for source in node.all_input_nodes or node.graph.find_nodes(op="placeholder")]
    args, kwargs = fx.map_arg((node.args, node.kwargs), get_value)
    with detect_fake_mode(values), enable_python_dispatcher(), torch.no_grad():  # type: ignore[union-attr]
        node.meta["val"] = node.target(*args, **kwargs)


def insert_call(successor: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Insert a call before ``successor``, and return its node."""
    with successor.graph.inserting_before(successor):
        node = successor.graph.call_function(target, args, kwargs)
    update_value(node)
    return node


def insert_cast(successor: fx.Node, source: Any, dtype: torch.dtype) -> Any:
    """Return a node with the values of ``source`` in ``dtype``, or None for None."""
    if source is None or get_value(source).dtype == dtype:
        return source
    return insert_call(successor, aten._to_copy.default, source, dtype=dtype)


def insert_flatten(successor: fx.Node, source: fx.Node) -> fx.Node:
    """Return a node with the values of ``source`` in one dimension."""
    return source if get_value(source).dim() == 1 else insert_call(successor, aten.reshape.default, source, [-1])


def replace_node(node: fx.Node, replacement: fx.Node) -> None:
    """Redirect the users of ``node``, and erase it."""
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
