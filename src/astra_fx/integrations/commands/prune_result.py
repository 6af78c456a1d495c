"""The last stage of ``astra-fx prune``: evaluating on the test split, and committing or rejecting the checkpoint."""

from __future__ import annotations

import dataclasses
import os
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from astra_fx.integrations.advice import describe_index_reuse, has_large_drop, suggest_options
from astra_fx.integrations.commands.common import CommandResult, DevicePlacement, join_lines
from astra_fx.integrations.commands.json_output import encode_prune_output, encode_prune_rejection
from astra_fx.integrations.commands.prune_checkpoints import StagedCheckpoint
from astra_fx.integrations.evaluator import Evaluator
from astra_fx.integrations.metrics import MetricDelta
from astra_fx.integrations.model_card import create_model_card
from astra_fx.integrations.output_directory import OutputDirectory, get_weight_bytes
from astra_fx.integrations.report_format import CalibrationSummary, PruneReport, PruneSettings

_DROP_WARNING = "This model exceeds the accuracy-drop threshold."
_REJECTION_ADVICE = (
    "Try more --data, more --distill-steps or a larger --max-drop; with a fixed --pattern, a denser one or --rotate 64."
)


@dataclass
class PruneNotes:
    """The messages of one run."""

    private: list[str] = field(default_factory=list)
    """Printed but never written to the report, since they can quote paths and values of examples."""
    stored: list[str] = field(default_factory=list)
    """Printed and written to the report."""

    def list_all(self) -> list[str]:
        """Return the distinct messages of both lists."""
        return list(dict.fromkeys(self.private + self.stored))


@dataclass(frozen=True)
class PruneOutcome:
    """A staged checkpoint, with what its evaluation and its report require. It has no reference to the model."""

    checkpoint: StagedCheckpoint
    test_evaluator: Evaluator
    settings: PruneSettings
    calibration: CalibrationSummary
    pruning_summary: dict[str, Any]


def reject_run(
    output: OutputDirectory, max_drop: float, best_delta: MetricDelta, reason: str, notes: PruneNotes
) -> CommandResult:
    """Discard the resume state in ``output``, and report with exit code 1 that ``max_drop`` cannot be met."""
    output.discard_resume_state()
    message = f"--max-drop {max_drop:g} cannot be met, so nothing is written. {reason}:"
    text = join_lines(notes.list_all(), [message, best_delta, _REJECTION_ADVICE])
    return CommandResult(encode_prune_rejection(best_delta, notes.list_all()), text, 1)


def commit_run(
    arguments: Namespace, outcome: PruneOutcome, output: OutputDirectory, placement: DevicePlacement, notes: PruneNotes
) -> CommandResult:
    """Evaluate ``outcome``, and move it to ``output`` with its report unless it exceeds ``--max-drop``."""
    checkpoint, evaluator, max_drop = outcome.checkpoint, outcome.test_evaluator, arguments.max_drop
    deltas, weight_report = checkpoint.compute_metric_deltas(evaluator, placement), checkpoint.weight_report
    if max_drop is not None and deltas[0].drop > max_drop:
        return reject_run(output, max_drop, deltas[0], "The selected model exceeds it on the test split", notes)
    decisive_deltas = deltas[:1] if evaluator.targets and not evaluator.chance_level_warning else deltas
    exceeds_threshold = max_drop is None and any(delta.exceeds_drop_threshold for delta in decisive_deltas)
    report = PruneReport(
        dense_model=_get_dense_model_reference(arguments.model, output),
        task_name=evaluator.task.name,
        settings=outcome.settings,
        calibration=outcome.calibration,
        deltas=deltas,
        exceeds_drop_threshold=exceeds_threshold,
        notes=list(dict.fromkeys(notes.stored)),
        weight_report=dataclasses.replace(weight_report, summary=outcome.pruning_summary | weight_report.summary),
    )
    sparse_mb, dense_mb = (get_weight_bytes(path) / 1e6 for path in (checkpoint.directory, output.model_directory))
    sizes = f"{sparse_mb:.1f} MB of weights, from {dense_mb:.1f}"
    model_card = create_model_card(report, output.model_directory, checkpoint.directory, sizes)
    output.commit_checkpoint(checkpoint.directory, report.to_dict(), model_card)
    advice = describe_index_reuse(deltas) + (
        [suggest_options(outcome.settings)] if has_large_drop(decisive_deltas) else []
    )
    heading = f"{report.task_name}, on {len(evaluator.examples):,} held-out examples, with 95% confidence intervals:"
    text = join_lines(
        [weight_report],
        notes.list_all(),
        [heading, *deltas] if deltas else ["quality was not measured: there are too few examples for a test split"],
        [f"wrote {output.path} ({sizes})"],
        [_DROP_WARNING] if exceeds_threshold else [],
        advice,
    )
    return CommandResult(encode_prune_output(report, notes.list_all() + advice), text, int(exceeds_threshold))


def _get_dense_model_reference(name_or_path: str, output: OutputDirectory) -> str | None:
    """Return the hub id, or the input's path relative to the output. None if that would be its absolute path."""
    if not Path(name_or_path).is_dir():
        return name_or_path
    model_directory, output_directory = Path(name_or_path).resolve(), output.path.resolve()
    if model_directory.parts[:2] != output_directory.parts[:2]:
        return None
    return Path(os.path.relpath(model_directory, output_directory)).as_posix()
