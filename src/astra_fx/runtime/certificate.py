"""The optimality certificate: whether a search has reached the method's optimum, up to the gradient noise.

At the optimum, lambda equals the gauge psi, a kept weight has zero gradient, a pruned weight has a gradient of at
most lambda, and masking changes nothing. All metrics but the last two are relative to lambda:

- ``gap``: the distance between psi and lambda, averaged over the scopes.
- ``gap_noise``: the batch-to-batch variation of the gradient norm, and therefore of psi.
- ``kkt``: the mean violation of those conditions by the recent gradients.
- ``noise``: the standard error of that mean. At the optimum, ``kkt`` is approximately ``noise``.
- ``cut``: the fraction of the weight's norm that masking removes.
- ``within_kappa``: the fraction of scopes with at most kappa non-zero blocks, up to a negligible pruned norm.

A weight that was pruned in one shot has no lambda, so its ``kkt`` is relative to the norm of one gradient. The
certificate does not imply that the support is globally optimal.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from astra_fx.model import dtensor_utils
from astra_fx.model.weight_stats import Certificate
from astra_fx.sparsity.scopes import MAX_PRUNED_NORM_RATIO

TOLERANCE = 0.05
"""The maximum ``kkt`` and ``gap`` of a run without gradient noise."""
STANDARD_ERRORS = 2


def create_search_certificate(
    *, lam: Tensor, psi: Tensor, min_kept_score: Tensor, converged: Tensor, pruned_norm_ratio: float, group: Any
) -> Certificate:
    """Return the metrics that need no gradients. ``holds`` is False until `add_gradient_metrics` adds the rest."""
    # If the data can be fitted exactly, lambda converges to zero, so the kept scores bound the scale from below.
    sums = [(psi - lam).sum(), (lam + 1e-3 * min_kept_score).sum(), converged.sum(), lam.new_tensor(converged.numel())]
    excess, reference_norm, converged_count, scope_count = dtensor_utils.all_reduce_sum(
        torch.stack(sums).double(), group
    ).tolist()
    gap = _compute_ratio(abs(excess), reference_norm)
    return Certificate(
        gap=gap,
        kkt=math.nan,
        noise=math.nan,
        cut=pruned_norm_ratio,
        within_kappa=converged_count / scope_count,
        holds=False,
    )


def create_fixed_mask_certificate() -> Certificate:
    """Return the gradient-free metrics of a weight that has been exactly sparse since training began."""
    return Certificate(gap=0.0, kkt=math.nan, noise=math.nan, cut=0.0, within_kappa=1.0, holds=False)


def add_gradient_metrics(metrics: Certificate, sums: Tensor, group: Any) -> Certificate:
    """Return ``metrics`` completed from the stacked `GradientSums` in ``sums``, reduced over ``group``."""
    residual, standard_error, reference_norm, gradient_norm, norm_std = (
        dtensor_utils.all_reduce_sum(sums.double(), group).sqrt().tolist()
    )
    if not (residual or standard_error or reference_norm):
        return metrics
    kkt, noise = _compute_ratio(residual, reference_norm), _compute_ratio(standard_error, reference_norm)
    # A frozen weight keeps the gap and gap_noise that were measured at the freeze.
    gap_noise = metrics.get("gap_noise", _compute_ratio(norm_std, gradient_norm))
    holds = (
        kkt <= TOLERANCE + STANDARD_ERRORS * noise
        and metrics["gap"] <= TOLERANCE + STANDARD_ERRORS * gap_noise
        and metrics.get("cut", 0.0) <= MAX_PRUNED_NORM_RATIO
    )
    return metrics | {"kkt": kkt, "noise": noise, "gap_noise": gap_noise, "holds": holds}


def _compute_ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else float(numerator > 0)
