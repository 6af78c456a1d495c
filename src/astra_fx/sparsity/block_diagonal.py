"""Arithmetic with a block-diagonal transform, stored as ``[block_count, block_size, block_size]``."""

from __future__ import annotations

import torch
from torch import Tensor


def fit_core(matrix: Tensor, transform: Tensor, core: Tensor) -> Tensor | None:
    """Return a core with the zeros of ``core`` that reproduces the ``[out, in]`` ``matrix`` under ``transform``.

    Return None if no such core matches within rounding error.
    """
    epsilon = max(torch.finfo(tensor.dtype).eps for tensor in (matrix, core, matrix.float()))
    tolerance = 16 * epsilon * matrix.double().norm()
    matrix, transform = matrix.double(), transform.double()
    if (multiply_block_diagonal(core.double(), transform.mT) - matrix).norm() <= tolerance / 8:
        return core
    fitted_core = multiply_block_diagonal(matrix, torch.linalg.inv(transform).mT).masked_fill_(core == 0, 0)
    return fitted_core if (multiply_block_diagonal(fitted_core, transform.mT) - matrix).norm() <= tolerance else None


def fit_transform(matrix: Tensor, zero_mask: Tensor, initial_transform: Tensor) -> Tensor:
    """Return the transform near ``initial_transform`` under which the core of ``matrix`` is zero at ``zero_mask``.

    The rows of ``matrix`` in which a column of the core is zero are orthogonal to one row of the inverse transform.
    That determines the row up to its scale.
    """
    block_count, block_size, _ = initial_transform.shape
    inverse = torch.linalg.inv(initial_transform.double())
    identity = torch.eye(block_size, dtype=torch.float64, device=initial_transform.device)
    cores = multiply_block_diagonal(matrix.double(), inverse.mT).view(-1, block_count, block_size)
    for index, (core, is_zero) in enumerate(zip(cores.unbind(1), zero_mask.view_as(cores).unbind(1), strict=True)):
        grams = (core.T * is_zero.T[:, None]) @ core + 1e-12 * core.square().sum().clamp_min(1e-30) * identity
        correction = torch.linalg.solve(grams, identity[:, :, None])[:, :, 0]
        inverse[index] = correction / correction.diagonal()[:, None] @ inverse[index]
    return torch.linalg.inv_ex(inverse).inverse.to(initial_transform.dtype)


def multiply_block_diagonal(x: Tensor, blocks: Tensor) -> Tensor:
    """Return ``x @ torch.block_diag(*blocks)``."""
    block_count, block_size, _ = blocks.shape
    slices = x.reshape(-1, block_count, block_size).transpose(0, 1)
    return torch.bmm(slices, blocks).transpose(0, 1).reshape(x.shape)
