"""Recognizes LayerNorm and RMSNorm over the last dimension, as operators and as formulas."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from astra_fx.inference.fusion.nodes import (
    ADD_OPERATORS,
    MULTIPLY_OPERATORS,
    aten,
    get_arguments,
    get_first_result,
    get_value,
    have_same_type,
    insert_call,
    insert_flatten,
    is_call,
    is_feature_vector,
    list_operand_orders,
    replace_node,
)
from astra_fx.inference.fusion.operators import norm

_LAYER_NORM_OPERATORS = (aten.layer_norm.default, aten.native_layer_norm.default)


def recognize_norms(graph: fx.Graph) -> None:
    """Replace each normalization, with its weight and its bias, by `norm`."""
    for node in list(graph.nodes):
        is_operator = is_call(node, *_LAYER_NORM_OPERATORS, aten.rms_norm.default)
        arguments = _match_operator(node) if is_operator else _match_formula(node) or _match_affine(node)
        if arguments and (result := get_first_result(node)) and have_same_type(result, arguments[0]):
            replace_node(result, insert_call(node, norm, *arguments))
    graph.eliminate_dead_code()


def _match_operator(node: fx.Node) -> tuple[Any, ...] | None:
    arguments = get_arguments(node)
    x, epsilon = arguments["input"], arguments["eps"]
    if epsilon is None:
        epsilon = torch.finfo(torch.promote_types(get_value(x).dtype, torch.float32)).eps
    if len(arguments["normalized_shape"]) != 1 or isinstance(epsilon, fx.Node):
        return None
    return x, arguments["weight"], arguments.get("bias"), epsilon, is_call(node, *_LAYER_NORM_OPERATORS)


def _match_formula(node: Any) -> tuple[Any, ...] | None:
    """Match ``y * rsqrt(mean(y ** 2) + epsilon)`` or ``y / sqrt(...)``, where ``y`` is ``x`` or ``x - mean(x)``."""
    is_division = is_call(node, aten.div.Tensor)
    for y, root in [node.args] if is_division else list_operand_orders(node, MULTIPLY_OPERATORS):
        if not is_call(root, aten.sqrt.default if is_division else aten.rsqrt.default):
            continue
        for variance, epsilon in list_operand_orders(root.args[0], ADD_OPERATORS):
            if isinstance(epsilon, int | float) and _is_square(_get_mean_input(variance), y):
                is_centered = is_call(y, aten.sub.Tensor) and not y.kwargs and _get_mean_input(y.args[1]) is y.args[0]
                x = y.args[0] if is_centered else y
                return (x, None, None, float(epsilon), is_centered) if get_value(x).is_floating_point() else None
    return None


def _get_mean_input(node: Any) -> Any:
    """Return ``x`` if ``node`` is ``x.mean(-1, keepdim=True)``, and otherwise None."""
    if not is_call(node, aten.mean.dim):
        return None
    x, dims, keeps_dim, dtype = get_arguments(node).values()
    return x if keeps_dim and dtype is None and list(dims or ()) in ([-1], [get_value(x).dim() - 1]) else None


def _is_square(node: Any, x: Any) -> bool:
    if is_call(node, aten.pow.Tensor_Scalar):
        return node.args == (x, 2)
    return is_call(node, aten.mul.Tensor, aten.square.default) and all(operand is x for operand in node.args)


def _match_affine(node: fx.Node) -> tuple[Any, ...] | None:
    """Match a multiplication or an addition that can become the weight or the bias of the `norm` before it."""
    for source, vector in list_operand_orders(node, (*MULTIPLY_OPERATORS, *ADD_OPERATORS)):
        if is_call(source, norm) and len(source.users) == 1 and is_feature_vector(vector, get_value(source), -1):
            x, weight, bias, *options = source.args
            if bias is None and is_call(node, *ADD_OPERATORS):
                return x, weight, insert_flatten(node, vector), *options
            if bias is None and weight is None:
                return x, insert_flatten(node, vector), None, *options
    return None
