"""The format of ``astra_fx_report.json``. The key tables are fixed: renaming a field must not change its key."""

from __future__ import annotations

import importlib.metadata
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from astra_fx._utils.key_table import KeyTable
from astra_fx.integrations.metrics import MetricDelta
from astra_fx.reporting.reports import Report
from astra_fx.sparsity.patterns import is_auto_pattern

REPORT_FILE = "astra_fx_report.json"
REPORT_VERSION = 1
_STORED_TASK_NAMES = {"audio classification": "sound classification", "audio features": "sound features"}
"""The tasks whose JSON value differs from their printed name."""


class PruneSettings(NamedTuple):
    """The options of one ``prune`` run."""

    pattern: str
    method: str
    include: list[str] | None
    exclude: list[str] | None
    int8: bool
    float8: bool
    rotation_block_size: int | None
    max_drop: float | None
    distill_steps: int
    max_length: int | None


_SETTINGS_KEYS = KeyTable(
    "report settings",
    {
        "pattern": "pattern",
        "method": "method",
        "include": "include",
        "exclude": "exclude",
        "int8": "int8",
        "float8": "float8",
        "rotation_block_size": "rotate",
        "max_drop": "max_drop",
        "distill_steps": "distill_steps",
        "max_length": "length",
    },
)


class CalibrationSummary(NamedTuple):
    """The calibration data of one ``prune`` run."""

    source_name: str
    example_count: int
    fingerprint: str


_CALIBRATION_KEYS = KeyTable(
    "report data", {"source_name": "source", "example_count": "windows", "fingerprint": "fingerprint"}
)


class _QualityEntry(NamedTuple):
    metric_name: str
    example_count: int
    dense_value: float | None
    sparse_value: float | None
    drop: float | None
    ci_half_width: float | None


_QUALITY_KEYS = KeyTable(
    "report quality",
    {
        "metric_name": "measure",
        "example_count": "records",
        "dense_value": "before",
        "sparse_value": "after",
        "drop": "drop",
        "ci_half_width": "margin",
    },
)


def encode_float(value: float) -> float | None:
    """Return ``value``, or None if it is NaN or infinite, which JSON cannot represent."""
    return value if math.isfinite(value) else None


def encode_task_name(name: str) -> str:
    """Return the JSON value for the `Task.name` ``name``."""
    return _STORED_TASK_NAMES.get(name, name)


def encode_metric_delta(delta: MetricDelta) -> dict[str, Any]:
    """Return ``delta`` as an element of the ``quality`` list."""
    values = (delta.before.value, delta.after.value, delta.drop, delta.ci_half_width)
    return _QUALITY_KEYS.to_stored(
        _QualityEntry(delta.after.name, delta.after.example_count, *map(encode_float, values))
    )


@dataclass(frozen=True)
class PruneReport:
    """The contents of the report file."""

    dense_model: str | None
    """The hub id of the input model, or its path relative to the output directory."""
    task_name: str
    settings: PruneSettings
    calibration: CalibrationSummary
    deltas: Sequence[MetricDelta]
    exceeds_drop_threshold: bool
    notes: list[str]
    weight_report: Report

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object. ``weight_report`` contributes its own top-level keys."""
        deltas_by_name = {delta.after.name: delta for delta in self.deltas}
        perplexity, agreement = deltas_by_name.get("perplexity"), deltas_by_name.get("agreement")
        return {
            "version": REPORT_VERSION,
            "astra_fx": importlib.metadata.version("astra-fx"),
            "dense_model": self.dense_model,
            "task": encode_task_name(self.task_name),
            "settings": _SETTINGS_KEYS.to_stored(self.settings),
            "data": _CALIBRATION_KEYS.to_stored(self.calibration),
            "quality": list(map(encode_metric_delta, self.deltas)),
            "lost_its_task": self.exceeds_drop_threshold,
            "notes": self.notes,
            "perplexity": perplexity and {"before": perplexity.before.value, "after": perplexity.after.value},
            "agreement": agreement and agreement.after.value,
            **self.weight_report.to_dict(),
        }


class ReportMetadata(NamedTuple):
    """The entries of a report file that the commands and loaders use."""

    pattern: str | None
    patterns_by_weight: dict[str, str]
    dense_model: str | None
    """The hub id or the directory of the model that was pruned."""


def read_report(model_directory: Path) -> ReportMetadata:
    """Return the report's metadata, which is empty if ``model_directory`` has no report.

    Raises:
        ValueError: If the file is corrupt, lacks a required key or has an unsupported version.
    """
    path = model_directory / REPORT_FILE
    if not path.is_file():
        return ReportMetadata(None, {}, None)
    try:
        report = json.loads(path.read_bytes())
        if report["version"] != REPORT_VERSION:
            raise ValueError(f"expected version {REPORT_VERSION}, got version {report['version']}")
        dense_model = report.get("dense_model")
        if dense_model and dense_model.startswith("."):
            dense_model = os.path.normpath(model_directory.resolve() / dense_model)
        patterns_by_weight = {row["name"]: row["pattern"] for row in report["weights"] if row["pattern"]}
        pattern = report["settings"]["pattern"]
        return ReportMetadata(None if is_auto_pattern(pattern) else pattern, patterns_by_weight, dense_model)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read {path}: {error!r}") from error
