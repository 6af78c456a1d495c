"""Pruning of one sequential target, from its call arguments in the pruned and in the dense model."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from astra_fx._utils.model_calls import CallArgs, collect_tensors, move_to_device, restrict_gradients
from astra_fx.calibration.compute_dtype import create_autocast
from astra_fx.calibration.context import Sample
from astra_fx.calibration.hessian import HessianAccumulator
from astra_fx.calibration.observer import MatmulObserver, Observation, StopForward
from astra_fx.calibration.output_error import get_float_tensors
from astra_fx.calibration.sensitivity import compute_output_sensitivities
from astra_fx.calibration.suspended_forward import annotate_errors
from astra_fx.model.architectures import is_kv_cache, is_standard_layer
from astra_fx.model.parametrization import get_magnitude_name, rescale_magnitude
from astra_fx.model.plan import Plan
from astra_fx.model.rotated import Rotated, get_transforms, resolve_parameter_name
from astra_fx.model.weight_stats import WeightStats
from astra_fx.oneshot.allocation import Allocation
from astra_fx.oneshot.block_reconstruction import reconstruct_block
from astra_fx.oneshot.layer import Solver, to_dtype
from astra_fx.oneshot.masked_adam import TrainableParameters
from astra_fx.oneshot.rotation import RotationPlan
from astra_fx.oneshot.solvers.admm import refit_on_support
from astra_fx.oneshot.solvers.problem import Problem
from astra_fx.oneshot.solvers.rotation import learn_transform
from astra_fx.passes.partition import SequentialTarget
from astra_fx.runtime.sparse_module import SparseModule
from astra_fx.sparsity.block_diagonal import multiply_block_diagonal
from astra_fx.sparsity.counting import is_finite
from astra_fx.sparsity.layouts import Axes

SENSITIVITY_CALL_COUNT = 8


class Objective(enum.Enum):
    """The output whose error each weight's solver minimizes."""

    LAYER = enum.auto()
    """The layer's output, from a single pass over the target, as in the published baselines."""
    TARGET = enum.auto()
    """The target's output: solved by stage, weighted by sensitivity, and corrected for earlier errors."""


@dataclass(frozen=True, kw_only=True)
class PruningJob:
    """The plan and the solver settings that apply to every sequential target."""

    model: nn.Module
    plan: Plan
    solve: Solver
    objective: Objective
    correction: float
    """Fraction of the pruned model's deviation from the dense model that each weight compensates."""
    tune_epochs: int = 0
    """Epochs of block reconstruction, for targets with several post-attention stages."""
    allocation: Allocation = field(default_factory=Allocation)
    rotations: RotationPlan = field(default_factory=RotationPlan)
    tunes_affine_parameters: bool = False
    """Whether reconstruction also trains the tuned layers' biases, and the norms that follow those layers."""

    @property
    def is_staged(self) -> bool:
        """Whether statistics are collected again after each stage of a target."""
        return self.objective is Objective.TARGET

    def get_tuned_stages(self, target: SequentialTarget) -> list[list[str]]:
        """Return the stages of ``target`` that block reconstruction tunes jointly."""
        stages = target.post_attention_stages
        return stages if self.is_staged and self.tune_epochs and len(stages) > 1 else []


class TargetPruner:
    """Prunes ``target``, whose module must be on ``device``. Activations are stored on ``offload_device``."""

    def __init__(
        self, job: PruningJob, target: SequentialTarget, device: torch.device, offload_device: torch.device
    ) -> None:
        self.job, self.target, self.device, self.offload_device = job, target, device, offload_device
        self.module = job.model.get_submodule(target.path)
        self.autocast = create_autocast(self.module)
        self.weights = {name: job.model.get_parameter(name) for name in target.weight_names}
        """Keyed by the parameter names before any rotation."""
        self.layers = {name: job.model.get_submodule(name.rpartition(".")[0]) for name in target.weight_names}
        self.dense_activations: dict[tuple[int, str], Tensor] = {}
        """By sample index and weight name: the dense model's input, or its stream after the residual addition."""
        self.dense_outputs: dict[int, Tensor] = {}
        self.tuned_stages = job.get_tuned_stages(target)
        self.representatives: dict[str, str] = {}
        """For each weight, the first weight with the same input. Statistics are collected once, under that name."""
        for stage in target.stages:
            first_by_input: dict[str, str] = {}
            for name in stage:
                input_id = None if name in target.residual_weights else job.plan[name].shared_input_id
                self.representatives[name] = first_by_input.setdefault(input_id, name) if input_id else name

    def run_target(self, call: CallArgs) -> Any:
        """Return the target's output for ``call``. As in a normal forward pass, the arguments may be mutated."""
        args, kwargs = call if self.offload_device == self.device else move_to_device(call, self.device)
        with self.autocast:
            output = self.module.forward(*args, **kwargs)
        if all(parameter.dtype == torch.float32 for parameter in self.module.parameters()):
            output = tree_map_only(
                Tensor, lambda tensor: tensor.float() if tensor.dtype == torch.bfloat16 else tensor, output
            )
        return move_to_device(output, self.offload_device)

    def _compute_first_output(self, call: CallArgs) -> Tensor:
        """Run the target under autocast on a copy of ``call``, and return its first floating-point output."""
        args, kwargs = tree_map_only(is_kv_cache, copy.deepcopy, move_to_device(call, self.device, copy=True))
        with self.autocast:
            return get_float_tensors(self.module.forward(*args, **kwargs))[0]

    def _get_axes(self, name: str) -> Axes:
        axes = self.job.plan[name].axes
        assert axes is not None
        return axes

    def _create_observer(
        self, names: Collection[str], on_matmul: Callable[[Observation], None], on_stream: Any, stop_early: bool
    ) -> MatmulObserver:
        weights = {name: (self.weights[name], self._get_axes(name)) for name in names}
        residual_weights = self.target.residual_weights & set(names) if self.job.correction else ()
        stop_after = names if stop_early and self.target.row_aligned_weights >= set(names) else ()
        return MatmulObserver(
            weights, on_matmul, on_stream=on_stream, residual_weights=residual_weights, stop_after=stop_after
        )

    def run_dense(self, sample_index: int, call: CallArgs) -> Any:
        """Run a ``call`` of the dense model before pruning, and store its activations under ``sample_index``."""

        def store_activation(name: str, tensor: Tensor) -> None:
            self.dense_activations[sample_index, name] = tensor.to(self.offload_device, copy=True)

        def store_input(observation: Observation) -> None:
            if observation.name not in self.target.residual_weights:
                store_activation(observation.name, observation.inputs)

        names = self.target.row_aligned_weights & set(self.representatives.values())
        with self._create_observer(names, store_input, store_activation, stop_early=False):
            output = self.run_target(call)
        if self.tuned_stages:
            self.dense_outputs[sample_index] = get_float_tensors(output)[0].clone()
        return output

    def prune_weights(self, calls: Mapping[int, Sample]) -> dict[str, WeightStats]:
        """Prune the target's weights in place, and return their stats. ``calls`` has its arguments by sample index."""
        stats: dict[str, WeightStats] = {}
        expected_outputs: list[Tensor] = []
        for stage in self.target.stages if self.job.is_staged else [self.target.weight_names]:
            if stage in self.tuned_stages[:1]:
                expected_outputs = [
                    self._compute_expected_output(sample_index, self._compute_first_output(call), call)
                    for sample_index, (_, call) in calls.items()
                ]
            statistics = self._collect_statistics({self.representatives[name] for name in stage}, calls)
            sensitivities = self._compute_sensitivities(stage, [call for _, call in calls.values()])
            with torch.autocast(self.device.type, enabled=False):
                for names in self._group_by_transform(stage):
                    stats |= self._prune_group(names, statistics[self.representatives[names[0]]], sensitivities)
        if expected_outputs:
            self._tune_weights(
                [functools.partial(self._compute_first_output, call) for _, call in calls.values()], expected_outputs
            )
        return stats

    def _tune_weights(self, forwards: list[Callable[[], Tensor]], expected_outputs: list[Tensor]) -> None:
        names = [name for stage in self.tuned_stages for name in stage]
        affine_names = [
            affine_name
            for name in names
            if self.job.tunes_affine_parameters
            for affine_name in self.target.affine_parameters.get(name, ())
        ]
        trainable = TrainableParameters(
            sparse=[self.weights[name] for name in names],
            transforms=get_transforms(nn.ModuleList(self.layers[name] for name in names)),
            others=[
                self.job.model.get_parameter(resolve_parameter_name(self.job.model, affine_name))
                for affine_name in affine_names
            ],
        )
        with restrict_gradients(self.module, trainable):
            reconstruct_block(trainable, forwards, expected_outputs, self.job.tune_epochs)

    def _compute_expected_output(self, sample_index: int, output: Tensor, call: CallArgs) -> Tensor:
        """Interpolate ``output``, computed before the tuned stages are pruned, toward the dense model's output."""
        dense_output = self.dense_outputs.pop(sample_index, None)
        if dense_output is not None and dense_output.shape == output.shape:
            return output.to(dense_output).lerp(dense_output, self.job.correction)
        return output.to(collect_tensors(call)[0].device)

    def _collect_statistics(self, names: set[str], calls: Mapping[int, Sample]) -> dict[str, HessianAccumulator]:
        statistics = {name: HessianAccumulator(self._get_axes(name), self.device) for name in names}
        pending_observations: dict[str, Observation] = {}

        def pop_dense_activation(name: str) -> Tensor | None:
            return move_to_device(self.dense_activations.pop((sample_index, name), None), self.device)

        @torch.autocast(self.device.type, enabled=False)
        def on_matmul(observation: Observation) -> None:
            if (
                observation.name in self.target.residual_weights
                and (sample_index, observation.name) in self.dense_activations
            ):
                pending_observations[observation.name] = observation
            else:
                statistics[observation.name].add_observation(observation, pop_dense_activation(observation.name))

        @torch.autocast(self.device.type, enabled=False)
        def on_stream(name: str, stream: Tensor) -> None:
            if name in pending_observations and (dense_stream := pop_dense_activation(name)) is not None:
                statistics[name].add_residual(pending_observations.pop(name), stream, dense_stream)

        for sample_index, (batch, call) in calls.items():  # noqa: B007
            with (
                annotate_errors(batch, self.target.path),
                contextlib.suppress(StopForward),
                self._create_observer(names, on_matmul, on_stream, stop_early=True),
            ):
                self._compute_first_output(call)
        for accumulator in statistics.values():
            accumulator.finalize_statistics()
        return statistics

    def _compute_sensitivities(self, stage: list[str], calls: list[CallArgs]) -> dict[str, Tensor]:
        layers = {name: self.layers[name] for name in stage if name in self.target.attention_weights}
        layers = {
            name: layer
            for name, layer in layers.items()
            if (is_standard_layer(layer) or isinstance(layer, SparseModule))
            and not self._get_axes(name).is_conv
            and layer is not self.module
        }
        if not (layers and self.job.is_staged):
            return {}
        sampled_calls = calls[:: max(1, len(calls) // SENSITIVITY_CALL_COUNT)]
        return compute_output_sensitivities(
            self.module, layers, [functools.partial(self._compute_first_output, call) for call in sampled_calls]
        )

    def _group_by_transform(self, stage: list[str]) -> Iterable[list[str]]:
        groups: dict[Any, list[str]] = {}
        for name in stage:
            block_size, layout = self.job.rotations.block_sizes.get(name), self.job.plan[name].layout
            key = (self.representatives[name], block_size, layout.name) if block_size and layout else name
            groups.setdefault(key, []).append(name)
        return groups.values()

    def _create_problem(self, name: str, statistics: HessianAccumulator, sensitivity: Tensor | None) -> Problem:
        job, axes = self.job, self._get_axes(name)
        weight = axes.to_matrices(self.weights[name].detach()).to(torch.float32, copy=True)
        layout = job.allocation.layouts.get(name) or job.plan[name].layout
        assert layout is not None
        cross = statistics.cross if statistics.drift is None else weight @ statistics.drift
        return Problem(
            weight,
            statistics.gram,
            axes,
            layout,
            cross=cross if cross is None else job.correction * cross,
            sensitivity=sensitivity,
            damping=statistics.compute_damping(),
            damping_floor=statistics.get_damping_floor(),
        )

    def _prune_group(
        self, names: list[str], statistics: HessianAccumulator, sensitivities: Mapping[str, Tensor]
    ) -> dict[str, WeightStats]:
        """Prune ``names``: a single weight, or several weights that share a transform."""
        problems = {name: self._create_problem(name, statistics, sensitivities.get(name)) for name in names}
        transform, first_weight = None, self.weights[names[0]]
        if block_size := self.job.rotations.block_sizes.get(names[0]):
            transform_values = learn_transform(list(problems.values()), block_size)
            transform = nn.Parameter(transform_values.to(first_weight.dtype), requires_grad=False)
        stats = {}
        for name, problem in problems.items():
            solution = self._solve_problem(
                name, problem if transform is None else problem.apply_transform(transform.float())
            )
            self._write_weight(name, solution)
            if transform is not None:
                Rotated.convert_layer(self.layers[name], transform, self._get_axes(name).reduce_dim)
                solution = multiply_block_diagonal(solution, transform.float().mT)
            stats[name] = WeightStats(
                output_error=problem.compute_relative_error(solution),
                calibration_fallback=statistics.get_fallback_reason(),
                rotation_skip_reason=self.job.rotations.skip_reasons.get(name),
            )
        return stats

    def _solve_problem(self, name: str, problem: Problem) -> Tensor:
        if self.job.is_staged and problem.axes.is_conv:
            problem = problem.damp_along_weights()
        if name not in self.job.allocation.masks:
            return self.job.solve(problem)
        mask = problem.axes.to_matrices(self.job.allocation.masks[name].to(self.device))
        return refit_on_support(problem, mask) if self.job.is_staged else problem.weight.where(mask, 0.0)

    def _write_weight(self, name: str, matrices: Tensor) -> None:
        if not is_finite(matrices):
            raise ValueError(f"the solution for {name} holds a NaN or an infinity")
        weight = self.weights[name]
        values = to_dtype(self._get_axes(name).from_matrices(matrices), weight.dtype)
        if magnitude_name := get_magnitude_name(self.job.model, name):
            rescale_magnitude(self.job.model.get_parameter(magnitude_name), weight, values)
        weight.detach().copy_(values)
