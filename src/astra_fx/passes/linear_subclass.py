"""Recognizing a subclass of Linear whose forward is equivalent to ``F.linear``."""

from __future__ import annotations

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astra_fx._utils.model_calls import isolate_forward
from astra_fx.passes.capture import capture_graph
from astra_fx.passes.matmuls import find_matmuls
from astra_fx.passes.operators import COPY_OPS, VIEW_OPS, get_op_name
from astra_fx.sparsity.layouts import Axes

_IGNORED_OPS = COPY_OPS | VIEW_OPS | {""}


def is_equivalent_to_linear(layer: nn.Module, axes: Axes) -> bool:
    """Return whether ``layer`` traces to one matmul along ``axes``, a bias and views, and matches ``F.linear``."""
    if axes.is_conv or len(inspect.signature(layer.forward).parameters) != 1 or list(layer.children()):
        return False
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False  # MultiheadAttention reads the weight of its output projection, and never calls the layer.
    weight, bias = layer.get_parameter("weight"), layer._parameters.get("bias")
    x = torch.randn(2, 3, axes.shape[axes.reduce_dim], generator=torch.Generator().manual_seed(0)).to(weight)
    try:
        captured = capture_graph(layer, ((x,), {}), layer.forward)
        with isolate_forward(layer):
            actual = layer.forward(x)
    except Exception:  # The forward requires a different input type or shape.
        return False
    weight_uses = [use for use in find_matmuls(captured) if (use.name, use.axes) == ("weight", axes)]
    compute_nodes = [node for node in captured.graph.nodes if get_op_name(node) not in _IGNORED_OPS]
    add_nodes = [node for node in compute_nodes if get_op_name(node) == "add"]
    if len(weight_uses) != 1 or len(compute_nodes) != 1 + len(add_nodes) or len(add_nodes) > (bias is not None):
        return False
    expected = F.linear(x, axes.to_matrices(weight.detach())[0], None if bias is None else bias.detach())
    tolerance = torch.finfo(weight.dtype).eps ** 0.5 / 4
    is_comparable = isinstance(actual, Tensor) and (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return is_comparable and bool((actual - expected).float().norm() <= tolerance * expected.float().norm())
