"""Plotting a report."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from astra_fx._utils.atomic_write import PathLike, atomic_write
from astra_fx._utils.math import ceil_div
from astra_fx.model.weight_stats import HistorySample


class _Curve(NamedTuple):
    field: str
    """The name of a `HistorySample` field."""
    title: str
    scale: str


_CURVES = (
    _Curve("lam", "Lambda (mean over scopes)", "log"),
    _Curve("pruned_norm_ratio", "Pruned norm ratio", "log"),
    _Curve("sparsity", "Sparsity", "linear"),
)
_MAX_LEGEND_ENTRIES = 8
_MAX_BAR_COUNT = 25
_TRIAL_X_LABELS = {
    "coverage": "fraction of the weights with a pattern",
    "speedup": "measured kernel time of the selected layers, dense over pruned",
}


def plot_report(rows: list[dict[str, Any]], trials: list[dict[str, Any]], path: PathLike) -> None:
    """Write a plot of the report ``rows`` to ``path``: a line per searched weight, and the largest one-shot errors.

    ``trials`` are those of ``prune(accept=...)``.
    """
    try:
        from matplotlib import colormaps
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plotting needs matplotlib: pip install matplotlib") from error
    searched_rows = [row for row in rows if row["history"]]
    error_rows = sorted((row for row in rows if row["error"] is not None), key=lambda row: row["error"])
    if not (searched_rows or error_rows or trials):
        raise ValueError("there is nothing to plot yet: train or prune the model first")
    layout = []
    if searched_rows:
        layout.append([curve.field for curve in _CURVES])
    if error_rows:
        layout.append(["error"] * len(_CURVES))
    if trials:
        layout.append(["trials"] * len(_CURVES))
    figure = Figure(figsize=(13, 4.2 * len(layout)), layout="constrained")
    panels: Any = figure.subplot_mosaic(layout)  # type: ignore[arg-type]
    if searched_rows:
        for curve in _CURVES:
            _draw_curve(panels[curve.field], curve, searched_rows, colormaps["viridis"])
        _add_legend(panels[_CURVES[-1].field])
    if error_rows:
        _draw_errors(panels["error"], error_rows[-_MAX_BAR_COUNT:])
    if trials:
        _draw_trials(panels["trials"], trials)
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)


def _draw_curve(panel: Any, curve: _Curve, rows: list[dict[str, Any]], colormap: Any) -> None:
    last_step = 0
    for index, row in enumerate(rows):
        samples = [HistorySample(*point) for point in row["history"]]
        values = [getattr(sample, curve.field) for sample in samples]
        y_values = [math.nan if y is None or (curve.scale == "log" and y <= 0) else y for y in values]
        color = colormap(0.9 * index / max(1, len(rows) - 1))
        panel.plot([sample.step_count for sample in samples], y_values, color=color, linewidth=1, label=row["name"])
        if not all(map(math.isnan, y_values)):
            panel.set_yscale(curve.scale)
        last_step = max(last_step, samples[-1].step_count)
    panel.set(title=curve.title, xlabel="update", xlim=(0, last_step * 1.02))
    panel.grid(alpha=0.3)


def _add_legend(panel: Any) -> None:
    lines = list(panel.lines)
    legend = panel.legend(handles=lines[:: ceil_div(len(lines), _MAX_LEGEND_ENTRIES)], fontsize=7)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _draw_errors(panel: Any, rows: list[dict[str, Any]]) -> None:
    panel.barh(range(len(rows)), [row["error"] for row in rows])
    panel.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=7, parse_math=False)
    panel.set(title="Largest one-shot errors", xlabel="relative squared output error")


def _draw_trials(panel: Any, trials: list[dict[str, Any]]) -> None:
    x_key = "speedup" if "speedup" in trials[0] else "coverage"
    y_key = "damage" if trials[0]["metric"] is None else "metric"
    trials = sorted(trials, key=lambda trial: trial[x_key])
    for stage in dict.fromkeys(trial.get("stage") for trial in trials):
        points = [(trial[x_key], trial[y_key]) for trial in trials if trial.get("stage") == stage]
        panel.plot(*zip(*points, strict=True), linewidth=1, label=stage)
    for accepted, label, style in ((True, "accepted", "go"), (False, "refused", "rx")):
        matching_trials = [trial for trial in trials if trial["accepted"] == accepted]
        panel.plot(
            [trial[x_key] for trial in matching_trials], [trial[y_key] for trial in matching_trials], style, label=label
        )
    panel.set(
        title=f"Quality against {x_key}",
        xlabel=_TRIAL_X_LABELS[x_key],
        ylabel="your metric" if y_key == "metric" else "fraction of the fully pruned model's damage",
    )
    panel.legend()
