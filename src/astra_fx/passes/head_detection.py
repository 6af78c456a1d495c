"""Distinguishing output heads and routers from the body of a model, by the consumers of their outputs."""

from __future__ import annotations

from torch import fx

from astra_fx.passes.capture import CapturedGraph
from astra_fx.passes.matmuls import MatmulUse
from astra_fx.passes.operators import get_op_name
from astra_fx.passes.residuals import is_residual_add

HEAD_ROLE = "output head"
ROUTER_ROLE = "router"


def detect_roles(captured: CapturedGraph, matmuls: list[MatmulUse]) -> dict[str, str]:
    """Return the role of each weight in ``matmuls`` that is a head or a router.

    A head reaches the model's output, and a router a top-k, with no weight, norm or residual addition in between.
    """
    matmul_nodes = {use.node for use in matmuls}
    feeds_body: set[fx.Node] = set()
    feeds_output: set[fx.Node] = set()
    feeds_topk: set[fx.Node] = set()
    for node in reversed(captured.graph.nodes):
        for user in node.users:
            if user in matmul_nodes or get_op_name(user).endswith("_norm") or is_residual_add(user, captured):
                feeds_body.add(node)
                continue
            if user in feeds_body:
                feeds_body.add(node)
            if user.op == "output" or user in feeds_output:
                feeds_output.add(node)
            if get_op_name(user) == "topk" or user in feeds_topk:
                feeds_topk.add(node)
    roles = {use.name: ROUTER_ROLE for use in matmuls if use.node in feeds_topk}
    roles |= {use.name: HEAD_ROLE for use in matmuls if use.node in feeds_output}
    body_names = {use.name for use in matmuls if use.node in feeds_body and use.node not in feeds_topk}
    return {name: role for name, role in roles.items() if name not in body_names}
