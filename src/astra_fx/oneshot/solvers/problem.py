"""The pruning problem of one weight, and the linear algebra that the solvers share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from astra_fx.sparsity.block_diagonal import multiply_block_diagonal
from astra_fx.sparsity.layouts import Axes, Layout
from astra_fx.sparsity.scopes import compute_support

SENSITIVITY_DAMPING = 0.3
_WEIGHT_PRIOR_RATIO, _REMAINING_DAMPING_RATIO = 3.0, 0.15
NOT_PSD_MESSAGE = "hessian is not positive semi-definite: expected X.T @ X / n"


@dataclass(frozen=True)
class Problem:
    """Minimize ``tr(G D H D^T) - 2 tr(G D cross^T)`` over sparse ``W``, where ``D = W - weight``.

    Tensors are float32 stacks of matrices, as `Axes.to_matrices` returns them. Without ``cross`` and
    ``sensitivity`` this is the squared error of the layer's output.
    """

    weight: Tensor
    """``[count, out, in]``"""
    hessian: Tensor
    """``H = X^T X / n``, as ``[count, in, in]``"""
    axes: Axes
    layout: Layout
    cross: Tensor | None = None
    """``E^T X / n``, where ``E`` is the required change of the output."""
    sensitivity: Tensor | None = None
    """``G``, as ``[count, out, out]``: the weighting of each direction of output error."""
    damping: float = 0.002
    """L2 regularization toward ``weight``, relative to each feature's energy."""
    damping_floor: float = 0.002
    """Additional regularization, relative to a typical feature's energy.

    Without it, a feature that is nearly zero in calibration gets very large weights, which corrupt the output for
    any input that activates it.
    """

    def to_tiles(self, matrices: Tensor) -> Tensor:
        """Reshape ``matrices`` to the layout's tiles."""
        return self.layout.to_tiles(self.axes.from_matrices(matrices))

    def from_tiles(self, tiles: Tensor) -> Tensor:
        """Reshape ``tiles`` to matrices: the inverse of `to_tiles`."""
        return self.axes.to_matrices(self.layout.from_tiles(tiles))

    def select_support(self, scores: Tensor) -> Tensor:
        """Return the support with the largest non-negative ``scores``, as boolean matrices."""
        [mask] = compute_support([self.layout], [self.axes.from_matrices(scores)])
        return self.axes.to_matrices(mask)

    def compute_relative_error(self, pruned: Tensor) -> float:
        """Return the squared output error of ``pruned``, divided by the squared norm of the dense output."""
        error_energy, dense_energy = (
            ((matrices @ self.hessian) * matrices).sum() for matrices in (pruned - self.weight, self.weight)
        )
        return float(error_energy / dense_energy) if dense_energy > 0 else 0.0

    def compute_damped_hessian(self) -> Tensor:
        """Return the Hessian with ``damping`` and ``damping_floor`` added to its diagonal."""
        hessian, column_scales = _scale_to_unit_diagonal(self.hessian, 1e-10, self.damping_floor)
        hessian.diagonal(dim1=1, dim2=2).fill_(1 + self.damping)
        return hessian.mul_(column_scales[:, :, None]).mul_(column_scales[:, None, :])

    def damp_along_weights(self) -> Problem:
        """Return the problem with most of ``damping`` replaced by synthetic inputs: the rows of ``weight``.

        A trained filter resembles the input that activates it, so it stands in for inputs that calibration lacks, such
        as images of other classes.
        """
        rows = torch.nn.functional.normalize(self.weight, dim=2)
        energy = self.hessian.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
        rows *= (min(1.0, _WEIGHT_PRIOR_RATIO * self.damping) * energy / rows.shape[1]).sqrt()
        damping = max(Problem.damping, _REMAINING_DAMPING_RATIO * self.damping)
        return dataclasses.replace(self, hessian=self.hessian.baddbmm(rows.mT, rows), damping=damping)

    def apply_transform(self, transform: Tensor) -> Problem:
        """Return the equivalent problem for a core whose input is multiplied by the block-diagonal ``transform``."""
        return dataclasses.replace(
            self,
            weight=multiply_block_diagonal(self.weight, torch.linalg.inv(transform.double()).float().mT),
            hessian=multiply_block_diagonal(
                multiply_block_diagonal(self.compute_damped_hessian(), transform).mT, transform
            ),
            cross=None if self.cross is None else multiply_block_diagonal(self.cross, transform),
            damping=Problem.damping,
            damping_floor=0.0,
        )

    def normalize_diagonals(self) -> tuple[Problem, Tensor]:
        """Return the equivalent problem with unit diagonals and damping included, and the scale of its weights."""
        hessian, column_scales = _scale_to_unit_diagonal(self.hessian, 1e-10, self.damping_floor)
        hessian.diagonal(dim1=1, dim2=2).fill_(1 + self.damping)
        scale, sensitivity, cross = column_scales[:, None, :], None, self.cross
        if cross is not None:
            cross = cross / scale
        if self.sensitivity is not None:
            sensitivity, row_scales = _scale_to_unit_diagonal(self.sensitivity, 1e-3)
            sensitivity.div_(1 + SENSITIVITY_DAMPING).diagonal(dim1=1, dim2=2).fill_(1)
            scale = scale * row_scales[:, :, None]
            cross = None if cross is None else sensitivity @ (cross * row_scales[:, :, None])
        return dataclasses.replace(
            self, weight=self.weight * scale, hessian=hessian, cross=cross, sensitivity=sensitivity
        ), scale


def _scale_to_unit_diagonal(
    matrix: Tensor, mean_fraction: float, typical_fraction: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return ``matrix`` scaled to an approximately unit diagonal, and the scale.

    ``mean_fraction`` and ``typical_fraction`` give an inactive feature a small positive energy, so that its
    weights are pruned first but are not forced to zero.
    """
    diagonal = matrix.diagonal(dim1=1, dim2=2)
    typical = diagonal.minimum(diagonal.quantile(0.99, dim=1, keepdim=True)).mean(1, keepdim=True)  # Without outliers.
    scale = (
        (diagonal + mean_fraction * diagonal.mean(1, keepdim=True) + typical_fraction * typical).clamp_min(1e-30).sqrt()
    )
    return (matrix / scale[:, :, None]).div_(scale[:, None, :]), scale


def compute_cholesky(matrices: Tensor) -> Tensor:
    """Return the lower Cholesky factors of ``matrices``. Raises ValueError if one is not positive definite."""
    factors, error_codes = torch.linalg.cholesky_ex(matrices)
    if error_codes.any():
        raise ValueError(NOT_PSD_MESSAGE)
    return factors


def run_conjugate_gradient(
    apply_operator: Callable[[Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor],
    start: Tensor,
    residual: Tensor,
    steps: int,
    by_row: bool,
) -> Tensor:
    """Run ``steps`` iterations on ``apply_operator(x) = b``, where ``residual = b - apply_operator(start)``.

    With ``by_row``, each row is an independent system with separate step sizes.
    """
    dims = (2,) if by_row else (1, 2)
    solution, direction, previous_energy = start.clone(), torch.zeros_like(start), None
    for _ in range(steps):
        preconditioned = precondition(residual)
        energy = (residual * preconditioned).sum(dims, keepdim=True)
        direction = (
            preconditioned
            if previous_energy is None
            else preconditioned.addcmul_(_divide_or_zero(energy, previous_energy), direction)
        )
        operator_product = apply_operator(direction)
        step_size = _divide_or_zero(
            (residual * direction).sum(dims, keepdim=True), (direction * operator_product).sum(dims, keepdim=True)
        )
        solution.addcmul_(step_size, direction)
        residual, previous_energy = residual.addcmul(step_size, operator_product, value=-1), energy
    return solution


def _divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator > 1e-30, numerator / denominator, 0.0)
