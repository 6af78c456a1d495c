"""Inverses of ``D -> G D H + shift * D``, exact or approximate, for a problem with unit diagonals."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from astra_fx.calibration.compute_dtype import matmul_in_dtype
from astra_fx.oneshot.solvers.problem import NOT_PSD_MESSAGE, Problem, compute_cholesky

Preconditioner = Callable[[Tensor], Tensor]
_BLOCK_WIDTH = 256


def _invert_shifted(matrices: Tensor, shift: float, dtype: torch.dtype) -> Tensor:
    shifted = matrices.clone()
    shifted.diagonal(dim1=-2, dim2=-1).add_(shift)
    # LAPACK's result is column-major. It is symmetric, and its transpose multiplies twice as fast.
    return torch.cholesky_inverse(compute_cholesky(shifted)).mT.to(dtype)


def _compute_eigendecomposition(matrices: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    eigenvalues, eigenvectors = torch.linalg.eigh(matrices)
    if (eigenvalues[:, 0] < -1e-2 * eigenvalues[:, -1]).any():
        raise ValueError(NOT_PSD_MESSAGE)
    return eigenvalues.clamp_min(0), eigenvectors.to(dtype)


def create_dense_preconditioner(problem: Problem, shift: float, dtype: torch.dtype) -> Preconditioner:
    """Return the exact inverse. A sensitivity requires two eigendecompositions, at four times an inversion's cost."""
    if problem.sensitivity is None:
        inverse = _invert_shifted(problem.hessian, shift, dtype)
        return lambda rhs: matmul_in_dtype(rhs, inverse, dtype)
    (row_eigenvalues, row_basis), (column_eigenvalues, column_basis) = (
        _compute_eigendecomposition(problem.sensitivity, dtype),
        _compute_eigendecomposition(problem.hessian, dtype),
    )
    factors = (row_eigenvalues[:, :, None] * column_eigenvalues[:, None, :]).add_(shift).reciprocal_()

    def apply_inverse(rhs: Tensor) -> Tensor:
        rotated = matmul_in_dtype(matmul_in_dtype(row_basis.mT, rhs, dtype), column_basis, dtype).mul_(factors)
        return matmul_in_dtype(matmul_in_dtype(row_basis, rotated, dtype), column_basis.mT, dtype)

    return apply_inverse


def create_block_preconditioner(problem: Problem, shift: float, dtype: torch.dtype) -> Preconditioner:
    """Return the inverse of the Hessian's diagonal blocks, which avoids a factorization cubic in ``in_features``."""
    in_features = problem.hessian.shape[-1]
    width = min(_BLOCK_WIDTH, in_features)
    padding = -in_features % width
    blocks = [
        problem.hessian[:, start : start + width, start : start + width] for start in range(0, in_features, width)
    ]
    inverse = _invert_shifted(torch.stack([*blocks[:-1], F.pad(blocks[-1], (0, padding, 0, padding))], 1), shift, dtype)

    def apply_inverse(rhs: Tensor) -> Tensor:
        rhs_blocks = F.pad(rhs, (0, padding)).unflatten(2, (-1, width)).transpose(1, 2)
        return matmul_in_dtype(rhs_blocks, inverse, dtype).transpose(1, 2).flatten(2)[..., :in_features]

    return apply_inverse


def create_diagonal_preconditioner(problem: Problem, shift: float, dtype: torch.dtype) -> Preconditioner:
    """Return the inverse of the Hessian's diagonal (the Jacobi preconditioner)."""
    return lambda rhs: rhs / (1 + problem.damping + shift)


PRECONDITIONERS = {
    "dense": create_dense_preconditioner,
    "block": create_block_preconditioner,
    "diagonal": create_diagonal_preconditioner,
}
