"""The search of ``pattern="auto"``, along the frontier of measured time against estimated error.

A bisection over cheap one-shot models finds the error that ``accept`` tolerates. A few faster allocations are then
solved accurately, and a few more distilled. Trials are copies, so the model changes only once, at the end.
"""

from __future__ import annotations

import copy
import dataclasses
import glob
import math
import operator
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from astra_fx._utils.dynamic_subclass import DynamicSubclassMixin
from astra_fx._utils.model_calls import ProgressCallback, get_device
from astra_fx._utils.snapshot import discard_changes
from astra_fx.calibration.batches import Forward
from astra_fx.calibration.context import Calibration
from astra_fx.compression.candidates import CandidateTable
from astra_fx.compression.frontier import Allocation, compute_frontier
from astra_fx.model.module_swap import register_swap_hooks
from astra_fx.model.plan import get_plan, get_sparse_names, is_convolutional, set_plan, set_trace_status
from astra_fx.model.pretrained_config import update_config_sizes
from astra_fx.model.resizing import match_narrowed_shapes
from astra_fx.oneshot.accuracy_control import NotAccepted, evaluate_trial
from astra_fx.oneshot.layer import create_solver
from astra_fx.oneshot.prune import PruneConfig, compute_cache_key, run_pruning
from astra_fx.oneshot.resume_cache import ResumeCache, compute_fingerprint
from astra_fx.planning.selection import Selection
from astra_fx.reporting.measure import build_report
from astra_fx.reporting.reports import Report
from astra_fx.sparsity.patterns import Pattern
from astra_fx.training.distillation.distill import ROLLBACK_WARNING, compute_default_lr, distill

DEFAULT_DISTILL_STEPS = 300
_BISECTION_TOLERANCE = 1.12
"""The bisection stops when the accepted and the rejected model's times are within this ratio."""
_TRIALS_PER_STAGE = 2
_TUNING_GAIN, _DISTILLATION_GAIN = 2.0, 1.5
"""The factors by which a stage's first trial's estimated error exceeds that of the last accepted trial."""
_PROBE_STEPS = 40
"""A longer distillation runs only if one of this length gains. With one output row per example, it often does not."""


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """The data and the options of one search. ``pruning.selection`` has the layers that may change."""

    pruning: PruneConfig
    calibration_batches: Sequence[Any]
    forward: Forward | None = None
    distillation_batches: Sequence[Any]
    distillation_forward: Forward | None = None
    distill_steps: int = DEFAULT_DISTILL_STEPS
    kernel_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        pruning = self.pruning
        if pruning.method != "astra" or pruning.rotate or pruning.permute:
            raise ValueError(
                "pattern='auto' requires method='astra' without rotate or permute, got "
                f"method={pruning.method!r}, rotate={pruning.rotate}, permute={pruning.permute}"
            )
        if self.kernel_dtype not in (None, torch.int8):
            raise ValueError(f"kernel_dtype: expected torch.int8, or None for the model's, got {self.kernel_dtype}")
        if operator.index(self.distill_steps) < 0:
            raise ValueError(f"distill_steps: expected a non-negative step count, got {self.distill_steps}")


def search_fastest_model(
    model: nn.Module,
    config: SearchConfig,
    accept: Callable[[nn.Module], bool],
    metric: Callable[[nn.Module], float] | None = None,
    progress: ProgressCallback | None = None,
) -> Report:
    """Change ``model`` to the fastest trial that passes ``accept``, and return the report. See `prune`."""
    _check_model(model, config.pruning.device)
    summary: dict[str, Any] = {"method": config.pruning.method}
    if metric:
        with discard_changes(model):
            summary["dense_metric"] = float(metric(model))
    start_time = time.perf_counter()
    search = _Search(model, config, accept, metric, progress)
    accepted_model = search.run_trials()
    state, plan = accepted_model.state_dict(), get_plan(accepted_model)
    with match_narrowed_shapes(model, state, plan):
        model.load_state_dict(state)
    set_plan(model, plan)
    set_trace_status(model, "traced")
    update_config_sizes(model)
    register_swap_hooks(model)
    trial = [trial for trial in search.trials if trial["accepted"]][-1]
    summary |= {"trials": search.trials, "kernel_speedup": trial["speedup"]}
    summary["seconds"] = time.perf_counter() - start_time
    if metric:
        summary["sparse_metric"] = trial["metric"]
    return dataclasses.replace(build_report(model, plan), summary=summary)


def _check_model(model: nn.Module, device: torch.device | None) -> None:
    if get_sparse_names(get_plan(model)) or any(isinstance(module, DynamicSubclassMixin) for module in model.modules()):
        raise ValueError("pattern='auto' requires a dense model as its teacher, got one that is pruned or in sparsify")
    if device and device.type != get_device(model).type:
        raise ValueError(
            f"pattern='auto' times kernels where the model is, so it cannot offload: expected the model on {device}, "
            f"got {get_device(model)}"
        )


class _Search:
    """The frontier of one dense model, and the trials on it."""

    def __init__(
        self,
        model: nn.Module,
        config: SearchConfig,
        accept: Callable[[nn.Module], bool],
        metric: Callable[[nn.Module], float] | None,
        progress: ProgressCallback | None,
    ) -> None:
        self.model, self.config, self.accept, self.metric, self.progress = model, config, accept, metric, progress
        calibration = Calibration.from_data(model, config.calibration_batches, config.forward)
        captured, self.cache = calibration.capture_graph(), None
        with calibration.enter_eval_mode():
            self.table = CandidateTable(calibration, captured, config.pruning.selection)
            if (journal := config.pruning.journal) is not None:
                key = compute_cache_key(config.pruning, calibration, captured, self.table.plan)
                self.cache = ResumeCache(journal, f"{key} {config.kernel_dtype} {get_device(model).type}")
            candidate_lists = self.table.measure_candidates(self.cache, is_int8=config.kernel_dtype is not None)
        self.frontier = compute_frontier(candidate_lists)
        self.trials: list[dict[str, Any]] = []
        self.accepted_index = 0
        self.accepted_model: nn.Module | None = None

    def run_trials(self) -> nn.Module:
        """Return the fastest accepted model, or raise `NotAccepted`."""
        if len(self.frontier) == 1:
            raise NotAccepted(
                f"no pattern or width is measurably faster than the dense layers on {get_device(self.model)}"
            )
        self._bisect_one_shot_models()
        self._try_faster_models("tuned", _TUNING_GAIN, self._create_tuned_model)
        if self.config.distill_steps:
            self._try_faster_models("distilled", _DISTILLATION_GAIN, self._create_distilled_model)
        if self.accepted_model is None:
            min_speedup = min(trial["speedup"] for trial in self.trials)
            raise NotAccepted(
                f"no model was accepted, not even one with a kernel speedup of {min_speedup:.2f}", self.trials
            )
        if self.progress:
            self.progress(len(self.trials), len(self.trials))
        return self.accepted_model

    def _bisect_one_shot_models(self) -> None:
        times = [allocation.seconds for allocation in self.frontier]
        rejected_index = len(times)
        while indices := range(self.accepted_index + 1, rejected_index):
            slow, fast = times[self.accepted_index], times[min(rejected_index, len(times) - 1)]
            if slow < _BISECTION_TOLERANCE * fast and self.accepted_index and rejected_index < len(times):
                return
            index = min(indices, key=lambda index: abs(times[index] - math.sqrt(slow * fast)))
            if not self._run_trial(index, self.table.create_pruned_model(self.frontier[index]), "one shot"):
                rejected_index = index

    def _try_faster_models(
        self, stage: str, gain: float, create_model: Callable[[Allocation], nn.Module | None]
    ) -> None:
        """Try allocations from ``gain`` times the accepted error. ``create_model`` ends the stage by returning None."""
        errors = [allocation.error for allocation in self.frontier]
        rejected_index = len(errors)
        for _ in range(_TRIALS_PER_STAGE):
            if not (indices := range(self.accepted_index + 1, rejected_index)):
                return
            accepted_error = errors[max(1, self.accepted_index)]
            if rejected_index < len(errors):
                target_error = math.sqrt(accepted_error * errors[rejected_index])
            else:
                target_error = gain * accepted_error
            gain = math.sqrt(gain)  # After one trial, most of the stage's gain is already used.
            index = min(indices, key=lambda index: abs(errors[index] - target_error))
            if (model := create_model(self.frontier[index])) is None:
                return
            if not self._run_trial(index, model, stage):
                rejected_index = index

    def _run_trial(self, index: int, model: nn.Module, stage: str) -> bool:
        """Evaluate ``model``, which has the allocation at ``index``, and keep it if it is accepted."""
        allocation = self.frontier[index]
        accepted, score = evaluate_trial(copy.deepcopy(model), self.accept, self.metric)
        self.trials.append(
            {
                "speedup": self.frontier[0].seconds / allocation.seconds,
                "stage": stage,
                "coverage": build_report(model, get_plan(model)).coverage,
                "accepted": accepted,
                "metric": score,
                "damage": allocation.error / (self.frontier[-1].error or 1.0),
            }
        )
        if accepted:
            self.accepted_index, self.accepted_model = index, model
        if self.progress:
            self.progress(len(self.trials), len(self.trials) + _TRIALS_PER_STAGE)
        return accepted

    def _create_distilled_model(self, allocation: Allocation) -> nn.Module | None:
        model, steps = self._create_tuned_model(allocation), self.config.distill_steps
        needs_probe = steps >= 2 * _PROBE_STEPS and self.trials[-1]["stage"] != "distilled"
        if needs_probe and not self._distill_or_load(copy.deepcopy(model), _PROBE_STEPS):
            return None
        return model if self._distill_or_load(model, steps) else None

    def _create_tuned_model(self, allocation: Allocation) -> nn.Module:
        """Return the best one-shot model. Convolutional networks need the sequential pipeline's error correction."""
        if not (is_convolutional(self.table.plan) and allocation.patterns):
            return self.table.create_pruned_model(allocation, create_solver("astra", self.config.pruning.options))
        config, (model, _) = self.config, self.table.create_narrowed_model(allocation)
        dense_plan = {name: entry for name, entry in get_plan(model).items() if name not in allocation.patterns}
        patterns = {glob.escape(name): Pattern.parse(pattern) for name, pattern in allocation.patterns.items()}
        run_pruning(
            dataclasses.replace(config.pruning, selection=Selection.from_arguments(model, patterns, None, None)),
            Calibration.from_data(model, config.calibration_batches, config.forward),
        )
        set_plan(model, dense_plan)
        return model

    def _distill_or_load(self, model: nn.Module, steps: int) -> bool:
        """Distill ``model``, or load an interrupted run's result. Return False if the distillation was rolled back."""
        config, parameters = self.config, dict(model.named_parameters())
        initial_fingerprint = compute_fingerprint(parameters)
        entry_name = compute_fingerprint(initial_fingerprint, steps, config.distillation_batches)
        if entry := self.cache and self.cache.read_entry(entry_name):
            model.load_state_dict(entry.tensors, strict=False)
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ROLLBACK_WARNING)
                distill(
                    model,
                    self.model,
                    config.distillation_batches,
                    steps=steps,
                    lr=compute_default_lr(model, get_plan(model), steps, is_close_to_teacher=True),
                    forward=config.distillation_forward,
                    journal=config.pruning.journal,
                )
            if self.cache:
                self.cache.write_entry(entry_name, parameters, None)
        return compute_fingerprint(parameters) != initial_fingerprint
