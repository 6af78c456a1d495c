"""Accuracy-aware pruning: restores the dense weights of the most sensitive layers until ``accept`` returns True."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import restrict_gradients
from astra_fx._utils.snapshot import discard_changes
from astra_fx.calibration.batches import select_evenly
from astra_fx.calibration.compute_dtype import create_autocast
from astra_fx.calibration.context import Calibration
from astra_fx.calibration.output_error import OutputComparison, compute_model_output
from astra_fx.model.plan import Plan, WeightPlan, get_plan, set_plan
from astra_fx.model.rotated import resolve_parameter_name, sync_rotation_state
from astra_fx.oneshot.parameter_snapshot import ParameterSnapshot, get_modified_parameters
from astra_fx.oneshot.target_pruner import PruningJob
from astra_fx.passes.capture import CapturedGraph
from astra_fx.passes.matmuls import find_matmuls
from astra_fx.passes.partition import SequentialTarget, partition_model
from astra_fx.reporting.measure import build_report

_SAVINGS_TOLERANCE = 0.02
"""Bisection stops when the accepted and the rejected model differ by less than this fraction of the savings."""
_MIN_SAMPLE_COUNT = 8
DENSE_FALLBACK_REASON = "left dense, to be accepted"


class NotAccepted(RuntimeError):
    """``accept`` rejected every sparse model. ``trials`` lists the evaluated models."""

    def __init__(self, message: str, trials: Sequence[dict[str, Any]] = ()) -> None:
        super().__init__(message)
        self.trials = list(trials)


def evaluate_trial(
    model: nn.Module, accept: Callable[[nn.Module], bool], metric: Callable[[nn.Module], float] | None
) -> tuple[bool, float | None]:
    """Return the results of ``accept`` and ``metric``, and undo their changes to ``model``."""
    with discard_changes(model):
        accepted = accept(model)
        if getattr(accepted, "dtype", type(accepted)) not in (bool, torch.bool):
            raise TypeError(f"accept: expected a return value of True or False, got {accepted!r}")
        return bool(accepted), float(metric(model)) if metric else None


@dataclass
class _WeightGroup:
    """Weights that were optimized jointly, and are therefore all sparse or all dense."""

    names: list[str]
    dense_snapshot: ParameterSnapshot
    saved_multiplications: float
    """Number of multiplications that the group's zeros eliminate in the traced batch."""
    sparse_snapshot: ParameterSnapshot | None = None
    loss_increase: float = 0.0


class AccuracyController:
    """Selects the weight groups that stay dense. It must be constructed before pruning.

    It keeps a copy of the dense weights in host memory, and later a copy of the sparse weights.
    """

    def __init__(
        self, calibration: Calibration, captured: CapturedGraph, job: PruningJob, names: Collection[str]
    ) -> None:
        self.calibration, self.model, self.initial_plan = calibration, calibration.model, job.plan
        if pooled_names := [name for name in names if (layout := job.plan[name].layout) and layout.pool]:
            raise ValueError(
                f"accept requires per-layer patterns, but {pooled_names[0]} shares its budget with other weights"
            )
        savings = dict.fromkeys(names, 0.0)
        for matmul in find_matmuls(captured):
            if matmul.name in savings and (layout := job.plan[matmul.name].layout):
                axes = matmul.axes
                in_features = math.prod(axes.shape[1:]) if axes.is_conv else axes.shape[axes.reduce_dim]
                savings[matmul.name] += (
                    matmul.node.meta["val"].numel() * in_features * (1 - layout.kappa / layout.tile_shape[1])
                )
        self.groups = [
            _WeightGroup(
                group_names,
                ParameterSnapshot.from_model(
                    self.model, get_modified_parameters(self.model, target, group_names), "cpu"
                ),
                max(1.0, sum(map(savings.__getitem__, group_names))),
            )
            for target in partition_model(captured, names)
            for group_names in _group_weights(target, job)
        ]

    def restore_dense_weights(self) -> None:
        """Restore the dense weights of every group."""
        for group in self.groups:
            group.dense_snapshot.restore_parameters(self.model, self.initial_plan)

    def find_accepted_model(
        self, accept: Callable[[nn.Module], bool], metric: Callable[[nn.Module], float] | None
    ) -> list[dict[str, Any]]:
        """Bisect from the fully pruned model to the sparsest one that passes ``accept``, and return the trials.

        Each trial records the value of ``metric``, if it is not None.
        """
        pruned_plan = get_plan(self.model)
        trials: list[dict[str, Any]] = []
        plan = {
            name: pruned_plan[resolve_parameter_name(self.model, name)] for group in self.groups for name in group.names
        }
        for group in self.groups:
            group.sparse_snapshot = ParameterSnapshot.from_model(self.model, group.dense_snapshot.tensors, "cpu")

        def run_trial(sparse_group_count: int) -> bool:
            self._apply_sparse_groups(sparse_group_count, plan)
            coverage = build_report(self.model, get_plan(self.model)).coverage
            accepted, score = evaluate_trial(self.model, accept, metric)
            trials.append(
                {"coverage": coverage, "accepted": accepted, "metric": score, "group_count": sparse_group_count}
            )
            return accepted

        accepted_count, rejected_count = 0, len(self.groups)
        if run_trial(rejected_count):
            accepted_count = rejected_count
        else:
            self._estimate_loss_increases(plan)
            self.groups.sort(key=lambda group: group.loss_increase / group.saved_multiplications)
        cumulative_savings = [0.0, *itertools.accumulate(group.saved_multiplications for group in self.groups)]
        while rejected_count - accepted_count > 1:
            lower, upper = cumulative_savings[accepted_count], cumulative_savings[rejected_count]
            if accepted_count and upper - lower < _SAVINGS_TOLERANCE * cumulative_savings[-1]:
                break
            midpoint = (lower + upper) / 2
            candidates = range(accepted_count + 1, rejected_count)
            sparse_group_count = min(candidates, key=lambda count: abs(cumulative_savings[count] - midpoint))
            if run_trial(sparse_group_count):
                accepted_count = sparse_group_count
            else:
                rejected_count = sparse_group_count
        cumulative_losses = [0.0, *itertools.accumulate(group.loss_increase for group in self.groups)]
        for trial in trials:
            sparse_group_count = trial.pop("group_count")
            trial["damage"] = (
                cumulative_losses[sparse_group_count] / cumulative_losses[-1] if cumulative_losses[-1] else 1.0
            )
        if not accepted_count:
            min_coverage = f"{trials[-1]['coverage']:.1%} of the weights under a pattern"
            raise NotAccepted(f"no sparse model was accepted, not even one with {min_coverage}", trials)
        self._apply_sparse_groups(accepted_count, plan)
        return trials

    def _apply_sparse_groups(self, sparse_group_count: int, plan: Plan) -> None:
        """Make the first ``sparse_group_count`` groups sparse, and the others dense."""
        entries = {}
        for index, group in enumerate(self.groups):
            assert group.sparse_snapshot is not None
            is_sparse = index < sparse_group_count
            snapshot = group.sparse_snapshot if is_sparse else group.dense_snapshot
            snapshot.restore_parameters(self.model, self.initial_plan)
            for name in group.names:
                dense_plan = WeightPlan(
                    plan[name].axes, skip_reason=DENSE_FALLBACK_REASON, shared_input_id=plan[name].shared_input_id
                )
                dense_plan = dense_plan.with_stats(plan[name].stats.get_structural_stats())
                entries[resolve_parameter_name(self.model, name)] = plan[name] if is_sparse else dense_plan
        set_plan(self.model, entries)
        sync_rotation_state(self.model)

    def _estimate_loss_increases(self, plan: Plan) -> None:
        """Estimate each group's contribution to the output loss, as the loss gradient times its weight change.

        One backward pass ranks all groups, and accounts for errors that accumulate or cancel in later layers.
        """
        pruned_values: dict[str, Tensor] = {}
        for group in self.groups:
            assert group.sparse_snapshot is not None
            pruned_values |= group.sparse_snapshot.tensors
            for name in group.sparse_snapshot.transforms:
                layer = self.model.get_submodule(name.rpartition(".")[0])
                pruned_values[name] = layer.compute_dense_weight().detach()  # type: ignore[operator]
        self.restore_dense_weights()
        groups_by_parameter = {
            self.model.get_parameter(name): (group, name)
            for group in self.groups
            for name in group.dense_snapshot.tensors
        }

        pruned_data = {parameter: pruned_values[name] for parameter, (_, name) in groups_by_parameter.items()}

        def accumulate_loss_increase(parameter: Any) -> None:
            group, name = groups_by_parameter[parameter]
            change = parameter.detach() - group.dense_snapshot.tensors[name].to(parameter.device)
            group.loss_increase += float((change.float() * parameter.grad).sum().nan_to_num(0.0))
            parameter.grad = None

        samples, run, autocast = self.calibration.samples, self.calibration.run, create_autocast(self.model)
        with (
            self.calibration.enter_eval_mode(),
            restrict_gradients(self.model, groups_by_parameter),
            contextlib.ExitStack() as hooks,
        ):
            for parameter in groups_by_parameter:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(accumulate_loss_increase))
            for _, call in select_evenly(samples, max(_MIN_SAMPLE_COUNT, len(samples) // 2)):
                with autocast:
                    expected = compute_model_output(self.model, run, call)
                with _swap_parameter_data(pruned_data), torch.enable_grad():
                    with autocast:
                        actual = compute_model_output(self.model, run, call)
                    if actual.values.requires_grad:
                        comparison = OutputComparison.from_outputs(
                            actual.values, expected.values, None, is_logits=actual.is_logits
                        )
                        comparison.compute_surrogate_loss().backward()
        is_measured = any(group.loss_increase for group in self.groups)
        for group in self.groups:
            layer_error_sum = sum(plan[name].stats.output_error or 0.0 for name in group.names)
            group.loss_increase = max(0.0, group.loss_increase) if is_measured else layer_error_sum


@contextlib.contextmanager
def _swap_parameter_data(values: Mapping[nn.Parameter, Tensor]) -> Iterator[None]:
    """Temporarily set the data of each parameter in ``values`` to the corresponding tensor."""
    original_data = {parameter: parameter.data for parameter in values}
    try:
        for parameter, tensor in values.items():
            parameter.data = tensor.to(parameter.device)
        yield
    finally:
        for parameter, tensor in original_data.items():
            parameter.data = tensor


def _group_weights(target: SequentialTarget, job: PruningJob) -> list[list[str]]:
    """Return the weight groups of ``target``: one for all jointly tuned weights, and one for each other weight."""
    tuned_names = [name for stage in job.get_tuned_stages(target) for name in stage]
    return [[name] for name in target.weight_names if name not in tuned_names] + ([tuned_names] if tuned_names else [])
