"""Counting nonzeros at memory bandwidth.

On a CPU, torch's ``count_nonzero``, ``any`` and sums over a short dimension take 10 to 30 times as long.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

_UINT8_MAX = 255


def is_finite(tensor: Tensor) -> bool:
    """Return whether ``tensor`` contains no NaN or infinity, in one pass and without allocating a mask."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    if tensor.dtype == torch.float8_e4m3fn:  # It has no reductions, no infinity and one NaN of each sign.
        return not (tensor.view(torch.uint8) & 0x7F == 0x7F).any()
    return all(math.isfinite(extremum) for extremum in tensor.detach().aminmax())


def count_nonzeros(tensor: Tensor) -> int:
    """Return the number of nonzero elements of ``tensor``."""
    return int(count_true(tensor.detach().bool().reshape(-1), 0))


def count_true(mask: Tensor, dim: int) -> Tensor:
    """Return ``mask.sum(dim, keepdim=True)`` for a boolean ``mask``, in an unspecified integer dtype."""
    shape, size = mask.shape, mask.shape[dim]
    inner_size = math.prod(shape[dim + 1 :])
    addends = mask.contiguous().view(math.prod(shape[:dim]), size, inner_size).view(torch.uint8)
    aligned_word_sizes = [nbytes for nbytes in (8, 4) if size % nbytes == 0 and addends.storage_offset() % nbytes == 0]
    word_size = max(aligned_word_sizes, default=None)
    if inner_size == 1 and word_size and addends.numel():
        # Multiplying by 0x0101... sums the bytes of a word into its most significant byte.
        words = addends.view(-1).view(torch.int64 if word_size == 8 else torch.int32)
        addends = (words * (256**word_size // 255)).bitwise_right_shift_(8 * word_size - 8).view(len(addends), -1, 1)
    if 0 < addends.shape[1] <= 4:
        counts = functools.reduce(torch.add, addends.split(1, 1))
    elif inner_size > 1 and size > _UINT8_MAX:
        chunks = addends.split(_UINT8_MAX, 1)
        counts = functools.reduce(torch.add, (chunk.sum(1, dtype=torch.uint8).long() for chunk in chunks))
    else:
        counts = addends.sum(1, dtype=addends.dtype if size <= _UINT8_MAX else torch.int64)
    return counts.view(*shape[:dim], 1, *shape[dim + 1 :])
