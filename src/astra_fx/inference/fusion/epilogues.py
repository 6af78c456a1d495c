"""Moves the elementwise operators after a packed matmul into its `Epilogue`."""

from __future__ import annotations

import math
from operator import getitem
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
    insert_cast,
    insert_flatten,
    is_call,
    is_feature_vector,
    list_operand_orders,
    replace_node,
)
from astra_fx.inference.fusion.views import RESHAPE_OPERATORS, SQUEEZE_OPERATORS
from astra_fx.kernels.epilogue import Epilogue
from astra_fx.kernels.ops import flatten_matmul_call, packed_matmul, unflatten_matmul_call

_ACTIVATIONS = {aten.relu.default: "relu", aten.gelu.default: "gelu", aten.silu.default: "silu"}
_BATCH_NORM_OPERATORS = (aten._native_batch_norm_legit_no_training.default, aten.batch_norm.default)


def fuse_epilogues(graph: fx.Graph) -> None:
    """Fuse each operator that is the only reader of a matmul's only output."""
    for node in list(graph.nodes):
        if is_call(node, *_ACTIVATIONS):
            _fuse_activation(node)
        elif is_call(node, *_BATCH_NORM_OPERATORS):
            _fuse_batch_norm(node)
        else:
            for output, operand in list_operand_orders(node, (*ADD_OPERATORS, *MULTIPLY_OPERATORS)):
                if _fuse_binary_operator(node, output, operand):
                    break
    graph.eliminate_dead_code()


def _get_open_epilogue(output: Any) -> Epilogue | None:
    """Return the epilogue that produces ``output``, if one more operator can follow in it."""
    if not (is_call(output, getitem) and is_call(matmul := output.args[0], packed_matmul)):
        return None
    epilogues = unflatten_matmul_call(matmul.args)[-1]
    is_exclusive = len(output.users) == len(matmul.users) == len(epilogues) == 1
    return epilogues[0] if is_exclusive and not epilogues[0].activation else None


def _set_epilogue(output: Any, epilogue: Epilogue) -> None:
    matmul = output.args[0]
    matmul.args = flatten_matmul_call(*unflatten_matmul_call(matmul.args)[:-1], [epilogue])


def _replace_by_epilogue(node: fx.Node, output: Any, epilogue: Epilogue) -> None:
    node.prepend(output.args[0])  # The new operands are defined before this position.
    node.prepend(output)
    _set_epilogue(output, epilogue)
    replace_node(node, output)


def _get_feature_dim(output: Any) -> int:
    return -3 if unflatten_matmul_call(output.args[0].args)[2].geometry else -1


def _fuse_activation(node: Any) -> None:
    output = node.args[0]
    while is_call(output, *RESHAPE_OPERATORS, *SQUEEZE_OPERATORS, aten.permute.default) and len(output.users) == 1:
        output = output.args[0]
    if (epilogue := _get_open_epilogue(output)) is not None:
        name = "gelu_tanh" if get_arguments(node).get("approximate") == "tanh" else _ACTIVATIONS[node.target]
        _set_epilogue(output, epilogue._replace(activation=name))
        replace_node(node, node.args[0])


def _fuse_batch_norm(node: Any) -> None:
    arguments, result = get_arguments(node), get_first_result(node)
    output, epilogue = arguments["input"], _get_open_epilogue(arguments["input"])
    if epilogue is None or epilogue.gate or epilogue.residual or arguments.get("training") or result is None:
        return
    if get_value(output).dim() + _get_feature_dim(output) != 1 or not have_same_type(result, output):
        return
    mean, variance, weight, bias = (
        insert_cast(node, arguments[name], torch.float32) for name in ("running_mean", "running_var", "weight", "bias")
    )
    factor = insert_call(node, aten.rsqrt.default, insert_call(node, aten.add.Tensor, variance, arguments["eps"]))
    epilogue = _add_vector(node, epilogue, insert_call(node, aten.neg.default, mean))
    epilogue = _multiply_vector(node, epilogue, _combine_vectors(node, aten.mul.Tensor, weight, factor))
    _replace_by_epilogue(result, output, epilogue if bias is None else _add_vector(node, epilogue, bias))
    if result is not node:
        node.graph.erase_node(node)


def _combine_vectors(successor: fx.Node, target: Any, optional_vector: Any, vector: Any) -> Any:
    vector = insert_cast(successor, vector, torch.float32)
    return vector if optional_vector is None else insert_call(successor, target, optional_vector, vector)


def _add_vector(successor: fx.Node, epilogue: Epilogue, vector: Any) -> Epilogue:
    return epilogue._replace(bias=_combine_vectors(successor, aten.add.Tensor, epilogue.bias, vector))


def _multiply_vector(successor: fx.Node, epilogue: Epilogue, vector: Any) -> Epilogue:
    bias = epilogue.bias and _combine_vectors(successor, aten.mul.Tensor, epilogue.bias, vector)
    return epilogue._replace(scale=_combine_vectors(successor, aten.mul.Tensor, epilogue.scale, vector), bias=bias)


def _fuse_binary_operator(node: fx.Node, output: Any, operand: Any) -> bool:
    epilogue, is_addition = _get_open_epilogue(output), is_call(node, *ADD_OPERATORS)
    if epilogue is None or epilogue.residual or operand is output or not have_same_type(node, output):
        return False
    y, feature_dim = get_value(output), _get_feature_dim(output)
    if not epilogue.gate and isinstance(operand, int | float) and math.isfinite(operand):
        operand = insert_call(
            node, aten.full.default, [y.shape[feature_dim]], operand, dtype=torch.float32, device=y.device
        )
        feature_dim, y = -1, get_value(operand)
    if not epilogue.gate and is_feature_vector(operand, y, feature_dim) and not have_same_type(operand, output):
        epilogue = (_add_vector if is_addition else _multiply_vector)(node, epilogue, insert_flatten(node, operand))
    elif have_same_type(operand, output) and is_addition:
        epilogue = epilogue._replace(residual=operand)
    elif have_same_type(operand, output) and not epilogue.gate and not _prefers_merging(output, operand):
        epilogue = epilogue._replace(gate=operand)
    else:
        return False
    _replace_by_epilogue(node, output, epilogue)
    return True


def _prefers_merging(output: Any, gate: Any) -> bool:
    """Return whether to merge two siblings, which is impossible once one of them is the other's gate.

    Reading the input twice is cheap only on a CPU, and without a transform.
    """
    if not (is_call(gate, getitem) and is_call(gate.args[0], packed_matmul)):
        return False
    x, _, _, transform, _ = unflatten_matmul_call(output.args[0].args)
    return gate.args[0].args[0] is x and (transform is not None or not get_value(x).is_cpu)
