"""Synthetic operands for verifying and timing a backend."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from astra_fx.kernels.cuda.backend import GemmShape

_PERIOD_GROUP_COUNT = 4099
"""The values repeat after this many groups of four. It is a prime, so that the rows of a matrix differ."""
_MAX_RELATIVE_ERROR = 0.02
_GROUP_MASKS = [mask for mask in itertools.product((0, 1), repeat=4) if sum(mask) == 2]


def create_test_matrix(row_count: int, column_count: int, shape: GemmShape, *, is_sparse: bool = False) -> Tensor:
    """Return small integers, which every dtype holds exactly, without advancing torch's random generators."""
    generator = torch.Generator().manual_seed(int(is_sparse))
    values = torch.randint(-7, 8, (_PERIOD_GROUP_COUNT, 4), generator=generator, device="cpu")
    if is_sparse:
        mask_indices = torch.randint(len(_GROUP_MASKS), (_PERIOD_GROUP_COUNT,), generator=generator, device="cpu")
        values *= torch.tensor(_GROUP_MASKS, device="cpu")[mask_indices]
    period, numel = values.flatten().to(shape.dtype).to(shape.device), row_count * column_count
    return period.expand(numel // len(period) + 1, -1).flatten()[:numel].view(row_count, column_count)


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two products agree up to rounding. This synchronizes the device."""
    if actual.shape != expected.shape:
        return False
    error, norm = (torch.linalg.vector_norm(y, dtype=torch.float32) for y in (actual - expected, expected))
    return bool(error <= _MAX_RELATIVE_ERROR * norm)
