"""Allocation of a sparsity budget that several weights share, before any of them is pruned."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from astra_fx.calibration.activation_norms import compute_input_norms, compute_saliency
from astra_fx.calibration.context import Calibration
from astra_fx.model.plan import Plan, group_by_pool
from astra_fx.sparsity.layouts import Layout
from astra_fx.sparsity.scopes import compute_support


@dataclass(frozen=True)
class Allocation:
    """The per-weight layouts and masks that are fixed before the solver runs."""

    layouts: Mapping[str, Layout] = field(default_factory=dict)
    """Overrides of the plan's layouts, each with the weight's part of a shared budget."""
    masks: Mapping[str, Tensor] = field(default_factory=dict)
    """Fixed supports, whose weights only need a refit."""


def allocate_budgets(
    calibration: Calibration, plan: Plan, names: Collection[str], masks: Mapping[str, Tensor]
) -> Allocation:
    """Split the budget of each pool by saliency, if one of ``names`` is pooled. Weights in ``masks`` are skipped.

    A weight that is a single scope gets its own kappa, and the solver selects its support. Any other gets a mask.
    """
    pooled_plan = {
        name: weight_plan
        for name, weight_plan in plan.items()
        if name not in masks and weight_plan.layout and weight_plan.layout.pool
    }
    if pooled_plan.keys().isdisjoint(names):
        return Allocation(masks=masks)
    norms = compute_input_norms(calibration, pooled_plan)
    layouts, masks = {}, dict(masks)
    for pool in group_by_pool(pooled_plan):
        pool_masks = compute_support(
            list(pool.values()), [compute_saliency(calibration.model, name, pooled_plan, norms) for name in pool]
        )
        shares_blocks = len({layout.part for layout in pool.values()}) < len(pool)
        for (name, layout), mask in zip(pool.items(), pool_masks, strict=True):
            kept_count = int(mask.sum())
            if layout.tile_shape[1] == mask.numel() and not shares_blocks and 0 < kept_count < mask.numel():
                layouts[name] = dataclasses.replace(layout, kappa=kept_count, pool=None)
            else:
                masks[name] = mask
    return Allocation(layouts, masks)
