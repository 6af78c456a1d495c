"""The ``--json`` output of each command. The keys are public API, so all of them are spelled out here.

``prune`` prints its report file (see `report_format`), and ``eval`` also has one key per metric name.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from astra_fx._utils.key_table import KeyTable
from astra_fx.integrations.metrics import Metric, MetricDelta
from astra_fx.integrations.report_format import PruneReport, encode_float, encode_metric_delta, encode_task_name
from astra_fx.reporting.reports import Report
from astra_fx.verification.result import VerificationResult


class BenchCase(NamedTuple):
    """The latency of the sparse model, and of the dense model in the same dtype, for one workload."""

    description: str
    dense_ms: float
    sparse_ms: float
    packed_layer_count: int


_BENCH_CASE_KEYS = KeyTable(
    "bench case",
    {"description": "case", "dense_ms": "dense_ms", "sparse_ms": "sparse_ms", "packed_layer_count": "packed_layers"},
)


@dataclass
class BenchVariant:
    """One of the models that ``bench`` compares, with its measurements."""

    model: Any
    size_bytes: int
    latency_ms: dict[str, float] = field(default_factory=dict)
    """By case description."""
    metric: Metric | None = None

    @property
    def metric_value(self) -> float | None:
        """The value of ``metric``, or None if the variant was not evaluated."""
        return self.metric.value if self.metric else None


_BENCH_VARIANT_KEYS = KeyTable("bench variant", {"latency_ms": "ms", "size_bytes": "bytes", "metric_value": "quality"})
_VERIFICATION_KEYS = KeyTable("inspect output", {"sparse": "sparse", "dense": "dense", "failures": "failures"})


def encode_prune_output(report: PruneReport, notes: list[str]) -> dict[str, Any]:
    """Return ``report`` with all ``notes``, including those that the report file omits."""
    return report.to_dict() | {"notes": notes}


def encode_prune_rejection(best_delta: MetricDelta, notes: list[str]) -> dict[str, Any]:
    """Return the output of a ``prune`` run that could not satisfy ``--max-drop``."""
    return {"written": False, "quality": [encode_metric_delta(best_delta)], "notes": notes}


def encode_eval_output(
    task_name: str, example_count: int, metrics: Sequence[Metric], deltas: Sequence[MetricDelta], notes: list[str]
) -> dict[str, Any]:
    """Return the output of ``eval``. ``deltas`` is empty if there is no dense model to compare with."""
    return {
        **{metric.name: metric.value for metric in metrics},
        "task": encode_task_name(task_name),
        "records": example_count,
        "notes": notes,
        **({"quality": list(map(encode_metric_delta, deltas))} if deltas else {}),
        "margins": {metric.name: encode_float(metric.ci_half_width) for metric in metrics},
    }


def encode_inspect_output(result: VerificationResult, plan_report: Report | None = None) -> dict[str, Any]:
    """Return the output of ``inspect``. ``plan_report`` describes what ``prune`` would select."""
    plan_entry = {} if plan_report is None else {"plan": plan_report.to_dict()}
    return {"ok": bool(result), **_VERIFICATION_KEYS.to_stored(result), **plan_entry}


def encode_export_output(output_path: Path, size_bytes: int) -> dict[str, Any]:
    """Return the output of ``export``."""
    return {"path": str(output_path), "bytes": size_bytes}


def encode_bench_output(
    device: torch.device,
    dtype: torch.dtype,
    cases: Sequence[BenchCase],
    variants: Mapping[str, BenchVariant],
    notes: list[str],
) -> dict[str, Any]:
    """Return the output of ``bench``."""
    return {
        "device": str(device),
        "dtype": str(dtype),
        "cases": list(map(_BENCH_CASE_KEYS.to_stored, cases)),
        "forms": {name: _BENCH_VARIANT_KEYS.to_stored(variant) for name, variant in variants.items()},
        "notes": notes,
    }
