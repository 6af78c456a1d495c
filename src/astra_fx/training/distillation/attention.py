"""Attention as explicit matmuls, whose bfloat16 backward pass on a CPU is over twice as fast as the fused kernel."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MAX_KEY_LENGTH = 1024
"""The backward pass stores every score, so longer sequences use the fused kernel."""


class UnfusedAttention(TorchFunctionMode):
    """Replaces ``scaled_dot_product_attention`` under CPU autocast, where the unfused version is faster."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is F.scaled_dot_product_attention and len(args) >= 3
        if (
            is_attention
            and args[0].is_cpu
            and args[1].shape[-2] <= _MAX_KEY_LENGTH
            and torch.is_autocast_enabled("cpu")
        ):
            func = compute_attention
        return func(*args, **kwargs or {})


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute attention with the arguments of ``F.scaled_dot_product_attention``."""
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        min_bias = torch.finfo(scores.dtype).min / 2  # Finite, so that a fully masked row gives no NaN.
        bias = torch.where(attn_mask, 0.0, min_bias) if attn_mask.dtype == torch.bool else attn_mask.clamp_min(min_bias)
        scores = scores + bias.to(scores.dtype)
    return F.dropout(scores.softmax(-1), dropout_p) @ value
