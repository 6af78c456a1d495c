"""L2 norms of input features, and the weight saliency that is derived from them."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from astra_fx.calibration.context import Calibration
from astra_fx.calibration.observer import Observation
from astra_fx.model.plan import Plan
from astra_fx.sparsity.counting import is_finite


def compute_input_norms(calibration: Calibration, plan: Plan) -> dict[str, Tensor]:
    """Return the L2 norm of each input feature of each sparse weight in ``plan``, as ``[matrices, 1, in]``."""
    model = calibration.model
    weights = {
        name: (model.get_parameter(name), weight_plan.axes)
        for name, weight_plan in plan.items()
        if weight_plan.layout and weight_plan.axes
    }
    squared_sums = {
        name: torch.zeros_like(axes.to_matrices(weight)[:, :1], dtype=torch.float32)
        for name, (weight, axes) in weights.items()
    }

    def accumulate_squares(observation: Observation) -> None:
        _, axes = weights[observation.name]
        for rows in observation.iter_rows(axes):
            if not is_finite(rows):
                raise ValueError(f"the input of {observation.name} holds a NaN or an infinity")
            squared_sums[observation.name][observation.matrix_index : observation.matrix_index + len(rows)] += (
                rows.square().sum(1, keepdim=True)
            )

    calibration.observe_matmuls(weights, accumulate_squares)
    return {
        name: torch.where(squared_sum.any(2, keepdim=True), squared_sum, 1.0).sqrt()
        for name, squared_sum in squared_sums.items()
    }


def compute_saliency(model: nn.Module, name: str, plan: Plan, norms: dict[str, Tensor]) -> Tensor:
    """Return ``|w| * |x|`` for weight ``name``, normalized to unit L2 norm so that layers are comparable."""
    axes = plan[name].axes
    assert axes is not None
    scores = axes.to_matrices(model.get_parameter(name)).float().abs() * norms[name]
    return axes.from_matrices(scores / scores.norm().clamp_min(1e-30))
