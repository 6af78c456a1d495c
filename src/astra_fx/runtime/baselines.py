"""Baseline methods, which use the same hooks, patterns and checkpoints as ASTRA."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from astra_fx.model import dtensor_utils
from astra_fx.runtime.optimizer_state import ParamGroup
from astra_fx.runtime.search import Search
from astra_fx.sparsity.scopes import broadcast_to_weights, compute_block_norms


class FixedMaskSearch(Search):
    """Preserves every zero that the weights have when training starts."""

    method = "fixed"

    def prepare_update(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        masks = [weight.values != 0 for weight in self.weights]
        if self.weights.compute_pruned_norm_ratio(self.weights.compute_topk_masks([mask.float() for mask in masks])):
            raise RuntimeError(
                f"method='fixed' needs sparse weights, but {self.weights[0].name} no longer satisfies "
                f"pattern={self.weights[0].global_layout.name!r}"
            )
        self.freeze_masks(masks)
        self.pre_step(optimizer, groups)

    def apply_update(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        self.prepare_update(optimizer, groups)


class AspSearch(Search):
    """NVIDIA's ASP: dense training during the warm-up, then one magnitude pruning, whose mask stays fixed."""

    method = "asp"

    def prepare_update(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        self.apply_update(optimizer, groups)

    def apply_update(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        if self.schedule_step >= self.schedule.start_step:
            self.freeze_masks(self.weights.compute_magnitude_masks())


class IhtSearch(Search):
    """Iterative hard thresholding: projects the weights onto the pattern after every update."""

    method = "iht"

    def apply_update(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        if self.schedule_step >= self.schedule.freeze_step:
            self.freeze_masks(self.weights.compute_magnitude_masks())
        elif self.schedule_step > self.schedule.start_step:
            self.set_masks(self.weights.compute_magnitude_masks())


class GmpSearch(Search):
    """Gradual magnitude pruning (Zhu and Gupta 2017): the pruned fraction follows a cubic schedule."""

    method = "gmp"

    def apply_update(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        progress = self.schedule.get_progress(self.schedule_step)
        if progress >= 1:
            self.freeze_masks(self.weights.compute_magnitude_masks())
        elif progress > 0 and self.state.update_count % self.schedule.threshold_interval == 0:
            layouts = self.weights.layouts
            norms = compute_block_norms(layouts, [weight.values.float().abs() for weight in self.weights])
            pruned_blocks = (
                compute_block_norms(layouts, [mask.float() for mask in self.weights.compute_magnitude_masks()]) == 0
            )
            candidates = norms[pruned_blocks]
            pruned_count = int((1 - (1 - progress) ** 3) * len(candidates))
            max_pruned_norm = candidates.kthvalue(pruned_count).values if pruned_count else -1.0
            self.set_masks(broadcast_to_weights(layouts, ~pruned_blocks | (norms > max_pruned_norm)))
        elif progress > 0:
            self.apply_mask()


class SrSteSearch(Search):
    """SR-STE (Zhou et al. 2021): a masked forward pass, a dense update, and extra decay on the pruned weights.

    The parameter contains the masked values between updates and the dense values during an update. Its gradient
    is therefore the straight-through gradient, also for weights outside a `SparseModule`.
    """

    method = "srste"

    def prepare_update(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        grad_scale = getattr(optimizer, "grad_scale", None)
        for weight, group in zip(self.weights, groups, strict=True):
            pruned = weight.get_state_tensor("pruned", weight.values.dtype)
            weight.values.add_(pruned)
            if weight.parameter.grad is not None:
                decay = -self.settings.decay if group.get("maximize") else self.settings.decay
                dtensor_utils.to_local(weight.parameter.grad).add_(
                    pruned if grad_scale is None else pruned * grad_scale, alpha=decay
                )

    def skip_update(self) -> None:
        self.apply_mask()

    def apply_update(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        if self.schedule_step >= self.schedule.freeze_step:
            self.freeze_masks(self.weights.compute_magnitude_masks())
        elif self.schedule_step >= self.schedule.start_step:
            masks = self.weights.compute_magnitude_masks()
            for weight, keep_mask in zip(self.weights, masks, strict=True):
                torch.mul(weight.values, ~keep_mask, out=weight.get_state_tensor("pruned", weight.values.dtype))
            self.set_masks(masks)
