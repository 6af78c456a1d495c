"""The ASTRA step, as pure functions of tensors.

With gradient average ``g``, diagonal curvature ``D`` and learning rate ``eta``::

    score  = block norm of (g - alpha * w)
    psi    = a point between the kappa-th and (kappa+1)-th largest score of the scope
    lambda = (1 - beta) * lambda + beta * psi
    w      = soft-threshold of w by eta * lambda / D

Lambda changes slowly, so the threshold update (`compute_scores`, `update_lambda`, `compute_thresholds`) runs every
few updates, and `shrink_weight` reuses its thresholds. The stages are separate because only `update_lambda` reads
across a scope: fused with it, the others would lose their contiguous vector loads and run several times slower.

Varying numbers are passed in a ``scalars`` tensor, so that nothing recompiles. The named tuples define the layout
of that tensor for each function.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from astra_fx.sparsity.topk import apply_sorting_network

NEWTON_STEPS = 6


class CurvatureScalars(NamedTuple):
    """``D = scale * sqrt(second_moment) + floor``"""

    scale: float
    floor: float


class ScoreScalars(NamedTuple):
    """`CurvatureScalars`, ``g = gradient_scale * average`` and ``alpha = alpha_fixed + alpha_per_curvature * D``."""

    scale: float
    floor: float
    gradient_scale: float
    alpha_fixed: float
    alpha_per_curvature: float


class LambdaScalars(NamedTuple):
    """``lambda = carry * lambda + beta * psi``, where ``position`` interpolates psi between the two scores."""

    carry: float
    beta: float
    position: float


class ShrinkScalars(NamedTuple):
    """``rate`` multiplies the thresholds. See `round_with_dither` for ``dither``."""

    rate: float
    dither: float


def compute_curvature(second_moment: Tensor | None, scalars: Tensor) -> Tensor:
    """Return ``D``. ``scalars`` starts with `CurvatureScalars`."""
    scale, floor, *_ = scalars.unbind()
    return floor if second_moment is None else second_moment.float().sqrt() * scale + floor


def compute_scores(
    weight: Tensor, average: Tensor, second_moment: Tensor | None, alpha: Tensor | None, scalars: Tensor
) -> Tensor:
    """Return ``|g - alpha * w|``. ``scalars`` is `ScoreScalars`, which defines alpha if ``alpha`` is None."""
    _, _, gradient_scale, alpha_fixed, alpha_per_curvature = scalars.unbind()
    if alpha is None:
        alpha = alpha_fixed + alpha_per_curvature * compute_curvature(second_moment, scalars)
    return (average.float() * gradient_scale - alpha.float() * weight.float()).abs()


def update_lambda(
    scores: Tensor, lam: Tensor, upper: Tensor | None, lower: Tensor | None, scalars: Tensor, *, kappa: int, spare: bool
) -> tuple[Tensor, Tensor]:
    """Return the new lambda of each scope and the penalty of each block. ``scalars`` is `LambdaScalars`.

    ``upper`` and ``lower`` are the kappa-th and (kappa+1)-th largest scores; if None, a sorting network finds
    them. With ``spare`` the top kappa have no penalty, and the other penalties are truncated to bfloat16, which
    is precise enough for weights that converge to zero.
    """
    if upper is None or lower is None:
        upper, lower, pruned_masks = apply_sorting_network(scores, kappa)
    else:
        pruned_masks = [scores <= lower]
    carry, beta, position = scalars.unbind()
    psi = lower + (upper - lower) * position
    lam = lam * carry + psi * beta
    if not spare:
        return lam, lam.expand_as(scores).contiguous()
    # Integer arithmetic, because a select or a float conversion would branch in scalar code.
    bits = lam.view(torch.int32) >> 16
    return lam, torch.cat([(bits * is_pruned).short() for is_pruned in pruned_masks], dim=1).view(torch.bfloat16)


def compute_thresholds(penalty: Tensor, second_moment: Tensor | None, scalars: Tensor) -> Tensor:
    """Return each weight's soft threshold at a learning rate of 1. ``scalars`` is `CurvatureScalars`."""
    return (penalty.float() / compute_curvature(second_moment, scalars)).to(penalty.dtype)


def shrink_weight(weight: Tensor, thresholds: Tensor, scalars: Tensor) -> Tensor:
    """Return ``weight`` soft-thresholded by ``rate * thresholds``. ``scalars`` is `ShrinkScalars`."""
    rate, dither = scalars.unbind()
    upcast = weight.to(torch.promote_types(weight.dtype, torch.float32))
    threshold = thresholds.to(upcast.dtype) * rate
    return round_with_dither((upcast - threshold).relu() - (-upcast - threshold).relu(), weight.dtype, dither)


def unpack_bits(packed: Tensor, bit_values: Tensor) -> Tensor:
    """Unpack uint8 ``[n, 1]`` to boolean ``[n, 8]``. ``bit_values`` contains the eight powers of two."""
    return (packed.int() & bit_values.int()) != 0


def zero_masked(weight: Tensor, packed: Tensor, bit_values: Tensor) -> Tensor:
    """Return ``weight``, of shape ``[n, 8]``, with zeros where ``packed`` has a set bit."""
    return weight.masked_fill(unpack_bits(packed, bit_values), 0)


def shrink_blocks(tiles: Tensor, curvatures: Tensor, penalty: Tensor, scalars: Tensor) -> Tensor:
    """Return the group soft-threshold of ``tiles`` over the last dimension, under diagonal ``curvatures``.

    ``scalars`` is `ShrinkScalars`. With ``t = rate * penalty``, the result minimizes
     ``sum(D * (z - w)**2) / 2 + t * |z|``. The minimizer is zero if ``|D w| <= t``, and otherwise ``z = D w r /
    (D r + t)`` with ``r = |z|``. Newton's method on the reciprocal of ``|D w / (D r + t)| = 1`` converges to
    ``r`` from a lower bound, in one step if D is constant.
    """
    rate, dither = scalars.unbind()
    threshold = penalty.float() * rate
    scaled_tiles = curvatures * tiles.float()
    excess = torch.linalg.vector_norm(scaled_tiles, dim=-1, keepdim=True) - threshold
    radius = excess / curvatures.amax(-1, keepdim=True)
    for _ in range(NEWTON_STEPS):
        denominator = curvatures * radius + threshold
        squares = (scaled_tiles / denominator).square()
        square_sum = squares.sum(-1, keepdim=True)
        radius = radius + (square_sum.sqrt() - 1) * square_sum / (squares * curvatures / denominator).sum(
            -1, keepdim=True
        )
    shrunk = torch.where(excess > 0, scaled_tiles * radius / (curvatures * radius + threshold), 0.0)
    return torch.where(threshold > 0, round_with_dither(shrunk, tiles.dtype, dither), tiles)


def round_with_dither(upcast: Tensor, dtype: torch.dtype, dither: Tensor) -> Tensor:
    """Round ``upcast`` to ``dtype``.

    Rounding to nearest would undo a small shrink of a 16-bit weight. Those dtypes therefore round up or down
    according to ``dither``, which the caller distributes evenly over [0, 1), so that the shrink is unbiased.
    """
    if dtype.itemsize == 2:
        ulp = 1 << (16 if dtype == torch.bfloat16 else 13)
        upcast = ((upcast.view(torch.int32) + (dither * (ulp - 1)).int()) & -ulp).view(torch.float32)
    return upcast.to(dtype)
