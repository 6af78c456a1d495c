"""Staging and evaluating the checkpoints of ``astra-fx prune``, including the trials of ``--max-drop``."""

from __future__ import annotations

import copy
import shutil
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from astra_fx.calibration.batches import select_evenly
from astra_fx.export.verify import verify
from astra_fx.integrations.commands.common import DevicePlacement, load_serving_model
from astra_fx.integrations.evaluator import Evaluator
from astra_fx.integrations.metrics import MetricDelta
from astra_fx.integrations.output_directory import OutputDirectory
from astra_fx.integrations.tasks.base import Batch
from astra_fx.model.plan import get_plan
from astra_fx.model.rotated import resolve_parameter_name
from astra_fx.quantization.quantize import quantize
from astra_fx.reporting.measure import report
from astra_fx.reporting.reports import Report

_MIN_RELATIVE_MARGIN = 0.15
"""Of the drop. Validation examples share documents with the calibration examples, so the drop on other documents is
larger, by more than a precise metric's standard error."""
_MAX_QUANTIZATION_BATCHES = 32


class StagedCheckpoint(NamedTuple):
    """A checkpoint in the work directory, with the report of its weights."""

    directory: Path
    weight_report: Report

    def compute_metric_deltas(self, evaluator: Evaluator, placement: DevicePlacement) -> list[MetricDelta]:
        """Reload and evaluate the saved files, so that the metrics are those that the user will get."""
        model = load_serving_model(self.directory, torch.device("cpu") if placement.is_offloaded else placement.device)
        with placement.enable_offloading(model):
            return evaluator.compute_metric_deltas(model)


@dataclass(frozen=True)
class CheckpointWriter:
    """Converts a pruned model to its output format, and stages it in ``output``."""

    output: OutputDirectory
    original_dtypes: dict[str, torch.dtype]
    """By parameter name in the input checkpoint."""
    quantization_batches: list[Batch] | None
    """The calibration batches for quantization, or None for a float checkpoint."""
    quantized_dtype: torch.dtype
    is_packed: bool
    vocabulary_files: list[str]

    def stage_model(self, model: Any, name: str) -> StagedCheckpoint:
        """Quantize and cast ``model`` in place, verify its pattern, and save it in the subdirectory ``name``."""
        if self.quantization_batches is not None:
            quantize(
                model, select_evenly(self.quantization_batches, _MAX_QUANTIZATION_BATCHES), dtype=self.quantized_dtype
            )
        default_dtype = statistics.mode(self.original_dtypes.values())
        self._restore_dtypes(model, default_dtype)
        verify(model).raise_if_failed("write the checkpoint")
        weight_report = report(model)
        directory = self.output.stage_checkpoint(
            model, name, default_dtype, is_packed=self.is_packed, vocabulary_files=self.vocabulary_files
        )
        return StagedCheckpoint(directory, weight_report)

    def _restore_dtypes(self, model: Any, default_dtype: torch.dtype) -> None:
        """Cast all but the quantized weights, whose scales would lose precision."""
        dtypes = {resolve_parameter_name(model, name): dtype for name, dtype in self.original_dtypes.items()}
        quantized_names = {name for name, weight_plan in get_plan(model).items() if weight_plan.qparams}
        for name, parameter in model.named_parameters():
            if name not in quantized_names:
                parameter.data = parameter.data.to(dtypes.get(name, default_dtype))


@dataclass
class MaxDropValidator:
    """Evaluates each candidate model on the validation split, and keeps the last checkpoint within ``max_drop``."""

    max_drop: float
    evaluator: Evaluator
    writer: CheckpointWriter
    placement: DevicePlacement
    margin_standard_errors: float
    """By which a trial must be within ``max_drop``, so that the test split is likely to agree."""
    trial_deltas: list[MetricDelta] = field(default_factory=list)
    """The primary metric of each trial."""
    accepted_checkpoint: StagedCheckpoint | None = None
    is_accepted_early: bool = False
    """Whether the fully pruned model was accepted before distillation."""

    def accept_before_distillation(self, model: Any) -> bool:
        """Return whether ``model`` is within ``max_drop`` already. If it is not, the trial is discarded."""
        self.is_accepted_early = self._run_trial(model)
        if not self.is_accepted_early:
            self.trial_deltas.clear()
        return self.is_accepted_early

    def accept_model(self, model: Any) -> bool:
        """The ``accept`` callback of `run_pruning`. It does not repeat a trial that was accepted early."""
        return self.is_accepted_early or self._run_trial(model)

    def _run_trial(self, model: Any) -> bool:
        checkpoint = self.writer.stage_model(copy.deepcopy(model), f"trial-{len(self.trial_deltas)}")
        delta = checkpoint.compute_metric_deltas(self.evaluator, self.placement)[0]
        self.trial_deltas.append(delta)
        print(f"{checkpoint.weight_report.coverage:.0%} of the weights sparse: {delta}", file=sys.stderr)
        margin = max(self.margin_standard_errors * delta.standard_error, _MIN_RELATIVE_MARGIN * delta.drop)
        if not delta.drop + margin <= self.max_drop:
            shutil.rmtree(checkpoint.directory)
            return False
        if self.accepted_checkpoint:
            shutil.rmtree(self.accepted_checkpoint.directory)
        self.accepted_checkpoint = checkpoint
        return True
