"""The ASTRA search, which applies the pure step to an optimizer's state according to the schedule."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from astra_fx.model import dtensor_utils
from astra_fx.model.weight_stats import Certificate, StartMode, WeightStats
from astra_fx.runtime import certificate, compiler, history, step
from astra_fx.runtime.gradient_sampler import GradientSampler
from astra_fx.runtime.masks import decode_tensor, encode_tensor
from astra_fx.runtime.optimizer_state import (
    Moments,
    ParamGroup,
    create_reader,
    get_groups_by_param_id,
    get_learning_rate,
    has_gradient_average,
)
from astra_fx.runtime.parameter_handle import ParameterHandle
from astra_fx.runtime.schedule import Settings
from astra_fx.runtime.search import Search
from astra_fx.runtime.state import AstraState
from astra_fx.sparsity.counting import is_finite
from astra_fx.sparsity.scopes import (
    MAX_PRUNED_NORM_RATIO,
    broadcast_to_weights,
    compute_block_norms,
    find_converged_scopes,
    tile_parts,
)
from astra_fx.sparsity.topk import MAX_NETWORK_SIZE

GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2
"""The fractional parts of its multiples are evenly distributed over [0, 1), as the rounding dither requires."""


class AstraSearch(Search):
    """Adaptive soft-thresholding. See `astra_fx.runtime.step` for the formulas."""

    method = "astra"
    state_class = AstraState
    state: AstraState
    sampled_lambdas: list[Tensor] | None = None
    """After `release_state`, the lambdas of the blocks that each weight's `GradientSampler` samples."""

    def __init__(self, weights: Iterable[ParameterHandle], settings: Settings, steps: int | None) -> None:
        super().__init__(weights, settings, steps)
        self.samplers: list[GradientSampler] = []
        self.lam: Tensor | None = None
        layouts = [weight.global_layout for weight in self.weights]
        shares_blocks = len({layout.part for layout in layouts}) < len(layouts)
        self.has_blocks = shares_blocks or layouts[0].tile_shape[3] > 1
        """Whether a block has more than one element. Such blocks shrink only at a threshold update."""

    def pre_step(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        if self.state.step_count % self.schedule.threshold_interval == 0 and self.phase != "warm-up":
            self.samplers = self.samplers or [GradientSampler(weight.layout) for weight in self.weights]
            reader = create_reader(optimizer, None)
            for sampler, weight, group in zip(self.samplers, self.weights, groups, strict=True):
                sampler.pre_step(weight, reader, group)
        super().pre_step(optimizer, groups)

    def post_step(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        if self.state.step_count % self.schedule.threshold_interval == 0:
            for sampler, weight, group in zip(self.samplers, self.weights, groups, strict=False):
                sampler.post_step(weight, group)
        super().post_step(optimizer, groups)

    def is_stale(self) -> bool:
        if self.lam is None or not self.state.history:
            return False
        first_weight, last_sample = self.weights[0], history.read_samples(self.state.history)[-1]
        pruned_norm_ratio = history.estimate_pruned_norm_ratio(first_weight.values, self.get_thresholds(first_weight))
        finite = is_finite(self.lam) and all(
            not state_tensor.isnan().any() for state_tensor in first_weight.state.values()
        )
        stale = torch.tensor(
            float(not finite or pruned_norm_ratio > 2 * last_sample.pruned_norm_ratio + MAX_PRUNED_NORM_RATIO),
            device=self.lam.device,
        )
        return bool(dtensor_utils.all_reduce_sum(stale, self.weights.shard_group))

    def restart_search(self) -> None:
        super().restart_search()
        self.lam = self.sampled_lambdas = None
        self.samplers = []

    def release_state(self) -> None:
        super().release_state()
        if self.lam is not None and self.lam.any():
            self.sampled_lambdas = [GradientSampler(weight.layout).sample_lambdas(self.lam) for weight in self.weights]
        self.lam = None

    def freeze_masks(self, masks: Sequence[Tensor]) -> None:
        super().freeze_masks(masks)
        self.samplers = []  # Gradients sampled before masking do not describe the masked weights.

    def prepare_update(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        if has_gradient_average(optimizer, self.settings.rho):
            return
        reader = create_reader(optimizer, self.settings.rho)
        for weight, group in zip(self.weights, groups, strict=True):
            reader.pre_step(weight, group)

    def skip_update(self) -> None:
        for weight in self.weights:
            weight.state.pop("previous", None)

    def apply_update(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
        schedule, state, schedule_step = self.schedule, self.state, self.schedule_step
        if not has_gradient_average(optimizer, self.settings.rho):
            reader = create_reader(optimizer, self.settings.rho)
            for weight, group in zip(self.weights, groups, strict=True):
                reader.post_step(weight, group)
        if schedule_step <= schedule.start_step:
            return
        state.updates_since_threshold_update += 1
        updates_thresholds = state.updates_since_threshold_update >= schedule.threshold_interval or not state.last_lr
        if updates_thresholds:
            moments = self._get_moments(optimizer, groups)
            penalty = self._update_thresholds(moments, groups)
        threshold_scale, shrink_is_due = schedule.plan_shrink(schedule_step, state.updates_since_threshold_update)
        state.pending_shrink += get_learning_rate(groups[0]) * threshold_scale
        dither = state.step_count * GOLDEN_RATIO_CONJUGATE % 1
        if self.has_blocks and updates_thresholds:
            self._shrink_blocks(moments, penalty, dither)
        elif not self.has_blocks and shrink_is_due:
            self._shrink_weights(groups, dither)
        if (
            updates_thresholds
            and schedule_step >= schedule.freeze_step
            and self.weights.compute_pruned_norm_ratio(masks := self.compute_support()) <= MAX_PRUNED_NORM_RATIO
        ):
            self.freeze_masks(masks)

    def _shrink_weights(self, groups: Sequence[ParamGroup], dither: float) -> None:
        for weight, group in zip(self.weights, groups, strict=True):
            rate = self.state.pending_shrink * (get_learning_rate(group) / get_learning_rate(groups[0]))
            self.shrink_weight(weight, step.ShrinkScalars(rate, dither))
        self.state.pending_shrink = 0.0

    def get_lambdas(self) -> Tensor:
        """Return the lambda of each scope, with shape ``[outer, 1, inner, 1]``."""
        outer, _, inner, _ = self.weights[0].layout.tile_shape
        device = self.weights[0].values.device
        if self.lam is None:
            self.lam = torch.zeros(outer, 1, inner, 1, dtype=torch.float32, device=device)
        self.lam = self.lam.to(device).view(outer, 1, inner, 1)
        return self.lam

    def move_state_to_device(self) -> None:
        super().move_state_to_device()
        if self.lam is not None:
            self.get_lambdas()

    def compute_mean_lambda(self) -> float | Tensor:
        return (self.state.stats.lam or 0.0) if self.lam is None else self.lam.mean()

    def compute_stats(self) -> WeightStats:
        optimizer = self.optimizer() if self.optimizer else None
        groups_by_param_id = get_groups_by_param_id(optimizer) if optimizer else {}
        groups = [groups_by_param_id.get(id(weight.parameter), {}) for weight in self.weights]
        masks, stats = self.compute_support(), self.state.stats
        if not self.state.frozen:
            if optimizer is None or not (self.state.last_lr and all(groups)):
                return stats
            stats = WeightStats(
                lam=self.get_mean_lambda(), certificate=self._create_certificate(optimizer, groups, masks)
            )
        if stats.certificate is None and self.state.initialization not in (StartMode.ONE_SHOT, StartMode.SPARSE):
            return stats
        metrics = stats.certificate or certificate.create_fixed_mask_certificate()
        if self.samplers:
            lambdas: Sequence[Tensor | None]
            if self.sampled_lambdas:
                lambdas = self.sampled_lambdas
            else:
                lambdas = [None if self.lam is None else sampler.sample_lambdas(self.lam) for sampler in self.samplers]
            sums = [
                sampler.compute_sums(weight, keep_mask, lam, spare=self.settings.spare or self.state.frozen)
                for sampler, weight, keep_mask, lam in zip(self.samplers, self.weights, masks, lambdas, strict=True)
            ]
            metrics = certificate.add_gradient_metrics(metrics, torch.stack(sums).sum(0), self.weights.shard_group)
        return dataclasses.replace(stats, certificate=metrics)

    def _create_certificate(
        self, optimizer: Optimizer, groups: Sequence[ParamGroup], masks: list[Tensor]
    ) -> Certificate:
        """Return the certificate metrics that need no sampled gradients, for the support ``masks``."""
        moments = self._get_moments(optimizer, groups)
        rates = [get_learning_rate(group) or self.state.last_lr for group in groups]
        values = [tensor.float() for tensor in self.weights.values]
        # Evaluate at the same point as the threshold update: after the optimizer's update and before the shrink.
        updated_values = [
            value
            - rate
            * (moment.average.float() * moment.gradient_scale / moment.compute_curvature() + moment.decay * value)
            for value, rate, moment in zip(values, rates, moments, strict=True)
        ]
        upper, lower = self.weights.find_topk_boundary(
            self._compute_block_scores(updated_values, moments, rates, compiled=False)
        )
        return certificate.create_search_certificate(
            lam=self.get_lambdas(),
            psi=lower.lerp(upper, self.settings.position),
            min_kept_score=upper,
            converged=find_converged_scopes(self.weights.layouts, values, masks),
            pruned_norm_ratio=self.weights.compute_pruned_norm_ratio(masks),
            group=self.weights.shard_group,
        )

    def _get_moments(self, optimizer: Optimizer, groups: Sequence[ParamGroup]) -> list[Moments]:
        reader, all_moments = create_reader(optimizer, self.settings.rho), []
        for weight, group in zip(self.weights, groups, strict=True):
            if (moments := reader.get_moments(weight, group)) is None:
                raise RuntimeError(
                    f"{weight.name} shares a sparsity budget but has never had a gradient, and every weight in a "
                    f"budget needs one: add {weight.name!r} to exclude"
                )
            all_moments.append(moments)
        return all_moments

    def _compute_block_scores(
        self, weight_values: list[Tensor], moments: list[Moments], rates: list[float], *, compiled: bool
    ) -> Tensor:
        """Return the score of each block, evaluated at ``weight_values`` with learning rates ``rates``."""
        scores = []
        for weight, values, moment, rate in zip(self.weights, weight_values, moments, rates, strict=True):
            alpha = self.get_alpha(weight)
            alpha_tensor, alpha_fixed, alpha_per_curvature = None, 0.0, 0.0
            if alpha is None:
                alpha_per_curvature = self.schedule.get_alpha_scale(self.schedule_step) / rate
            elif isinstance(alpha, Tensor):
                alpha_tensor = alpha.to(values.device).expand_as(values)
            else:
                alpha_fixed = alpha
            score_scalars = step.ScoreScalars(
                moment.scale, moment.floor, moment.gradient_scale, alpha_fixed, alpha_per_curvature
            )
            scalars = compiler.get_scalar_tensor(values.device, score_scalars)
            tensors = (values, moment.average, moment.second_moment, alpha_tensor)
            scores.append(compiler.run_pointwise(step.compute_scores, *tensors, scalars=scalars, compiled=compiled))
        return compute_block_norms(self.weights.layouts, scores)

    def get_alpha(self, weight: ParameterHandle) -> float | Tensor | None:
        """Return the alpha of ``weight``, or None for the scale-free default."""
        return self.settings.alpha

    def get_beta(self) -> float:
        """Return lambda's tracking rate for the current threshold update."""
        return self.schedule.get_beta(self.schedule_step, self.state.updates_since_threshold_update)

    def _update_thresholds(self, moments: list[Moments], groups: Sequence[ParamGroup]) -> Tensor:
        """Update lambda, store each weight's thresholds, and return the penalty of each block."""
        settings, layouts = self.settings, self.weights.layouts
        rates = [get_learning_rate(group) for group in groups]
        scores = self._compute_block_scores(self.weights.values, moments, rates, compiled=self.compiled)
        uses_sorting_network = scores.shape[1] <= MAX_NETWORK_SIZE and self.weights.scope_group is None
        beta = self.get_beta()
        # The default alpha is proportional to 1 / lr. When lr increases, lambda must decrease now, or it overshrinks.
        rescale = min(1.0, self.state.last_lr / rates[0]) if settings.alpha is None else 1.0
        lambda_scalars = step.LambdaScalars(carry=(1 - beta) * rescale, beta=beta, position=settings.position)
        self.lam, penalty = compiler.run_tiled(
            step.update_lambda,
            scores,
            self.get_lambdas(),
            *((None, None) if uses_sorting_network else self.weights.find_topk_boundary(scores)),
            scalars=compiler.get_scalar_tensor(scores.device, lambda_scalars),
            compiled=self.compiled,
            unrolled=uses_sorting_network,
            kappa=self.weights.kappa,
            spare=settings.spare,
        )
        for weight, moment, weight_penalty in zip(
            self.weights, moments, broadcast_to_weights(layouts, penalty), strict=True
        ):
            scalars = compiler.get_scalar_tensor(
                weight_penalty.device, step.CurvatureScalars(moment.scale, moment.floor)
            )
            weight.state["threshold"] = compiler.run_pointwise(
                step.compute_thresholds, weight_penalty, moment.second_moment, scalars=scalars, compiled=self.compiled
            )
        self.state.updates_since_threshold_update = 0
        self.state.last_lr = rates[0]
        return penalty

    def _shrink_blocks(self, moments: list[Moments], penalty: Tensor, dither: float) -> None:
        layouts, values = self.weights.layouts, self.weights.values
        scalars = compiler.get_scalar_tensor(penalty.device, step.ShrinkScalars(self.state.pending_shrink, dither))
        tiles = tile_parts(layouts, values)
        curvatures = tile_parts(
            layouts,
            [moment.compute_curvature().expand_as(value) for moment, value in zip(moments, values, strict=True)],
        )
        penalties = penalty.split([part.shape[1] for part in tiles], dim=1)
        for part, *tensors in zip(
            dict.fromkeys(layout.part for layout in layouts), tiles, curvatures, penalties, strict=True
        ):
            shrunk = compiler.run_tiled(
                step.shrink_blocks, *tensors, scalars=scalars, compiled=self.compiled, unrolled=False
            )
            members = [(layout, value) for layout, value in zip(layouts, values, strict=True) if layout.part == part]
            chunks = shrunk.split([layout.tile_shape[3] for layout, _ in members], dim=3)
            for (layout, value), chunk in zip(members, chunks, strict=True):
                value.copy_(layout.from_tiles(chunk))
        self.state.pending_shrink = 0.0

    def state_dict(self) -> dict[str, Any]:
        if self.has_compact_checkpoint:
            # A shard's sample is specific to its rank, so it is not stored.
            samples = self.sampled_lambdas if self.weights.shard_group is None else None
            return {**super().state_dict(), "lambda": " ".join(map(encode_tensor, samples or ()))}
        previous_lambda, lam, first_weight = self.lam, self.get_lambdas(), self.weights[0]
        if previous_lambda is None:
            self.lam = None  # The certificate distinguishes a missing lambda from a zero one.
        if self.weights.shard_group is not None and self.weights.scope_group is None:
            outer, _, inner, _ = first_weight.global_layout.tile_shape
            rows = first_weight.global_layout.split[0]
            columns = outer * inner // rows
            lam = dtensor_utils.from_local_like(lam.view(-1, columns), first_weight.parameter, (rows, columns))
        elif self.weights.scope_group is None and first_weight.global_layout.roles[0] == "outer":
            lam = lam.view(first_weight.global_layout.split[0], -1)  # The same shape as in a sharded checkpoint.
        return {**super().state_dict(), "lambda": lam}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        self.lam = self.sampled_lambdas = None
        if isinstance(state["lambda"], str):
            if state["lambda"] and self.weights.shard_group is None:
                self.sampled_lambdas = [decode_tensor(text, torch.float32) for text in state["lambda"].split()]
            return
        has_distributed_scopes = self.weights.scope_group is not None
        self.lam = (
            state["lambda"].clone()
            if has_distributed_scopes
            else dtensor_utils.copy_local_shard(state["lambda"], self.weights[0].parameter)
        )
