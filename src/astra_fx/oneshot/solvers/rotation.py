"""Optimization of a block-diagonal transform that minimizes the N:M pruning error of the transformed weights.

Within a block, let ``Z`` be the weights in a basis where pruning one costs its square. A transform ``Q``, with rows
of unit length, gives the core ``Q Z``. Gradient descent lowers::

    log(the sum of squares that N:M would drop from Q Z) / 2  -  INDEPENDENCE * log|det Q| / size

``Q`` need not be orthogonal, which doubles its degrees of freedom. The second term keeps it far from singular. The mask
is a sigmoid relaxation, which is annealed to a hard mask.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from astra_fx.calibration.compute_dtype import get_fast_dtype
from astra_fx.oneshot.solvers.problem import Problem, compute_cholesky
from astra_fx.sparsity.topk import find_topk_boundary

STEPS = 150
INDEPENDENCE = 1.25
_LEARNING_RATE = 0.05
"""For a block size of 64. Adam's step is equal for all entries, so a larger block needs a lower learning rate."""
_DAMPING = 0.1
"""Only the kept weights can compensate for a pruned one, which has the effect of damping the Hessian."""
_CHUNK_NUMEL = {"cpu": 1 << 18}
"""Weight elements optimized per chunk, by device type, so that a chunk fits in the cache."""
_MAX_CONDITION_NUMBER = 100.0
"""A transform magnifies rounding by up to its condition number."""


def get_diagonal_blocks(matrix: Tensor, block_size: int) -> Tensor:
    """Return the diagonal blocks of ``matrix``, as ``[blocks, block_size, block_size]``."""
    block_count = len(matrix) // block_size
    return matrix.reshape(block_count, block_size, block_count, block_size).diagonal(dim1=0, dim2=2).movedim(-1, 0)


def learn_transform(problems: Sequence[Problem], block_size: int) -> Tensor:
    """Return a transform with blocks of ``block_size`` for N:M ``problems`` that share an input.

    It is scaled so that its outputs have equal energy, and its columns have unit norm on average.
    """
    first_problem = problems[0]
    hessian = first_problem.compute_damped_hessian()[0]
    scale = hessian.diagonal().sqrt()
    normalized = hessian / scale / scale[:, None]
    normalized.diagonal().clamp_(min=1 + max(0.0, _DAMPING - first_problem.damping))
    eigenvalues, eigenvectors = torch.linalg.eigh(
        get_diagonal_blocks(torch.cholesky_inverse(compute_cholesky(normalized)), block_size)
    )
    whitening = (eigenvectors * eigenvalues.rsqrt()[:, None, :]) @ eigenvectors.mT * scale.view(-1, 1, block_size)
    weights = whitening @ torch.cat([_scale_rows_by_sensitivity(problem, hessian) for problem in problems]).T.unflatten(
        0, (-1, block_size)
    )
    blocks_per_chunk = max(1, _CHUNK_NUMEL.get(weights.device.type, 1 << 28) // weights[0].numel())
    kappa, group_size = first_problem.layout.kappa, first_problem.layout.tile_shape[1]
    mixing = torch.cat([_optimize_mixing(chunk, kappa, group_size) for chunk in weights.split(blocks_per_chunk)])
    transform = torch.linalg.inv((mixing @ whitening).double()).float()
    transform /= (transform * (get_diagonal_blocks(hessian, block_size) @ transform)).sum(1, keepdim=True).sqrt()
    return (transform / transform.norm(dim=1).mean()).contiguous()


def _scale_rows_by_sensitivity(problem: Problem, hessian: Tensor) -> Tensor:
    """Return the weight with its rows scaled by sensitivity, normalized so that all problems have equal row energy."""
    weight = problem.weight[0]
    if problem.sensitivity is not None:
        weight = weight * problem.sensitivity[0].diagonal().sqrt()[:, None]
    return weight / (weight.square() @ hessian.diagonal()).mean().sqrt().clamp_min(1e-30)


def _optimize_mixing(weights: Tensor, kappa: int, group_size: int) -> Tensor:
    """Return ``Q`` for ``[blocks, block_size, rows]`` ``weights``, by Adam on updates ``Q <- exp(step) Q``."""
    block_count, block_size, _ = weights.shape
    scaled_weights = (weights / weights.square().mean((1, 2), keepdim=True).sqrt().clamp_min(1e-30)).to(
        get_fast_dtype(weights.device)
    )
    identity = torch.eye(block_size, device=weights.device)
    mixing = identity.repeat(block_count, 1, 1)
    first_moment, second_moment = torch.zeros_like(mixing), torch.zeros_like(mixing)
    peak_learning_rate = _LEARNING_RATE * min(1.0, math.sqrt(64 / block_size))
    for step_count in range(1, STEPS + 1):
        remaining_fraction = 1 - (step_count - 1) / STEPS
        core = mixing.to(scaled_weights.dtype) @ scaled_weights
        gradient = (
            _compute_soft_pruned_weights(core, kappa, group_size, softness=remaining_fraction) @ core.mT
        ).float()
        gradient /= gradient.diagonal(dim1=1, dim2=2).mean(1).clamp_min(1e-12)[:, None, None]
        # The rows are renormalized to unit length, which removes the radial component of the gradient.
        radial_component = gradient.diagonal(dim1=1, dim2=2)[:, :, None] - INDEPENDENCE
        gradient = gradient.sub_(identity, alpha=INDEPENDENCE).sub_(radial_component * (mixing @ mixing.mT))
        first_moment.lerp_(gradient, 0.2)
        second_moment.lerp_(gradient.square_(), 0.05)
        learning_rate = peak_learning_rate * min(1.0, 2 * remaining_fraction, step_count / 5) / (1 - 0.8**step_count)
        step = first_moment / (second_moment / (1 - 0.95**step_count)).sqrt_().add_(1e-4) * -learning_rate
        mixing = F.normalize(mixing + step @ torch.baddbmm(mixing, step, mixing, alpha=0.5), dim=2)
    # A group's members were strided during optimization, for faster ranking. Make them contiguous.
    return _limit_condition_number(mixing).unflatten(1, (group_size, -1)).transpose(1, 2).flatten(1, 2)


def _compute_soft_pruned_weights(core: Tensor, kappa: int, group_size: int, softness: float) -> Tensor:
    """Return ``core`` times its soft pruning mask, which becomes binary as ``softness`` approaches 0."""
    energy = core.square().float().view(len(core), group_size, -1)
    upper, lower = find_topk_boundary(energy, kappa)
    slope = (upper + lower).clamp_min_(1e-12).reciprocal_().mul_(-2 / softness)
    return energy.mul_(slope).add_(1 / softness).sigmoid_().view_as(core).to(core.dtype).mul_(core)


def _limit_condition_number(mixing: Tensor) -> Tensor:
    """Clamp the singular values of ``mixing`` from below: with low-rank weights, some would otherwise reach zero."""
    left, singular_values, right = torch.linalg.svd(mixing)
    return (left * singular_values.maximum(singular_values[:, :1] / _MAX_CONDITION_NUMBER)[:, None, :]) @ right
