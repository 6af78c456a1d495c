"""Prunes a model one sequential target at a time, advancing the pruned and the dense forward passes together."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Generator, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from astra_fx._utils.model_calls import ProgressCallback, get_device
from astra_fx.calibration.context import Calibration, Sample
from astra_fx.calibration.suspended_forward import SuspendedForward, annotate_errors, suspend_at_modules
from astra_fx.model.plan import Plan, set_plan
from astra_fx.model.rotated import resolve_parameter_name
from astra_fx.model.weight_stats import WeightStats
from astra_fx.oneshot.parameter_snapshot import ParameterSnapshot, get_modified_parameters
from astra_fx.oneshot.resume_cache import ResumeCache
from astra_fx.oneshot.target_pruner import PruningJob, TargetPruner
from astra_fx.passes.capture import CapturedGraph
from astra_fx.passes.partition import SequentialTarget, is_within_module, partition_model

Forwards = dict[int, SuspendedForward]
"""Keyed by an index that is equal for the pruned and the dense forward pass of one call."""


@dataclass(frozen=True)
class SequentialPipeline:
    """Applies ``job`` to each sequential target of a model."""

    job: PruningJob
    calibration: Calibration
    device: torch.device | None = None
    """The device on which each target is solved. If None, the target is not moved."""
    cache: ResumeCache | None = None

    def prune_targets(self, targets: list[SequentialTarget]) -> Generator[dict[str, WeightStats], None, None]:
        """Prune ``targets`` in execution order, and yield the weight stats of each."""
        while targets:
            # A target that contains others, such as a model with a bare weight, is deferred to a later round.
            innermost = [
                target
                for target in targets
                if not any(other is not target and is_within_module(other.path, target.path) for other in targets)
            ]
            yield from self._run_round({target.path: target for target in innermost})
            targets = [target for target in targets if target not in innermost]

    def _run_round(self, targets: dict[str, SequentialTarget]) -> Iterator[dict[str, WeightStats]]:
        source, pending_paths = self.calibration.get_statistics_source(), set(targets)
        modules = {path: self.job.model.get_submodule(path) for path in targets}
        may_repeat = source.has_opaque_forward or any(target.is_repeated for target in targets.values())
        call_counts = _count_calls(source, modules) if may_repeat else [1] * len(source.samples)
        pruned_forwards = _create_forwards(source, call_counts)
        dense_forwards = _create_forwards(source, call_counts) if self.job.correction else {}
        forwards = [*pruned_forwards.values(), *dense_forwards.values()]
        with suspend_at_modules(modules, forwards, pending_paths):
            for forward in forwards:
                forward.resume_execution()
            while pending_paths:
                reached_paths = {forward.path for forward in forwards} & pending_paths
                path = next(path for path in targets if path in (reached_paths or pending_paths))
                pending_paths.remove(path)
                yield self._prune_target(
                    targets[path],
                    _get_suspended_forwards(path, pruned_forwards),
                    _get_suspended_forwards(path, dense_forwards),
                    is_last=not pending_paths,
                )

    def _prune_target(
        self, target: SequentialTarget, pruned_forwards: Forwards, dense_forwards: Forwards, *, is_last: bool
    ) -> dict[str, WeightStats]:
        model = self.job.model
        module = model.get_submodule(target.path)
        offload_device = get_device(module)
        snapshot = ParameterSnapshot.from_model(
            model, get_modified_parameters(model, target, target.weight_names), offload_device
        )
        try:
            with _onload_module(module, offload_device, self.device or offload_device):
                pruner = TargetPruner(self.job, target, self.device or offload_device, offload_device)
                for sample_index, forward in dense_forwards.items():
                    with annotate_errors(forward.batch, target.path):
                        forward.set_output(pruner.run_dense(sample_index, forward.call))
                stats = self._prune_or_load_target(pruner, pruned_forwards, list(snapshot.tensors))
                if is_last:
                    return stats
                for forward in pruned_forwards.values():
                    with annotate_errors(forward.batch, target.path):
                        forward.set_output(pruner.run_target(forward.call))
            for forward in (*dense_forwards.values(), *pruned_forwards.values()):
                forward.resume_execution()
        except BaseException:
            snapshot.restore_parameters(model, self.job.plan)
            raise
        return stats

    def _prune_or_load_target(
        self, pruner: TargetPruner, forwards: Forwards, modified_names: list[str]
    ) -> dict[str, WeightStats]:
        """Load the target's result from the cache, or prune the target and cache the result."""
        if self.cache and (cached := ParameterSnapshot.load_from_cache(self.cache, modified_names)):
            snapshot, stats = cached
            snapshot.restore_parameters(self.job.model, self.job.plan)
            return stats
        stats = pruner.prune_weights({i: Sample(forward.batch, forward.call) for i, forward in forwards.items()})
        if self.cache:
            ParameterSnapshot.from_model(self.job.model, modified_names, "cpu").save_to_cache(self.cache, stats)
        return stats


def _count_calls(calibration: Calibration, modules: Mapping[str, nn.Module]) -> list[int]:
    """Return, for each sample, the maximum number of calls to any one of ``modules``."""
    device = get_device(calibration.model)
    forwards = [
        SuspendedForward(calibration.run, call, batch, device, call_index=-1) for batch, call in calibration.samples
    ]
    with suspend_at_modules(modules, forwards, set(modules)):
        for forward in forwards:
            forward.resume_execution()  # No call has index -1, so it runs to the end.
    return [max(forward.call_counts.values(), default=0) for forward in forwards]


def _create_forwards(calibration: Calibration, call_counts: list[int]) -> Forwards:
    device = get_device(calibration.model)
    forwards = (
        SuspendedForward(calibration.run, call, batch, device, call_index)
        for (batch, call), call_count in zip(calibration.samples, call_counts, strict=True)
        for call_index in range(call_count)
    )
    return dict(enumerate(forwards))


def _get_suspended_forwards(path: str, forwards: Forwards) -> Forwards:
    return {sample_index: forward for sample_index, forward in forwards.items() if forward.path == path}


@contextlib.contextmanager
def _onload_module(module: nn.Module, offload_device: torch.device, device: torch.device) -> Iterator[None]:
    try:
        if device != offload_device:
            module.to(device)
        yield
    finally:
        if device != offload_device:
            module.to(offload_device)


def run_pipeline(
    pipeline: SequentialPipeline,
    captured: CapturedGraph,
    names: Collection[str],
    progress: ProgressCallback | None = None,
) -> Plan:
    """Prune the weights ``names``, and return the model's plan, which is updated after each completed target."""
    model, plan = pipeline.job.model, dict(pipeline.job.plan)
    if names_without_axes := [name for name in names if plan[name].axes is None]:
        raise ValueError(f"{names_without_axes[0]} is not used in any matmul, so it has no output to reconstruct")
    numels = {name: model.get_parameter(name).numel() for name in names}
    completed_names: list[str] = []
    try:
        with contextlib.closing(pipeline.prune_targets(partition_model(captured, names))) as target_stats:
            for stats in target_stats:
                updated_entries = {
                    resolve_parameter_name(model, name): plan[name].with_stats(weight_stats)
                    for name, weight_stats in stats.items()
                }
                plan = {
                    resolve_parameter_name(model, name) if name in stats else name: weight_plan
                    for name, weight_plan in plan.items()
                }
                plan |= updated_entries
                set_plan(model, updated_entries if completed_names else plan)
                completed_names.extend(stats)
                if progress:
                    progress(sum(numels[name] for name in completed_names), sum(numels.values()))
    except BaseException as error:
        error.add_note(f"{len(completed_names)} of {len(names)} weights were pruned. Repeat the call to resume.")
        raise
    set_plan(model, plan)
    return plan
