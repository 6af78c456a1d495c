"""Estimation of the mean and the noise of a weight's recent gradients, from a sample of its blocks."""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

import torch
from torch import Tensor

from astra_fx.model import dtensor_utils
from astra_fx.runtime import history, multi_tensor
from astra_fx.runtime.optimizer_state import OptimizerReader, ParamGroup, get_learning_rate
from astra_fx.runtime.parameter_handle import ParameterHandle
from astra_fx.sparsity.layouts import Layout

_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 128, 2048
_WEIGHTS_PER_SAMPLE = 2048
"""A checkpoint's sampled lambdas depend on these three: changing one needs a new state version."""
_MAX_GRADIENT_COUNT = 16
"""The number of recent gradients that a sampler stores."""
MIN_GRADIENT_COUNT = 4


class GradientSums(NamedTuple):
    """Sums of squares over the sampled weights."""

    residual: Tensor
    """The squared violation of the optimality conditions by the mean gradient."""
    squared_error: Tensor
    """The squared standard error of the mean gradient."""
    reference_norm: Tensor
    """The squared norm of lambda or, if there is no lambda, of one gradient."""
    gradient_energy: Tensor
    """The squared norm of one gradient."""
    norm_variance: Tensor
    """The batch-to-batch variance of the gradient norm."""


class GradientSampler:
    """Stores recent gradients at 80 bytes per sampled weight: 10 KB for a small layer, and at most 160 KB."""

    def __init__(self, layout: Layout) -> None:
        outer, size, inner, block = layout.tile_shape
        sample_size = min(max(math.prod(layout.tile_shape) // _WEIGHTS_PER_SAMPLE, _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)
        block_indices = history.sample_indices(outer * size * inner, max(1, sample_size // block), torch.device("cpu"))
        self.scope_indices = block_indices // (size * inner) * inner + block_indices % inner
        """The index of each sampled block's scope in the flattened lambdas."""
        self.indices = layout.to_flat_indices(block_indices[:, None] * block + torch.arange(min(block, sample_size)))
        self.gradients: collections.deque[Tensor] = collections.deque(maxlen=_MAX_GRADIENT_COUNT)
        self._previous_values: Tensor | None = None

    def pre_step(self, weight: ParameterHandle, reader: OptimizerReader, group: ParamGroup) -> None:
        """Sample the gradient of ``weight`` that the optimizer is about to use, including its weight decay."""
        if weight.parameter.grad is None or not get_learning_rate(group):
            return
        self.indices = self.indices.to(weight.values.device)
        values = multi_tensor.take_elements(weight.values, self.indices)
        if not reader.elementwise:
            self._previous_values = values
            return
        raw_gradient = multi_tensor.take_elements(dtensor_utils.to_local(weight.parameter.grad), self.indices)
        moments = reader.get_moments(weight, group) if group.get("decoupled_weight_decay") else None
        decay_moments = moments if moments and moments.decay and moments.second_moment is not None else None
        second_moment = None
        if decay_moments and decay_moments.second_moment is not None:
            second_moment = multi_tensor.take_elements(decay_moments.second_moment, self.indices)

        def add_weight_decay(raw_gradient: Tensor, values: Tensor, second_moment: Tensor | None) -> Tensor:
            gradient = reader.compute_gradient(raw_gradient, values, group)
            return (
                gradient
                + decay_moments.decay * decay_moments._replace(second_moment=second_moment).compute_curvature() * values
                if decay_moments
                else gradient
            )

        key = (GradientSampler, id(group), decay_moments and decay_moments.scale)
        self.gradients.append(multi_tensor.batch_call(key, add_weight_decay, (raw_gradient, values, second_moment)))

    def post_step(self, weight: ParameterHandle, group: ParamGroup) -> None:
        """For an unknown optimizer, sample the update of ``weight`` instead of its gradient, as the search does."""
        if self._previous_values is not None:
            self.gradients.append((self._previous_values - weight.values.take(self.indices)) / get_learning_rate(group))
            self._previous_values = None

    def sample_lambdas(self, lam: Tensor) -> Tensor:
        """Return the lambda of each sampled block. ``lam`` has one element per scope."""
        return lam.take(self.scope_indices.to(lam.device))

    def compute_sums(self, weight: ParameterHandle, keep_mask: Tensor, lam: Tensor | None, *, spare: bool) -> Tensor:
        """Return the stacked `GradientSums`, or zeros below `MIN_GRADIENT_COUNT`. ``lam`` is from `sample_lambdas`."""
        device = weight.values.device
        if len(self.gradients) < MIN_GRADIENT_COUNT:
            return torch.zeros(len(GradientSums._fields), device=device)
        gradients, indices = torch.stack([gradient.to(device) for gradient in self.gradients]), self.indices.to(device)
        # Use successive differences, so that a slow drift does not count as noise.
        squared_error = gradients.diff(dim=0).square().mean(0).sum(1) / (2 * len(gradients))
        gradient_norms = gradients.flatten(1).norm(dim=1)
        gradient_energy, norm_variance = gradient_norms.square().mean(), gradient_norms.diff().square().mean() / 2
        mean_gradient, kept = gradients.mean(0), keep_mask.take(indices).any(1)
        if lam is None:
            sums = GradientSums(
                mean_gradient[kept].square().sum(),
                squared_error[kept].sum(),
                gradient_energy,
                gradient_energy,
                norm_variance,
            )
            return torch.stack(sums)
        block_lambdas = lam.to(device)
        if not spare:
            values = weight.values.take(indices).float()
            norm = values.norm(dim=1)
            kept = norm > 0
            mean_gradient = mean_gradient + values * torch.where(kept, block_lambdas / norm, 0.0)[:, None]
        residual = torch.where(
            kept, mean_gradient.norm(dim=1), (mean_gradient.norm(dim=1) - block_lambdas).clamp_min(0)
        )
        return torch.stack(
            GradientSums(
                residual.square().sum(),
                squared_error.sum(),
                block_lambdas.square().sum(),
                gradient_energy,
                norm_variance,
            )
        )
