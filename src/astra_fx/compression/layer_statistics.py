"""Each layer's Hessian, with its rows weighted by their effect on the model's output."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from astra_fx._utils.math import ceil_div
from astra_fx._utils.model_calls import collect_tensors
from astra_fx.calibration.context import Calibration
from astra_fx.calibration.hessian import HessianAccumulator
from astra_fx.compression.output_gradients import GradientRows, LayerCall, iter_layer_calls, sample_rows
from astra_fx.sparsity.layouts import Axes

_GRADIENT_ROW_COUNT = 2048
_UNIFORM_FRACTION = 0.05
"""Of a call's mean weight, added to each row. In a classifier's last block only one token has a gradient."""
_DAMPING_ROWS = 0.05
"""Far below that of the sequential pipeline, whose correction term overfits more easily."""
_MIN_IN_SAMPLE_EXAMPLE_COUNT = 512
"""With fewer examples, errors are estimated on held-out ones. On those that a solver has seen, removing the neurons
that only other inputs activate would appear to cost nothing."""
_HELD_OUT_INTERVAL = 5


class WeightedHessian(HessianAccumulator):
    """Weights each row by the norm of its gradient. The squared norm would leave too few rows that count."""

    def __init__(self, axes: Axes, device: torch.device) -> None:
        super().__init__(axes, device)
        self.mean = torch.zeros_like(self.gram[0, 0])
        self.weight_sums = torch.zeros(2, dtype=torch.float64, device=device)
        """The sum of the row weights, and of their squares."""

    def add_call(self, call: LayerCall) -> None:
        """Accumulate the rows of ``call``."""
        norms = torch.linalg.vector_norm(call.gradients, dim=1)
        row_weights = norms + _UNIFORM_FRACTION * norms.mean()
        self._accumulate_rows(call.observation, (call.inputs * row_weights.sqrt()[:, None])[None])
        self.mean += row_weights @ call.inputs
        self.weight_sums += torch.stack([row_weights.double().sum(), row_weights.double().square().sum()])

    def finalize_statistics(self) -> None:
        self.gram *= float(self.row_counts[0] / self.weight_sums[0])
        self.mean /= float(self.weight_sums[0])
        super().finalize_statistics()

    def compute_damping(self) -> float:
        effective_row_count = float(self.weight_sums[0] ** 2 / self.weight_sums[1])
        return min(1.0, max(0.01, _DAMPING_ROWS * self.gram.shape[1] / effective_row_count))


def _split_samples(calibration: Calibration) -> tuple[Calibration, Calibration | None]:
    """Return the samples for the Hessians, and those for the error estimates unless they are the same."""
    samples = calibration.samples
    example_count = sum(len(tensor) for _, call in samples for tensor in collect_tensors(call)[:1] if tensor.dim())
    if example_count >= _MIN_IN_SAMPLE_EXAMPLE_COUNT or len(samples) < _HELD_OUT_INTERVAL:
        return calibration, None
    fitting = [sample for index, sample in enumerate(samples) if index % _HELD_OUT_INTERVAL]
    return replace(calibration, samples=fitting), replace(calibration, samples=samples[::_HELD_OUT_INTERVAL])


def collect_layer_statistics(
    calibration: Calibration, axes_by_name: Mapping[str, Axes], input_ids: Mapping[str, str]
) -> tuple[dict[str, WeightedHessian], dict[str, GradientRows]]:
    """Return the statistics of each weight that affects the output. Equal ``input_ids`` share a Hessian.

    The order of ``input_ids`` is that of execution.
    """
    fitting, held_out = _split_samples(calibration)
    generator = torch.Generator().manual_seed(0)
    row_count = ceil_div(_GRADIENT_ROW_COUNT, len((held_out or fitting).samples))
    hessians: dict[str, WeightedHessian] = {}
    rows: dict[str, list[tuple[Tensor, Tensor]]] = {}
    # Of the query, key and value, the last has a gradient on every token that the output depends on.
    representatives = {input_id: name for name, input_id in input_ids.items()}

    def record_rows(call: LayerCall) -> None:
        rows.setdefault(call.observation.name, []).append(
            sample_rows(call.inputs, call.gradients, row_count, generator)
        )

    for call in iter_layer_calls(held_out, axes_by_name) if held_out else ():
        record_rows(call)
    for call in iter_layer_calls(fitting, axes_by_name):
        name = call.observation.name
        if not held_out:
            record_rows(call)
        if representatives[input_ids[name]] == name:
            if name not in hessians:
                hessians[name] = WeightedHessian(axes_by_name[name], call.inputs.device)
            hessians[name].add_call(call)
    for hessian in hessians.values():
        hessian.finalize_statistics()
    names = [name for name in rows if representatives[input_ids[name]] in hessians]
    return (
        {name: hessians[representatives[input_ids[name]]] for name in names},
        {name: GradientRows(*map(torch.cat, zip(*rows[name], strict=True))) for name in names},
    )
