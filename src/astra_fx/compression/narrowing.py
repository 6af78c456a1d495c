"""Removal of neurons and attention heads by group Optimal Brain Surgeon (OBS)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from astra_fx.compression.sublayers import Sublayer
from astra_fx.inference.shrink import record_narrowed_shapes
from astra_fx.model.resizing import update_size_attributes
from astra_fx.oneshot.layer import to_dtype
from astra_fx.oneshot.solvers.problem import compute_cholesky
from astra_fx.oneshot.solvers.rotation import get_diagonal_blocks
from astra_fx.passes.channel_groups import select_channels

_REMOVAL_ROUNDS = 32
_DAMPING_FLOOR = 0.003
"""Relative to the mean variance. It bounds the weights of neurons that are almost constant in the calibration data."""


@dataclass(frozen=True)
class NarrowedProjection:
    """An output projection that reads only the neurons at ``indices``."""

    indices: Tensor
    matrix: Tensor
    bias_change: Tensor


class NeuronSelector:
    """Ranks the neurons of one sublayer once, and refits its output projection for any width.

    Args:
        matrix: The output projection, as ``[out, width]``.
        hessian: ``X.T @ X / n`` of its input.
        mean: The mean of its input if it has a bias, which then absorbs the removed neurons' mean. Otherwise None.
        damping: L2 regularization, relative to each neuron's variance.
        sensitivity: ``[out, out]``, the weighting of each direction of output error in the ranking, with a unit
            mean diagonal. The identity is added as damping.
        unit_size: The number of consecutive neurons that are kept or removed together.
    """

    def __init__(
        self,
        matrix: Tensor,
        hessian: Tensor,
        mean: Tensor | None,
        damping: float,
        sensitivity: Tensor,
        unit_size: int = 1,
    ) -> None:
        self.matrix, self.hessian, self.damping = matrix, hessian, damping
        self.mean = torch.zeros_like(hessian[0]) if mean is None else mean
        self.ranking = self._rank_neurons(
            compute_cholesky(sensitivity + torch.eye(len(matrix), device=matrix.device)).T @ matrix, unit_size
        )
        """Neuron indices, from the last that is removed to the first."""

    def _compute_covariance(self) -> Tensor:
        covariance = self.hessian.addr(self.mean, self.mean, alpha=-1)
        variances = covariance.diagonal().clamp_min_(0)
        # The last term exceeds the rounding error of subtracting the mean in float32.
        variances += self.damping * variances + _DAMPING_FLOOR * variances.mean() + 1e-4 * self.hessian.diagonal()
        return covariance

    def _rank_neurons(self, matrix: Tensor, unit_size: int) -> Tensor:
        """Remove the cheapest units in rounds, updating ``matrix`` and the inverse Hessian after each."""
        inverse = torch.cholesky_inverse(compute_cholesky(self._compute_covariance()))
        indices = torch.arange(len(inverse), device=matrix.device)
        round_size, removed_indices = max(1, len(indices) // unit_size // _REMOVAL_ROUNDS) * unit_size, []
        while len(indices):
            whitening = torch.linalg.inv(compute_cholesky(get_diagonal_blocks(inverse, unit_size)))
            costs = (whitening @ matrix.T.unflatten(0, (-1, unit_size))).square().sum((1, 2))
            order = costs.repeat_interleave(unit_size).argsort(stable=True)
            removed, kept = order[:round_size], order[round_size:]
            cross = inverse[removed][:, kept]
            update = torch.linalg.solve(inverse[removed][:, removed], cross)
            matrix = matrix[:, kept].addmm_(matrix[:, removed], update, alpha=-1)
            inverse = inverse[kept][:, kept].addmm_(cross.T, update, alpha=-1)
            removed_indices.append(indices[removed])
            indices = indices[kept]
        return torch.cat(removed_indices).flip(0)

    def refit_projection(self, width: int) -> NarrowedProjection:
        """Return the least-squares output projection on the ``width`` highest-ranked neurons."""
        indices = self.ranking[:width].sort().values
        rows = self._compute_covariance()[indices]
        matrix = torch.cholesky_solve(rows @ self.matrix.T, compute_cholesky(rows[:, indices])).T
        return NarrowedProjection(indices, matrix, self.matrix @ self.mean - matrix @ self.mean[indices])


@torch.no_grad()
def narrow_sublayers(model: nn.Module, projections: Mapping[Sublayer, NarrowedProjection]) -> None:
    """Remove the neurons that ``projections`` omit, in place, and update the plan and the configs of ``model``."""
    original_shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    for sublayer, projection in projections.items():
        select_channels(model, sublayer.members, projection.indices)
        weight = model.get_parameter(sublayer.output_name)
        weight.movedim(sublayer.output_axes.reduce_dim, -1).copy_(to_dtype(projection.matrix, weight.dtype))
        if sublayer.bias_name:
            model.get_parameter(sublayer.bias_name).add_(projection.bias_change)
    update_size_attributes(model.modules())
    record_narrowed_shapes(
        model, {name: shape for name, shape in original_shapes.items() if shape != model.get_parameter(name).shape}
    )
