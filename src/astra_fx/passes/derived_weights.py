"""Operands that a forward computes from a parameter, as by ``weight_norm``, scaling, fake quantization or centering."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from astra_fx.passes.capture import CapturedGraph, get_node_tensor
from astra_fx.passes.operators import get_op_name

_META_KEY = "astra_derivation"
_MAX_NODE_COUNT = 64
"""An operand that depends on more nodes is treated as an activation, not as a derived weight."""


class Derivation(NamedTuple):
    """The ``nodes`` that compute an operand from a ``parameter`` of the same shape."""

    parameter: fx.Node
    nodes: frozenset[fx.Node]
    preserves_zeros: bool


def find_derivation(operand: fx.Node, captured: CapturedGraph) -> Derivation | None:
    """Return the derivation of ``operand``, cached in its ``meta``.

    Return None if it depends on the model's input, or not on exactly one parameter of its shape.
    """
    if _META_KEY not in operand.meta:
        operand.meta[_META_KEY] = _compute_derivation(operand, captured)
    return operand.meta[_META_KEY]


def _compute_derivation(operand: fx.Node, captured: CapturedGraph) -> Derivation | None:
    nodes, worklist = {operand}, [operand]
    while worklist:
        sources = set(worklist.pop().all_input_nodes) - nodes
        nodes |= sources
        worklist += sources
        reads_input = any(source.op == "placeholder" or get_op_name(source) == "embedding" for source in sources)
        if len(nodes) > _MAX_NODE_COUNT or reads_input:
            return None
    shape = getattr(get_node_tensor(operand), "shape", ())
    candidates = {
        captured.tensor_names[node]: node
        for node in nodes & captured.tensor_names.keys()
        if isinstance(tensor := get_node_tensor(node), nn.Parameter) and tensor.shape == shape
    }
    if len(candidates) != 1 or len(shape) < 2:
        return None
    [parameter] = candidates.values()
    call_nodes = frozenset(node for node in nodes if node.op == "call_function")
    return Derivation(parameter, call_nodes, _is_zero_preserving(operand, parameter.meta["val"], captured))


@torch.no_grad()
def _is_zero_preserving(operand: fx.Node, weight: Tensor, captured: CapturedGraph) -> bool:
    """Evaluate ``operand`` on copies, with a random half of ``weight`` zeroed, and return whether those stay zero."""
    zero_mask = (torch.rand(weight.shape, generator=torch.Generator().manual_seed(0)) < 0.5).to(weight.device)

    @functools.cache
    def evaluate_node(node: fx.Node) -> Any:
        if node.op == "get_attr":
            tensor = fx.graph_module._get_attr(captured.graph_module, str(node.target))
            return tensor.masked_fill(zero_mask, 0) if tensor is weight else tensor.clone()
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), evaluate_node)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    with torch.random.fork_rng([weight.device] if weight.is_cuda else []):
        return not evaluate_node(operand).nan_to_num(0.0)[zero_mask].any()
