"""Recognizes the tanh approximation of GELU where a model writes out its formula, as GPT-2 and T5 do."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial
from torch import fx

from astra_fx.inference.fusion.nodes import (
    ADD_OPERATORS,
    MULTIPLY_OPERATORS,
    aten,
    find_calls,
    have_same_type,
    insert_call,
    is_call,
    list_operand_orders,
    replace_node,
)

_TANH_ARGUMENT = math.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715])
_MAX_DEPTH = 6


def recognize_gelu(graph: fx.Graph) -> None:
    """Replace ``0.5 * x * (1 + tanh(p(x)))``, with any grouping of its factors and of the polynomial ``p``."""
    if not graph.find_nodes(op="call_function", target=aten.tanh.default):
        return
    for node in find_calls(graph, *MULTIPLY_OPERATORS):
        factors = [factor for operand in node.args for factor in _list_factors(operand)]
        tensors = [factor for factor in factors if isinstance(factor, fx.Node)]
        if len(tensors) != 2 or [factor for factor in factors if factor not in tensors] != [0.5]:
            continue
        for x, other in (tensors, tensors[::-1]):
            if have_same_type(x, node) and _is_gelu_factor(other, x):
                replace_node(node, insert_call(node, aten.gelu.default, x, approximate="tanh"))
                break
    graph.eliminate_dead_code()


def _list_factors(argument: Any) -> list[Any]:
    is_product = is_call(argument, *MULTIPLY_OPERATORS) and len(argument.users) == 1
    return list(argument.args) if is_product else [argument]


def _is_gelu_factor(node: fx.Node, x: fx.Node) -> bool:
    for tanh, constant in list_operand_orders(node, ADD_OPERATORS):
        if constant == 1 and is_call(tanh, aten.tanh.default):
            polynomial = _parse_polynomial(tanh.args[0], x, _MAX_DEPTH)
            return polynomial.degree() == 3 and np.allclose(polynomial.coef, _TANH_ARGUMENT, rtol=1e-6, atol=0)
    return False


def _parse_polynomial(argument: Any, x: fx.Node, depth: int) -> Polynomial:
    """Return ``argument`` as a polynomial in ``x``. It has a NaN coefficient if it is none."""
    if argument is x:
        return Polynomial([0, 1])
    if isinstance(argument, int | float):
        return Polynomial([argument])
    if depth and is_call(argument, aten.pow.Tensor_Scalar) and argument.args[1] in (2, 3):
        return _parse_polynomial(argument.args[0], x, depth - 1) ** int(argument.args[1])
    if depth and list_operand_orders(argument, (*ADD_OPERATORS, *MULTIPLY_OPERATORS)):
        left, right = (_parse_polynomial(operand, x, depth - 1) for operand in argument.args)
        return left + right if is_call(argument, *ADD_OPERATORS) else left * right
    return Polynomial([math.nan])
