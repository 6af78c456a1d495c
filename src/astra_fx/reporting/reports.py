"""The report's data classes, their stored keys, and their table formatting."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field
from typing import Any

from astra_fx._utils.atomic_write import PathLike
from astra_fx._utils.key_table import KeyTable

ROW_KEYS = KeyTable(
    "report row",
    {
        "name": "name",
        "shape": "shape",
        "sparsity": "sparsity",
        "pattern": "pattern",
        "skipped": "skipped",
        "phase": "phase",
        "converged": "converged",
        "lam": "lambda",
        "certificate": "certificate",
        "error": "error",
        "kernel": "kernel",
        "speedup": "speedup",
        "notes": "notes",
        "history": "history",
        "start": "start",
        "int8": "int8",
        "int8_error": "int8_error",
        "rotation": "rotation",
        "float8": "float8",
        "float8_error": "float8_error",
    },
)


@dataclass(frozen=True)
class Row:
    """The measurements of one weight. A field that does not apply is None."""

    name: str
    shape: tuple[int, ...]
    sparsity: float
    """The measured fraction of zeros."""
    pattern: str | None = None
    skipped: str | None = None
    phase: str | None = None
    converged: float | None = None
    """The fraction of scopes that are within kappa, or whose pruned norm ratio is at most 1%."""
    lam: float | None = None
    certificate: dict[str, Any] | None = None
    error: float | None = None
    """The squared output error of one-shot pruning before tuning, relative to the dense output's squared norm."""
    kernel: str | None = None
    speedup: float | None = None
    notes: tuple[str, ...] = ()
    history: list[list[float | None]] = field(default_factory=list, repr=False)
    start: str | None = None
    """The initialization: ``"search"``, ``"one shot"``, ``"search at once"`` or ``"already sparse"``."""
    int8: bool = False
    """Whether the weight is fake-quantized to int8."""
    int8_error: float | None = None
    """The squared output error of int8, relative to the squared norm of the layer's output."""
    rotation: int | None = None
    """The block size of the transform that precedes the weight."""
    float8: bool = False
    float8_error: float | None = None
    """As ``int8`` and ``int8_error``, for float8."""


@dataclass(frozen=True, repr=False)
class Report:
    """The measurements of a model's weights. It prints as a table, and is indexed by parameter name."""

    rows: list[Row]
    trace: str
    summary: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    @property
    def coverage(self) -> float:
        """The fraction of matrix weights, including embeddings, that have a pattern."""
        return self._compute_weighted_mean([float(row.pattern is not None) for row in self.rows])

    @property
    def sparsity(self) -> float:
        """The measured fraction of zeros among all matrix weights."""
        return self._compute_weighted_mean([row.sparsity for row in self.rows])

    def _compute_weighted_mean(self, fractions: list[float]) -> float:
        sizes = [math.prod(row.shape) for row in self.rows]
        return sum(fraction * size for fraction, size in zip(fractions, sizes, strict=True)) / max(1, sum(sizes))

    def to_dict(self) -> dict[str, Any]:
        """Return the report as built-in types for ``json.dumps``."""
        rows = [copy.deepcopy(ROW_KEYS.to_stored(row)) for row in self.rows]
        return {
            "coverage": self.coverage,
            "sparsity": self.sparsity,
            "trace": self.trace,
            **self.summary,
            "weights": rows,
        }

    def plot(self, path: PathLike) -> None:
        """Plot the search history, the layer errors, and the trials' quality to ``path``. Requires matplotlib."""
        from astra_fx.reporting.plot import plot_report

        plot_report(self.to_dict()["weights"], self.summary.get("trials", []), path)

    def __repr__(self) -> str:
        rows = sorted(self.rows, key=lambda row: -(row.error or 0))
        columns = {
            "weight": [row.name for row in rows],
            "shape": ["x".join(map(str, row.shape)) for row in rows],
            "pattern": [row.pattern or "dense" for row in rows],
            "zeros": [f"{row.sparsity:.1%}" for row in rows],
            "start": [row.start or "" for row in rows],
            "phase": [row.phase or "" for row in rows],
            "converged": [_format_optional(row.converged, ".1%") for row in rows],
            "lambda": [_format_optional(row.lam, ".2g") for row in rows],
            "gap": [_format_optional((row.certificate or {}).get("gap"), ".2g") for row in rows],
            "kkt": [_format_optional((row.certificate or {}).get("kkt"), ".2g") for row in rows],
            "noise": [_format_optional((row.certificate or {}).get("noise"), ".2g") for row in rows],
            "certified": [("yes" if row.certificate["holds"] else "no") if row.certificate else "" for row in rows],
            "error": [_format_optional(row.error, ".2%") for row in rows],
            "rotation": [_format_optional(row.rotation, "d") for row in rows],
            "int8": [(_format_optional(row.int8_error, ".3%") or "yes") if row.int8 else "" for row in rows],
            "float8": [(_format_optional(row.float8_error, ".3%") or "yes") if row.float8 else "" for row in rows],
            "kernel": [row.kernel or "" for row in rows],
            "speed-up": [_format_optional(row.speedup, ".2f") for row in rows],
            "note": ["; ".join(filter(None, [row.skipped, *row.notes])) for row in rows],
        }
        visible_columns = [[title, *cells] for title, cells in columns.items() if any(cells)]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in visible_columns]
        lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
        lines.append(
            f"{self.coverage:.1%} of the weights are under a pattern; {self.sparsity:.1%} are zero. Plan: {self.trace}."
        )
        if rotations := self.summary.get("rotations"):
            time_suffix = (
                f", and {rotations['time']:.0%} to the time of their kernels" if rotations["time"] is not None else ""
            )
            numel, fraction = rotations["weights"], rotations["share"]
            lines.append(f"Rotations add {numel:,} weights, {fraction:.1%} of their layers'{time_suffix}.")
        for trial in sorted(self.summary.get("trials", []), key=lambda trial: -trial.get("speedup", trial["coverage"])):
            metric = "" if trial["metric"] is None else f", metric {trial['metric']:.4g}"
            outcome = "accepted" if trial["accepted"] else "refused"
            if "speedup" in trial:
                lines.append(f"kernel speedup {trial['speedup']:.2f}: {trial['stage']}{metric}, {outcome}")
            else:
                damage = f"{trial['damage']:.0%} of the damage"
                lines.append(f"coverage {trial['coverage']:.1%}: {damage}{metric}, {outcome}")
        metrics = {key: value for key, value in self.summary.items() if isinstance(value, float)}
        return "\n".join(lines + [f"{key.replace('_', ' ')}: {value:.4g}" for key, value in metrics.items()])


def _format_optional(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)
