"""Each layer's candidates, with their measured time and error, and the models that are built from them."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import collect_tensors, get_device
from astra_fx.calibration.context import Calibration
from astra_fx.calibration.observer import Observation
from astra_fx.compression.frontier import Allocation, merge_allocations
from astra_fx.compression.kernel_timing import DENSE, measure_attention_seconds, measure_layer_seconds
from astra_fx.compression.layer_statistics import collect_layer_statistics
from astra_fx.compression.narrowing import NarrowedProjection, NeuronSelector, narrow_sublayers
from astra_fx.compression.sublayers import Sublayer, find_sublayers
from astra_fx.inference.autotune import TensorSpec
from astra_fx.model.architectures import is_standard_layer
from astra_fx.model.plan import WeightPlan, get_plan, get_sparse_names, set_plan, set_trace_status
from astra_fx.model.weight_stats import WeightStats
from astra_fx.oneshot.layer import Solver, to_dtype
from astra_fx.oneshot.resume_cache import ResumeCache
from astra_fx.oneshot.solvers.admm import AdmmSolver
from astra_fx.oneshot.solvers.problem import Problem
from astra_fx.passes.capture import CapturedGraph
from astra_fx.passes.linear_subclass import is_equivalent_to_linear
from astra_fx.passes.matmuls import find_matmuls
from astra_fx.planning.resolve import check_plan_not_empty, resolve_plan
from astra_fx.planning.selection import Selection
from astra_fx.planning.weight_analysis import analyze_weights
from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.patterns import Pattern

_ESTIMATION_SOLVER = AdmmSolver(iterations=5, refit_steps=1)
"""A third of the default's cost, which is accurate enough to compare candidates."""
_NARROWING_DAMPING_RATIO = 0.3
"""Selecting whole neurons has fewer degrees of freedom than selecting weights, so it needs less damping."""
_DENSE_REASON = "left dense by pattern='auto'"


class CandidateTable:
    """The statistics of a dense model, which are collected once and serve every trial.

    Construct and use it under `Calibration.enter_eval_mode`. It holds the Hessians of all selected layers.
    """

    def __init__(self, calibration: Calibration, captured: CapturedGraph, selection: Selection) -> None:
        self.calibration, self.model = calibration, calibration.model
        self.previous_solutions: dict[Any, Tensor] = {}
        """Those of the last pruned model, with which the next trial shares many layers."""
        self.plan = resolve_plan(self.model, selection, analyze_weights(self.model, captured))
        check_plan_not_empty(self.plan)
        self.axes = {
            name: axes
            for name in get_sparse_names(self.plan)
            if (axes := self.plan[name].axes) and axes.groups == 1 and name.rpartition(".")[2] == "weight"
            if is_standard_layer(self._get_layer(name)) or is_equivalent_to_linear(self._get_layer(name), axes)
        }
        positions = {use.name: index for index, use in enumerate(find_matmuls(captured))}
        input_ids = {name: self._get_input_id(name) for name in sorted(self.axes, key=lambda n: positions.get(n, -1))}
        self.statistics, self.gradient_rows = collect_layer_statistics(calibration, self.axes, input_ids)
        self.axes = {name: axes for name, axes in self.axes.items() if name in self.gradient_rows}
        if not self.axes:
            raise ValueError(
                "pattern='auto' requires a selected linear layer or ungrouped convolution that the model's output is "
                "differentiable in, got none. Does forward return the output, without no_grad or detach?"
            )
        self.sublayers = find_sublayers(calibration, captured, self.axes)
        self.selectors = {
            sublayer: NeuronSelector(
                self._get_matrix(self.model, sublayer.output_name),
                self.statistics[sublayer.output_name].gram[0],
                self.statistics[sublayer.output_name].mean if sublayer.bias_name else None,
                _NARROWING_DAMPING_RATIO * self.statistics[sublayer.output_name].compute_damping(),
                self.gradient_rows[sublayer.output_name].compute_sensitivity(),
                sublayer.unit_size,
            )
            for sublayer in self.sublayers
        }

    def _get_layer(self, name: str) -> nn.Module:
        return self.model.get_submodule(name.rpartition(".")[0])

    def _get_input_id(self, name: str) -> str:
        return self.plan[name].shared_input_id or name

    def _get_axes(self, model: nn.Module, name: str) -> Axes:
        return dataclasses.replace(self.axes[name], shape=tuple(model.get_parameter(name).shape))

    def _get_matrix(self, model: nn.Module, name: str) -> Tensor:
        return self._get_axes(model, name).to_matrices(model.get_parameter(name).detach())[0].float()

    def _record_input_specs(self) -> dict[str, list[TensorSpec]]:
        """Return the input of each call of each layer, for the largest sample."""
        specs: dict[str, list[TensorSpec]] = {name: [] for name in self.axes}
        samples = self.calibration.samples
        largest = max(samples, key=lambda sample: sum(map(Tensor.numel, collect_tensors(sample.call))))

        def record_input(observation: Observation) -> None:
            inputs = observation.inputs
            specs[observation.name].append(TensorSpec(tuple(inputs.shape), inputs.stride(), inputs.dtype))

        dataclasses.replace(self.calibration, samples=[largest], recorded=None).observe_matmuls(
            {name: (self.model.get_parameter(name), axes) for name, axes in self.axes.items()}, record_input
        )
        return specs

    def measure_candidates(self, cache: ResumeCache | None, *, is_int8: bool) -> list[list[Allocation]]:
        """Return the candidates of each sublayer and of each other set of layers with one input, the dense one first.

        Layers with one input get one pattern, so that their kernels can be fused. Measurements are kept in ``cache``.
        """
        input_specs = self._record_input_specs()
        entry = cache.read_entry("measurements") if cache else None
        measurements: dict[str, Any] = entry.metadata if entry else {}

        def get_measurement(key: Any, measure: Callable[[], Any]) -> Any:
            if repr(key) not in measurements:
                measurements[repr(key)] = measure()
            return measurements[repr(key)]

        def get_seconds(name: str, sublayer: Sublayer | None, width: int) -> dict[str, float]:
            if not input_specs[name]:  # This sample takes another branch.
                return {DENSE: 0.0}
            axes, spec, layer = self.axes[name], input_specs[name][0], self._get_layer(name)
            if sublayer:
                dim = dict(sublayer.members)[name]
                axes = dataclasses.replace(axes, shape=(*axes.shape[:dim], width, *axes.shape[dim + 1 :]))
            if not axes.is_conv:
                in_features = axes.shape[axes.reduce_dim]
                spec = TensorSpec((torch.Size(spec.shape[:-1]).numel(), in_features), (in_features, 1), spec.dtype)
            seconds = get_measurement(
                (repr(layer), axes, spec), lambda: measure_layer_seconds(layer, axes, spec, is_int8=is_int8)
            )
            return {pattern: value * len(input_specs[name]) for pattern, value in seconds.items()}

        def get_attention_seconds(sublayer: Sublayer) -> float:
            if not (block := sublayer.attention) or not input_specs[block.query.name]:
                return 0.0
            row_count = torch.Size(input_specs[block.query.name][0].shape[:-1]).numel()
            key = row_count, [node.meta["val"].shape for node in block.node.all_input_nodes]
            return get_measurement(key, lambda: measure_attention_seconds(block, row_count, get_device(self.model)))

        def get_pattern_error(name: str, pattern: str) -> float:
            return get_measurement((name, pattern), lambda: self._estimate_pattern_error(name, pattern))

        def list_pattern_candidates(
            names: list[str], sublayer: Sublayer | None = None, width: int = 0
        ) -> Iterator[Allocation]:
            seconds = [get_seconds(name, sublayer, width) for name in names]
            yield Allocation(sum(entry[DENSE] for entry in seconds), 0.0)
            for pattern in seconds[0]:
                is_supported = pattern != DENSE and all(pattern in entry for entry in seconds)
                if is_supported and not any(self._is_ragged(name, pattern) for name in names):
                    error = sum(get_pattern_error(name, pattern) for name in names)
                    yield Allocation(sum(entry[pattern] for entry in seconds), error, dict.fromkeys(names, pattern))

        def list_sublayer_candidates(sublayer: Sublayer) -> Iterator[Allocation]:
            groups = self._group_by_input([name for name, _ in sublayer.members if name in self.axes])
            for width in sublayer.list_widths():
                narrowing = Allocation(get_attention_seconds(sublayer) * width / sublayer.width, 0.0)
                if width < sublayer.width:
                    estimate_error = functools.partial(self._estimate_width_error, sublayer, width)
                    error = get_measurement((sublayer.output_name, width), estimate_error)
                    narrowing = Allocation(narrowing.seconds, error, widths={sublayer.output_name: width})
                for choices in itertools.product(
                    *(list_pattern_candidates(names, sublayer, width) for names in groups)
                ):
                    yield merge_allocations([narrowing, *choices])

        sublayer_names = {name for sublayer in self.sublayers for name, _ in sublayer.members}
        other_groups = self._group_by_input([name for name in self.axes if name not in sublayer_names])
        candidate_lists = []
        for candidates in (*map(list_sublayer_candidates, self.sublayers), *map(list_pattern_candidates, other_groups)):
            candidate_lists.append(list(candidates))
            if cache:
                cache.write_entry("measurements", {}, measurements)
        return candidate_lists

    def _is_ragged(self, name: str, pattern: str) -> bool:
        """Return whether ``pattern`` does not tile the full-width weight, on which its error is measured."""
        axes = self.axes[name]
        return bool(axes.shape[axes.reduce_dim] % int(Pattern.parse(pattern).scope))

    def _group_by_input(self, names: Sequence[str]) -> list[list[str]]:
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(self._get_input_id(name), []).append(name)
        return list(groups.values())

    def _create_problem(self, model: nn.Module, name: str, pattern: str, indices: Tensor | None = None) -> Problem:
        statistics, axes = self.statistics[name], self._get_axes(model, name)
        return Problem(
            self._get_matrix(model, name)[None],
            statistics.gram if indices is None else statistics.gram[:, indices][:, :, indices],
            axes,
            Pattern.parse(pattern).to_layout(axes),
            damping=statistics.compute_damping(),
            damping_floor=statistics.get_damping_floor(),
        )

    def _estimate_pattern_error(self, name: str, pattern: str) -> float:
        problem = self._create_problem(self.model, name, pattern)
        return self.gradient_rows[name].estimate_error((_ESTIMATION_SOLVER(problem) - problem.weight)[0])

    def _estimate_width_error(self, sublayer: Sublayer, width: int) -> float:
        selector = self.selectors[sublayer]
        projection = selector.refit_projection(width)
        change = selector.matrix.neg().index_add_(1, projection.indices, projection.matrix)
        return self.gradient_rows[sublayer.output_name].estimate_error(change, projection.bias_change)

    def create_narrowed_model(self, allocation: Allocation) -> tuple[nn.Module, dict[Sublayer, NarrowedProjection]]:
        """Return a dense copy of the model with the widths of ``allocation``, and its output projections."""
        model = copy.deepcopy(self.model)
        dense_plan = {
            name: dataclasses.replace(entry, layout=None, skip_reason=entry.skip_reason or _DENSE_REASON, notes=())
            for name, entry in self.plan.items()
        }
        set_plan(model, dense_plan)
        set_trace_status(model, "traced")
        projections = {
            sublayer: selector.refit_projection(allocation.widths[sublayer.output_name])
            for sublayer, selector in self.selectors.items()
            if sublayer.output_name in allocation.widths
        }
        narrow_sublayers(model, projections)
        return model, projections

    def create_pruned_model(self, allocation: Allocation, solve: Solver | None = None) -> nn.Module:
        """Return a copy of the model with ``allocation``, solved from the stored statistics without a forward pass.

        With ``solve``, each layer's error is weighted by its effect on the output. Without it, the solution is about
        ten times cheaper.
        """
        model, projections = self.create_narrowed_model(allocation)
        indices = {
            name: projection.indices for sublayer, projection in projections.items() for name, _ in sublayer.members
        }
        plan, solutions = get_plan(model), {}
        for name, pattern in allocation.patterns.items():
            weight, is_output_projection = model.get_parameter(name), name in allocation.widths
            problem = self._create_problem(model, name, pattern, indices[name] if is_output_projection else None)
            key = name, pattern, weight.shape, solve
            if key in self.previous_solutions:
                solution = self.previous_solutions[key]
            elif solve is None:
                solution = _ESTIMATION_SOLVER(problem)
            else:
                output_indices = None if is_output_projection else indices.get(name)
                sensitivity = self.gradient_rows[name].compute_validated_sensitivity(output_indices)
                solution = solve(
                    dataclasses.replace(problem, sensitivity=None if sensitivity is None else sensitivity[None])
                )
            solutions[key] = solution
            stats = WeightStats(
                output_error=problem.compute_relative_error(solution),
                calibration_fallback=self.statistics[name].get_fallback_reason(),
            )
            weight.detach().copy_(to_dtype(problem.axes.from_matrices(solution), weight.dtype))
            plan[name] = WeightPlan(
                problem.axes, problem.layout, shared_input_id=self.plan[name].shared_input_id, stats=plan[name].stats
            ).with_stats(stats)
        self.previous_solutions = solutions
        set_plan(model, plan)
        return model
