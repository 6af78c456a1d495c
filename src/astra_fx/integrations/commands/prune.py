"""``astra-fx prune``: prune a checkpoint, optionally distill and quantize it, and write it with a report."""

from __future__ import annotations

import copy
import functools
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from astra_fx._utils.progress import show_progress
from astra_fx.calibration.context import Calibration
from astra_fx.compression.search import SearchConfig, search_fastest_model
from astra_fx.export.packed_format import PACKED_FILE_NAME
from astra_fx.integrations.commands.common import (
    CommandResult,
    DevicePlacement,
    create_data_source,
    parse_task_options,
    read_examples,
    resolve_device,
)
from astra_fx.integrations.commands.data_splits import DataSplits
from astra_fx.integrations.commands.prune_checkpoints import CheckpointWriter, MaxDropValidator
from astra_fx.integrations.commands.prune_data import (
    create_batches,
    create_distillation_batches,
    load_examples,
    plan_calibration,
)
from astra_fx.integrations.commands.prune_result import PruneNotes, PruneOutcome, commit_run, reject_run
from astra_fx.integrations.data.sources import DataSource
from astra_fx.integrations.evaluator import Evaluator
from astra_fx.integrations.hub import resolve_model_directory
from astra_fx.integrations.loading import load_unpacked_model
from astra_fx.integrations.output_directory import OutputDirectory
from astra_fx.integrations.report_format import CalibrationSummary, PruneSettings
from astra_fx.integrations.tasks.base import Batch
from astra_fx.integrations.tasks.registry import create_task
from astra_fx.oneshot.accuracy_control import NotAccepted
from astra_fx.oneshot.prune import PruneConfig, run_pruning
from astra_fx.oneshot.resume_cache import compute_fingerprint
from astra_fx.planning.selection import Selection
from astra_fx.sparsity.patterns import AUTO_PATTERN, Pattern, is_auto_pattern
from astra_fx.training.distillation.distill import distill

MAX_DROP_DISTILL_STEPS = 300
"""The default of ``--distill-steps`` if ``--max-drop`` is set."""


def run_command(arguments: Namespace) -> CommandResult:
    """Write ``--out``. The exit code is 1 if the model exceeds ``--max-drop`` or the default drop threshold."""
    pattern = AUTO_PATTERN if is_auto_pattern(arguments.pattern) else Pattern.parse(arguments.pattern).name
    if pattern == AUTO_PATTERN and arguments.max_drop is None:
        raise ValueError("--pattern auto requires --max-drop, such as --max-drop 1")
    if pattern == AUTO_PATTERN and arguments.float8:
        raise ValueError("--pattern auto times int8 or unquantized kernels, so it cannot be combined with --float8")
    placement = DevicePlacement(resolve_device(arguments.device), arguments.offload)
    source = create_data_source(arguments.data, arguments.split or "train")
    test_source = create_data_source(
        arguments.eval_data or (arguments.eval_split and arguments.data), arguments.eval_split or "test"
    )
    output, notes = OutputDirectory(Path(arguments.out), resolve_model_directory(arguments.model)), PruneNotes()
    if (output.model_directory / PACKED_FILE_NAME).is_file():
        raise ValueError(f"MODEL: expected a dense checkpoint, got the packed directory {arguments.model}")
    with output.acquire_lock():
        # No variable refers to the pipeline, so its model can be freed before the checkpoint is loaded again.
        outcome = _PrunePipeline(arguments, pattern, placement, output, notes).run_stages(source, test_source)
        if isinstance(outcome, CommandResult):
            return outcome
        return commit_run(arguments, outcome, output, placement, notes)


class _PrunePipeline:
    """Owns the model, from loading the input to staging the pruned checkpoint."""

    def __init__(
        self, arguments: Namespace, pattern: str, placement: DevicePlacement, output: OutputDirectory, notes: PruneNotes
    ) -> None:
        self.arguments, self.pattern, self.placement = arguments, pattern, placement
        self.output, self.notes = output, notes
        self.model = load_unpacked_model(output.model_directory)
        self.is_auto = pattern == AUTO_PATTERN
        Selection.from_arguments(self.model, None, arguments.include, arguments.exclude)  # Validates the globs.
        self.original_dtypes = {name: parameter.dtype for name, parameter in self.model.named_parameters()}
        if placement.device.type == "cpu":
            self.model.float()
        elif not placement.is_offloaded:
            self.model.to(placement.device)
        self.has_max_drop = arguments.max_drop is not None
        default_steps = MAX_DROP_DISTILL_STEPS if self.has_max_drop else 0
        self.distill_steps = default_steps if arguments.distill_steps is None else arguments.distill_steps

    def run_stages(self, source: DataSource | None, test_source: DataSource | None) -> PruneOutcome | CommandResult:
        """Return the staged checkpoint, or the command's result if no trial is within ``--max-drop``."""
        arguments, model, placement = self.arguments, self.model, self.placement
        self.task = task = create_task(model, self.output.model_directory, parse_task_options(arguments), source)
        splits = self._load_splits(source, test_source)
        selection, examples = plan_calibration(
            arguments, task, model, None if self.is_auto else self.pattern, splits, placement, self.notes.stored
        )
        with placement.enable_offloading(model):
            test_evaluator, validation_evaluator = self._create_evaluators(splits)
            batches = create_batches(task, model, examples)
            distillation_batches = create_distillation_batches(task, model, splits, len(examples), self.distill_steps)
        writer = CheckpointWriter(
            self.output,
            self.original_dtypes,
            quantization_batches=batches if arguments.int8 or arguments.float8 else None,
            quantized_dtype=torch.float8_e4m3fn if arguments.float8 else torch.int8,
            is_packed=arguments.int8 or arguments.float8 or bool(arguments.rotate) or self.is_auto,
            vocabulary_files=list(getattr(task.tokenizer, "vocab_files_names", {}).values()),
        )
        margin = 2 if self.is_auto else 1  # Of many trials near the limit, one is likely to pass by chance.
        validator = MaxDropValidator(arguments.max_drop, validation_evaluator, writer, placement, margin)
        try:
            summary = self._prune_model(selection, batches, distillation_batches, validator)
        except NotAccepted as error:
            if not error.trials:
                raise
            delta, trial = min(zip(validator.trial_deltas, error.trials, strict=True), key=lambda pair: pair[0].drop)
            reason = f"The best trial had {trial['coverage']:.0%} of its weights sparse"
            return reject_run(self.output, arguments.max_drop, delta, reason, self.notes)
        for trial, delta in zip(summary.get("trials", ()), validator.trial_deltas, strict=True):
            trial["metric"] = delta.after.value
        checkpoint = validator.accepted_checkpoint or writer.stage_model(model, "checkpoint")
        source_name = Path(arguments.data).name if arguments.data else "sampled from the model"
        calibration = CalibrationSummary(source_name, len(examples), compute_fingerprint(batches))
        return PruneOutcome(checkpoint, test_evaluator, self._get_settings(), calibration, summary)

    def _load_splits(self, source: DataSource | None, test_source: DataSource | None) -> DataSplits:
        task = self.task
        test_examples = read_examples(task, test_source, 4 * task.max_eval_examples) if test_source else None
        with self.placement.enable_offloading(self.model):
            examples = load_examples(self.arguments, task, self.model, source, self.distill_steps)
        splits = DataSplits.from_examples(task, examples, test_examples, has_validation=self.has_max_drop)
        for data_source in filter(None, (source, test_source)):
            self.notes.private += data_source.notes
        if self.has_max_drop:
            splits.check_sizes(task, self.arguments.max_drop)
        return splits

    def _create_evaluators(self, splits: DataSplits) -> tuple[Evaluator, Evaluator]:
        """Return the test and validation evaluators. ``--max-drop`` requires any labels to be valid and informative."""
        test, validation = (
            Evaluator.from_dense_model(
                self.task, split, self.model, self.notes.private, strict_labels=self.has_max_drop
            )
            for split in (splits.test, splits.validation)
        )
        if self.has_max_drop and (warning := test.chance_level_warning or validation.chance_level_warning):
            raise ValueError(f"--max-drop cannot be enforced: {warning}")
        return test, validation

    def _prune_model(
        self, selection: Selection, batches: list[Batch], distillation_batches: list[Batch], validator: MaxDropValidator
    ) -> dict[str, Any]:
        """Prune and distill the model in place, and return the summary of `run_pruning`."""
        config = PruneConfig(
            selection=selection,
            method=self.arguments.method,
            rotate=self.arguments.rotate,
            device=self.placement.device,
            journal=self.output.work_directory,
        )
        if self.is_auto:
            return self._search_fastest_model(config, batches, distillation_batches, validator)
        recover = None
        if distillation_batches:
            recover = functools.partial(self._distill_model, copy.deepcopy(self.model), distillation_batches, validator)
        accept = validator.accept_model if self.has_max_drop else None
        with show_progress("pruning") as progress:
            calibration = Calibration.from_data(self.model, batches, None)
            return run_pruning(config, calibration, recover=recover, accept=accept, progress=progress).summary

    def _search_fastest_model(
        self, config: PruneConfig, batches: list[Batch], distillation_batches: list[Batch], validator: MaxDropValidator
    ) -> dict[str, Any]:
        search_config = SearchConfig(
            pruning=config,
            calibration_batches=batches,
            distillation_batches=distillation_batches,
            distillation_forward=self.task.distillation_forward,
            distill_steps=self.distill_steps,
            kernel_dtype=torch.int8 if self.arguments.int8 else None,
        )
        with show_progress("searching") as progress:
            summary = search_fastest_model(self.model, search_config, validator.accept_model, None, progress).summary
        self.notes.stored.append(f"the selected layers' kernels are {summary['kernel_speedup']:.2f}x as fast as dense")
        return summary

    def _distill_model(self, teacher: Any, batches: list[Batch], validator: MaxDropValidator) -> None:
        """Distill from ``teacher``, unless ``--distill-steps`` is unset and the model is within ``--max-drop``."""
        if self.arguments.distill_steps is None and validator.accept_before_distillation(self.model):
            self.distill_steps = 0
            return
        with (
            show_progress("distilling") as progress,
            self.placement.enable_offloading(teacher),
            warnings.catch_warnings(record=True) as caught_warnings,
        ):
            warnings.filterwarnings("always", "astra_fx")
            distill(
                self.model.to(self.placement.device),
                teacher,
                batches,
                steps=self.distill_steps,
                forward=self.task.distillation_forward,
                journal=self.output.work_directory,
                progress=progress,
            )
        self.model.to(teacher.device)
        messages = (str(warning.message) for warning in caught_warnings)
        self.notes.stored += [message.removeprefix("astra_fx: ") for message in messages if "astra_fx" in message]

    def _get_settings(self) -> PruneSettings:
        arguments = self.arguments
        return PruneSettings(
            pattern=self.pattern,
            method=arguments.method,
            include=arguments.include,
            exclude=arguments.exclude,
            int8=arguments.int8,
            float8=arguments.float8,
            rotation_block_size=arguments.rotate,
            max_drop=arguments.max_drop,
            distill_steps=self.distill_steps,
            max_length=None if self.task.modality else self.task.max_length,
        )
