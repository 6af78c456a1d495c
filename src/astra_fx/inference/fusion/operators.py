"""The device-neutral attention and normalization operators that the passes emit, for inference."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from astra_fx.kernels.library import define_operator


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, head_size: int, scale: float, is_causal: bool
) -> Tensor:
    """Implement `attention` with torch's operators."""
    query, key, value = (
        x if x.dim() == 4 else x.unflatten(2, (x.shape[2] // head_size, head_size)).transpose(1, 2)
        for x in (query, key, value)
    )
    is_grouped = bool(query.shape[1] != key.shape[1])
    y = F.scaled_dot_product_attention(query, key, value, bias, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)
    return y.transpose(1, 2).flatten(2).contiguous()


def _create_fake_attention(query: Tensor, *_: object) -> Tensor:
    shape = query.shape
    return query.new_empty(shape if len(shape) == 3 else (shape[0], shape[2], shape[1] * shape[3]))


attention = define_operator(
    "multi_head_attention(Tensor query, Tensor key, Tensor value, Tensor? bias, int head_size, float scale, "
    "bool is_causal) -> Tensor",
    compute_attention,
    _create_fake_attention,
)
"""Scaled dot-product attention, with a contiguous ``[batch, queries, heads * head_size]`` output.

Each of ``query``, ``key`` and ``value`` is ``[batch, tokens, heads * head_size]`` or ``[batch, heads, tokens,
head_size]``. The key's head count divides the query's. ``bias`` is added to the scores, and may broadcast in every
dimension but the last.
"""


def compute_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, subtracts_mean: bool) -> Tensor:
    """Implement `norm` with two sums, which inductor runs several times faster than its Welford reduction."""
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    y = y - y.mean(-1, keepdim=True) if subtracts_mean else y
    y = y * ((y * y).mean(-1, keepdim=True) + epsilon).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype).contiguous()


norm = define_operator(
    "norm(Tensor x, Tensor? weight, Tensor? bias, float epsilon, bool subtracts_mean) -> Tensor",
    compute_norm,
    lambda x, *_: x.new_empty(x.shape),
)
"""LayerNorm, or RMSNorm unless ``subtracts_mean``, over the last dimension. The output is contiguous."""
