"""Published one-shot pruning methods, with the same signature as the ADMM solver."""

from __future__ import annotations

import torch
from torch import Tensor

from astra_fx.oneshot.solvers.problem import Problem, compute_cholesky
from astra_fx.sparsity.topk import compute_topk_mask

DAMPING = 0.01
CHUNK_WIDTH = 128


def solve_magnitude(problem: Problem) -> Tensor:
    """Keep the weights of ``problem`` with the largest magnitude."""
    return problem.weight.where(problem.select_support(problem.weight.abs()), 0.0)


def solve_wanda(problem: Problem) -> Tensor:
    """Wanda (Sun et al. 2023): keep the weights with the largest ``|w| * |x|``, without updating them."""
    norms = problem.hessian.diagonal(dim1=1, dim2=2).sqrt()[:, None, :]
    return problem.weight.where(problem.select_support(problem.weight.abs() * norms), 0.0)


def _compute_inverse_factor(hessian: Tensor, damping: float) -> Tensor:
    """Return the upper Cholesky factor of the damped inverse, by inverting the factor of the flipped ``hessian``."""
    flipped = hessian.flip(1, 2)
    diagonal = flipped.diagonal(dim1=1, dim2=2)
    diagonal.add_(damping * diagonal.mean(1, keepdim=True)).masked_fill_(diagonal == 0, 1)
    identity = torch.eye(hessian.shape[1], device=hessian.device)
    return torch.linalg.solve_triangular(compute_cholesky(flipped), identity, upper=False).flip(1, 2).contiguous()


def solve_sparsegpt(problem: Problem, *, damping: float = DAMPING) -> Tensor:
    """SparseGPT (Frantar and Alistarh 2023): prune column by column, propagating each error to later columns.

    N:M masks are chosen group by group and unstructured ones chunk by chunk, as published. For other
    patterns, which the paper does not cover, the mask is chosen once, by the same saliency. ``damping`` is
    added to the Hessian's diagonal, as a fraction of that diagonal's mean.
    """
    factor = _compute_inverse_factor(problem.hessian, damping)
    pivots = factor.diagonal(dim1=1, dim2=2)[:, :, None]
    columns = problem.weight.mT.clone(memory_format=torch.contiguous_format)
    matrix_count, in_features, out_features = columns.shape
    layout, group_size = problem.layout, problem.layout.group_size
    is_unstructured = (
        layout.tile_shape[1] == in_features * out_features and layout.tile_shape[3] == 1 and not group_size
    )
    mask = torch.zeros_like(columns, dtype=torch.bool)
    if not (group_size or is_unstructured):
        mask = problem.select_support((columns / pivots).abs().mT).mT.contiguous()
    chunk_width = max(1, CHUNK_WIDTH // (group_size or 1)) * (group_size or 1)
    for start in range(0, in_features, chunk_width):
        end = min(start + chunk_width, in_features)
        chunk, errors = columns[:, start:end], torch.empty_like(columns[:, start:end])
        if is_unstructured and (kappa := layout.kappa * end // in_features - layout.kappa * start // in_features):
            saliency = (chunk / pivots[:, start:end]).abs().reshape(matrix_count, -1)
            mask[:, start:end] = (
                compute_topk_mask(saliency, kappa).view_as(chunk) if kappa < saliency.shape[1] else True
            )
        for column in range(start, end):
            if group_size and column % group_size == 0:
                group_slice = slice(column, column + group_size)
                saliency = (columns[:, group_slice] / pivots[:, group_slice]).abs_()
                mask[:, group_slice].scatter_(1, saliency.topk(layout.kappa, dim=1, sorted=False).indices, True)
            column_slice = slice(column, column + 1)
            error = torch.div(
                columns[:, column_slice], pivots[:, column_slice], out=errors[:, column - start : column - start + 1]
            )
            error.masked_fill_(mask[:, column_slice], 0)
            columns[:, column + 1 : end].addcmul_(factor[:, column, column + 1 : end, None], error, value=-1)
        columns[:, end:].baddbmm_(factor[:, start:end, end:].mT, errors, alpha=-1)
    return columns.where(mask, 0.0).mT


def solve_obs(problem: Problem) -> Tensor:
    """Prune to an N:M pattern with sparsekit's structured Optimal Brain Surgeon."""
    group_size = problem.layout.group_size
    if group_size is None:
        raise ValueError(f"pattern: expected N:M for method='obs', got {problem.layout.name}")
    try:
        from sparsekit import BlockSpec, ScopeSpec, View
        from sparsekit.pruners.obs import StructuredOBS
    except ImportError as error:
        raise ImportError(
            "method='obs' requires sparsekit (non-commercial license, Linux only): pip install 'astra-fx[sparsekit]'"
        ) from error
    pruned = []
    for weight, hessian in zip(problem.weight, problem.hessian, strict=True):
        parameter = torch.nn.Parameter(weight.clone(memory_format=torch.contiguous_format), requires_grad=False)
        scope = ScopeSpec(BlockSpec(View.from_existing(parameter), (1, 1)), (1, group_size))
        StructuredOBS(scope, hessian, damp=DAMPING).prune_true_obs(problem.layout.kappa, c_dtype=torch.float32)
        pruned.append(parameter.data)
    stacked = torch.stack(pruned)
    return stacked.where(problem.select_support(stacked.abs()), 0.0)  # sparsekit keeps more than kappa on ties.
