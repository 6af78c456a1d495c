"""Recognizes scaled dot-product attention, together with the views that split, repeat and merge its heads."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from astra_fx.inference.fusion.nodes import (
    are_equal,
    aten,
    find_calls,
    get_arguments,
    get_first_result,
    get_value,
    insert_call,
    is_call,
    replace_node,
)
from astra_fx.inference.fusion.operators import attention
from astra_fx.inference.fusion.views import RESHAPE_OPERATORS

_ATTENTION_OPERATORS = (
    aten.scaled_dot_product_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def recognize_attention(graph: fx.Graph) -> None:
    """Replace each call by `attention` and two views, which `simplify_views` cancels against the model's own."""
    for node in find_calls(graph, *_ATTENTION_OPERATORS):
        arguments, result = get_arguments(node), get_first_result(node)
        if result is None or not _is_supported(arguments):
            continue
        query, key, value = (arguments[name] for name in ("query", "key", "value"))
        _, head_count, _, head_size = map(_get_static_size, get_value(query).shape)
        unrepeated = _remove_head_repeat(key), _remove_head_repeat(value)
        if _match_shapes(*(get_value(operand).shape for operand in unrepeated)):
            key, value = unrepeated
        scale = 1 / math.sqrt(head_size) if arguments["scale"] is None else arguments["scale"]
        bias = _insert_bias(node, arguments["attn_mask"], get_value(query).dtype)
        operands = map(_remove_head_split, (query, key, value))
        y = insert_call(node, attention, *operands, bias, head_size, scale, arguments["is_causal"])
        sizes = [
            _get_static_size(size) or insert_call(node, aten.sym_size.int, y, dim)
            for dim, size in enumerate(get_value(y).shape[:2])
        ]
        y = insert_call(node, aten.view.default, y, [*sizes, head_count, head_size])
        replace_node(result, insert_call(node, aten.permute.default, y, _SWAP_HEADS_AND_TOKENS))
    graph.eliminate_dead_code()


def _get_static_size(size: Any) -> int:
    """Return a size that is equal for all inputs of the graph, and otherwise 0."""
    return size if isinstance(size, int) else size.node.maybe_as_int() or 0


def _is_supported(arguments: dict[str, Any]) -> bool:
    query, key, value, mask = (get_value(arguments[name]) for name in ("query", "key", "value", "attn_mask"))
    has_dynamic_option = any(isinstance(arguments[name], fx.Node) for name in ("is_causal", "scale"))
    if arguments["dropout_p"] or has_dynamic_option or {query.dim(), key.dim()} != {4}:
        return False
    sizes = [_get_static_size(size) for size in (query.shape[1], key.shape[1], query.shape[3])]
    if not all(sizes) or sizes[0] % sizes[1] or are_equal(key.shape[2:3], [0]):
        return False
    if mask is not None and not (
        mask.dtype in (torch.bool, query.dtype) and _match_shapes(mask.shape[-1:], key.shape[2:3])
    ):
        return False
    return _match_shapes(key.shape, value.shape) and _match_shapes(query.shape[:1], key.shape[:1])


def _match_shapes(left: Any, right: Any) -> bool:
    """Return whether neither shape broadcasts. A cache's keys and values have distinct symbols for equal lengths."""
    return list(map(_get_static_size, left)) == list(map(_get_static_size, right))


def _insert_bias(successor: fx.Node, mask: Any, dtype: torch.dtype) -> Any:
    if mask is None or get_value(mask).dtype != torch.bool:
        return mask
    options = {"dtype": dtype, "device": get_value(mask).device}
    values = [insert_call(successor, aten.scalar_tensor.default, value, **options) for value in (0.0, -math.inf)]
    return insert_call(successor, aten.where.self, mask, *values)


def _remove_head_repeat(node: Any) -> fx.Node:
    """Return ``x`` if ``node`` is ``x[:, :, None].expand(...).flatten(1, 2)``, and otherwise ``node``."""
    if not (is_call(node, *RESHAPE_OPERATORS) and is_call(expand := node.args[0], aten.expand.default)):
        return node
    if not (is_call(unsqueeze := expand.args[0], aten.unsqueeze.default) and unsqueeze.args[1] in (2, -3)):
        return node
    shape, expanded_shape, source_shape = (get_value(item).shape for item in (node, expand, unsqueeze.args[0]))
    is_repeat = len(source_shape) == 4 and are_equal([*expanded_shape[:2], *expanded_shape[3:]], source_shape)
    is_repeat = is_repeat and are_equal([shape[0], *shape[2:]], [source_shape[0], *source_shape[2:]])
    return unsqueeze.args[0] if is_repeat else node


def _remove_head_split(node: Any) -> fx.Node:
    """Return ``x`` if ``node`` is ``x.unflatten(2, ...).transpose(1, 2)``, and otherwise ``node``."""
    if not (is_call(node, aten.permute.default) and list(node.args[1]) == _SWAP_HEADS_AND_TOKENS):
        return node
    if not is_call(reshape := node.args[0], *RESHAPE_OPERATORS):
        return node
    batch_size, token_count, head_count, head_size = get_value(reshape).shape
    is_split = are_equal(get_value(reshape.args[0]).shape, [batch_size, token_count, head_count * head_size])
    return reshape.args[0] if is_split else node
