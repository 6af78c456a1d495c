"""ASTRA's ADMM, and the least-squares refit on a support.

With ``H`` scaled to a unit diagonal, and rho rising::

    W  = the minimizer of the error plus rho / 2 * |W - Z + U|^2 + (SHIFT - rho) / 2 * |W - W_last|^2
    Z  = soft-threshold of W + U by each scope's tracked lambda, except for the top kappa
    U += W - Z

The last term of the first line vanishes as W converges. It makes the system the same for every rho, so that
one inverse serves all iterations, each with a single matmul. That is stable while SHIFT >= 0.75 * rho.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from astra_fx.calibration.compute_dtype import get_fast_dtype, matmul_in_dtype
from astra_fx.oneshot.solvers.preconditioners import PRECONDITIONERS, Preconditioner
from astra_fx.oneshot.solvers.problem import Problem, run_conjugate_gradient
from astra_fx.runtime import step
from astra_fx.sparsity.scopes import compute_block_norms
from astra_fx.sparsity.topk import MAX_NETWORK_SIZE, find_topk_boundary

INITIAL_RHO, FINAL_RHO, SHIFT = 0.33, 0.8, 0.6
BETA = 0.8
INNER_STEPS = {"dense": 1, "block": 3, "diagonal": 8}
"""Conjugate-gradient steps per W update, by preconditioner. Only ``"dense"`` is exact."""
REFIT_SHIFT = 0.1


@dataclass(frozen=True)
class AdmmSolver:
    """The ADMM solver. Its fields are the solver options of `prune`. Call it on a `Problem`."""

    iterations: int = 16
    conditioner: str = "dense"
    """``"dense"``, ``"block"`` or ``"diagonal"``."""
    products: torch.dtype | None = None
    """The matmul dtype of the iterations. The default is bfloat16 where it is native. Storage is float32."""
    refit_steps: int = 3

    def __post_init__(self) -> None:
        if self.conditioner not in PRECONDITIONERS:
            raise ValueError(f"unknown conditioner {self.conditioner!r}: expected one of {', '.join(PRECONDITIONERS)}")
        if (
            self.iterations < 1
            or self.refit_steps < 0
            or self.products not in (None, torch.float32, torch.bfloat16, torch.float16)
        ):
            raise ValueError(
                "expected iterations >= 1, refit_steps >= 0 and products in float32, bfloat16 or float16, got "
                f"iterations={self.iterations}, refit_steps={self.refit_steps}, products={self.products}"
            )

    def __call__(self, problem: Problem) -> Tensor:
        normalized, scale = problem.normalize_diagonals()
        dtype = self.products or get_fast_dtype(scale.device)
        solve, inner_steps = PRECONDITIONERS[self.conditioner](normalized, SHIFT, dtype), INNER_STEPS[self.conditioner]
        rho_growth = (FINAL_RHO / INITIAL_RHO) ** (1 / max(1, self.iterations - 1))
        sparse, lam = normalized.weight, None
        dual, delta = torch.zeros_like(sparse), torch.zeros_like(sparse)
        for rho in (INITIAL_RHO * rho_growth**iteration for iteration in range(self.iterations)):
            # Solving for the delta keeps the matmul rounding error small relative to the weight.
            rhs = (sparse - dual).sub_(normalized.weight).mul_(rho).add_(delta, alpha=SHIFT - rho)
            rhs = rhs if normalized.cross is None else rhs.add_(normalized.cross)
            delta = (
                solve(rhs)
                if inner_steps == 1
                else _solve_shifted_system(normalized, solve, rhs, delta, dtype, inner_steps)
            )
            point = dual.add_(delta).add_(normalized.weight)
            sparse, lam = _apply_soft_threshold(normalized, point, lam)
            dual = point.sub_(sparse).div_(rho_growth)
        return (
            _refit_weights(
                normalized,
                sparse,
                normalized.select_support(sparse.abs()),
                solve,
                dtype,
                self.refit_steps * inner_steps,
            )
            / scale
        )


def refit_on_support(problem: Problem, support_mask: Tensor, steps: int = 60) -> Tensor:
    """Return the least-squares weights on ``support_mask``, from ``steps`` conjugate-gradient steps."""
    normalized, scale = problem.normalize_diagonals()
    precondition = PRECONDITIONERS["dense"](normalized, REFIT_SHIFT, torch.float32)
    return _refit_weights(normalized, normalized.weight, support_mask, precondition, torch.float32, steps) / scale


def _multiply_by_hessian(normalized: Problem, delta: Tensor, dtype: torch.dtype) -> Tensor:
    hessian_product = matmul_in_dtype(delta, normalized.hessian, dtype)
    return (
        hessian_product
        if normalized.sensitivity is None
        else matmul_in_dtype(normalized.sensitivity, hessian_product, dtype)
    )


def _solve_shifted_system(
    normalized: Problem, solve: Preconditioner, rhs: Tensor, start: Tensor, dtype: torch.dtype, steps: int
) -> Tensor:
    def apply_operator(delta: Tensor) -> Tensor:
        return _multiply_by_hessian(normalized, delta, dtype).add_(delta, alpha=SHIFT)

    return run_conjugate_gradient(
        apply_operator, solve, start, rhs - apply_operator(start), steps, by_row=normalized.sensitivity is None
    )


def _apply_soft_threshold(normalized: Problem, point: Tensor, lam: Tensor | None) -> tuple[Tensor, Tensor]:
    """Update ``lam`` and soft-threshold ``point`` as the training step does, with the identity as the curvature."""
    tiles, kappa = normalized.to_tiles(point), normalized.layout.kappa
    norms = compute_block_norms([normalized.layout], [normalized.axes.from_matrices(point.abs())])
    upper, lower = (None, None) if norms.shape[1] <= MAX_NETWORK_SIZE else find_topk_boundary(norms, kappa)
    beta = 1.0 if lam is None else BETA
    scalars = point.new_tensor(step.LambdaScalars(carry=1 - beta, beta=beta, position=0.0))
    lam, penalty = step.update_lambda(
        norms, point.new_zeros(()) if lam is None else lam, upper, lower, scalars, kappa=kappa, spare=True
    )
    factor = torch.div(penalty, norms.clamp_min_(1e-30), out=norms).neg_().add_(1).clamp_min_(0)
    return normalized.from_tiles(tiles * factor), lam


def _refit_weights(
    normalized: Problem,
    start: Tensor,
    support_mask: Tensor,
    precondition: Preconditioner,
    dtype: torch.dtype,
    steps: int,
) -> Tensor:
    mask = support_mask.float()
    start = start * mask
    residual = _multiply_by_hessian(normalized, normalized.weight - start, torch.float32)
    residual = (residual if normalized.cross is None else residual.add_(normalized.cross)).mul_(mask)
    fitted = run_conjugate_gradient(
        lambda direction: _multiply_by_hessian(normalized, direction, dtype).mul_(mask),
        lambda residual: precondition(residual) * mask,
        start,
        residual,
        steps,
        by_row=normalized.sensitivity is None,
    )
    return fitted.add_(0.0)  # The addition turns -0.0 into +0.0.
