"""The history of a search, sampled cheaply for the report's plot."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from astra_fx.model.weight_stats import HistorySample

SAMPLE_COUNT = 40
"""The number of samples recorded over the planned length of a search."""
_MAX_SAMPLED_WEIGHTS = 4096
_STRIDE = 7919
"""A prime, so that the sampled weights come from all rows and columns."""


class DeviceSample(NamedTuple):
    """A `HistorySample` that has not been copied to the host."""

    step_count: int
    metrics: Tensor
    """The other fields of `HistorySample`, in order."""


def record_sample(
    history: list[HistorySample | DeviceSample],
    step_count: int,
    lam: float | Tensor,
    values: Tensor,
    thresholds: Tensor | None,
) -> None:
    """Append a sample of ``values`` to ``history`` without synchronizing. Non-zero ``thresholds`` mark pruning."""
    sampled = _sample_elements(values).float()
    pruned_norm_ratio = math.nan if thresholds is None else _compute_pruned_norm_ratio(sampled, thresholds)
    fields = (lam, pruned_norm_ratio, (sampled == 0).float().mean())
    metrics = torch.stack([field if isinstance(field, Tensor) else sampled.new_full((), field) for field in fields])
    history.append(
        HistorySample(step_count, *metrics.tolist()) if metrics.is_cpu else DeviceSample(step_count, metrics)
    )
    if len(history) > 8 * SAMPLE_COUNT:
        del history[-2::-2]  # Drop every second sample, and keep the latest.


def read_samples(history: list[HistorySample | DeviceSample]) -> list[HistorySample]:
    """Replace each `DeviceSample` in ``history`` with its `HistorySample`, in one transfer, and return all samples."""
    pending = [sample.metrics for sample in history if isinstance(sample, DeviceSample)]
    rows = iter(torch.stack([row.to(pending[-1].device) for row in pending]).tolist() if pending else ())
    samples = [
        HistorySample(sample.step_count, *next(rows)) if isinstance(sample, DeviceSample) else sample
        for sample in history
    ]
    history[:] = samples
    return samples


def estimate_pruned_norm_ratio(values: Tensor, thresholds: Tensor) -> float:
    """Estimate the fraction of the norm of ``values`` where ``thresholds`` is non-zero; NaN if all are zero."""
    return float(_compute_pruned_norm_ratio(_sample_elements(values).float(), thresholds))


def _compute_pruned_norm_ratio(sampled: Tensor, thresholds: Tensor) -> Tensor:
    is_pruned = _sample_elements(thresholds) != 0
    return torch.where(is_pruned.any(), (sampled * is_pruned).norm() / sampled.norm(), math.nan)


def sample_indices(size: int, max_count: int, device: torch.device) -> Tensor:
    """Return up to ``max_count`` indices distributed over ``range(size)``."""
    return torch.arange(min(size, max_count), device=device) * _STRIDE % max(size, 1)


def _sample_elements(tensor: Tensor) -> Tensor:
    return tensor.take(sample_indices(tensor.numel(), _MAX_SAMPLED_WEIGHTS, tensor.device))
