"""Plan resolution, shared by all public functions."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping

from torch import nn

from astra_fx.kernels.constraints import check_gpu_shape_support
from astra_fx.model.plan import Plan, WeightPlan, get_parameter_refs, get_plan, get_sparse_names
from astra_fx.model.weight_access import get_weight_values
from astra_fx.passes.head_detection import HEAD_ROLE
from astra_fx.planning.rules import WeightAnalysis, infer_axes
from astra_fx.planning.selection import Selection
from astra_fx.planning.weight_analysis import analyze_weights
from astra_fx.sparsity.layouts import IncompatibleShapeError, Layout
from astra_fx.sparsity.patterns import Pattern, is_likely_sparse

NO_ZEROS = "has no zeros"
_MIN_INPUT_CHANNELS = 4
"""A convolution with fewer input channels is a stem: its input is the raw image."""


def get_existing_plan(model: nn.Module, selection: Selection) -> Plan | None:
    """Return the plan of ``model`` if it has sparse weights and ``selection`` is the default, and None otherwise."""
    existing_plan = get_plan(model)
    return existing_plan if selection.is_default and get_sparse_names(existing_plan) else None


def merge_plans(model: nn.Module, selection: Selection, plan: Plan, pruned_names: Collection[str] = ()) -> Plan:
    """Return ``plan``, extended by the sparse weights of the existing plan of ``model`` that it leaves dense.

    A weight that ``selection`` explicitly keeps dense is omitted, unless it is in ``pruned_names``.
    """
    refs_by_name, merged = get_parameter_refs(model), dict(plan)
    used_pools = {weight_plan.layout.pool for weight_plan in plan.values() if weight_plan.layout}
    for name, weight_plan in get_plan(model).items():
        if weight_plan.layout is None or (name in plan and plan[name].layout):
            continue
        if name in pruned_names or not selection.is_explicitly_dense([ref.name for ref in refs_by_name[name]]):
            pool = weight_plan.layout.pool
            while pool and pool in used_pools:  # An existing pool must stay separate from a new one of the same name.
                pool += "'"
            merged[name] = dataclasses.replace(weight_plan, layout=dataclasses.replace(weight_plan.layout, pool=pool))
    return merged


def resolve_plan(
    model: nn.Module, selection: Selection, analyses: Mapping[str, WeightAnalysis], *, from_zeros: bool = False
) -> Plan:
    """Return a plan with an entry for each of ``analyses``. ``model`` is not modified.

    With ``from_zeros``, exactly the weights that already appear sparse get their pattern, regardless of their
    role.
    """
    refs_by_name = get_parameter_refs(model)
    analyses = _fill_missing_axes(model, analyses) if from_zeros else _apply_default_skips(analyses)
    plan: Plan = {}
    global_layouts: dict[Pattern, dict[str, Layout]] = {}
    for name in {**analyses, **selection.layouts}:
        analysis = analyses.get(name, WeightAnalysis(None))
        if name in selection.layouts:
            plan[name] = _create_sparse_weight_plan(analysis, selection.layouts[name])
            continue
        choice = _select_pattern([ref.name for ref in refs_by_name[name]], analysis, selection, from_zeros)
        if from_zeros and isinstance(choice, Pattern) and not is_likely_sparse(get_weight_values(model, name), choice):
            choice = NO_ZEROS
        plan[name] = _create_weight_plan(analysis, choice)
        if isinstance(choice, Pattern) and choice.scope == "global" and (layout := plan[name].layout):
            global_layouts.setdefault(choice, {})[name] = layout
    for pattern, layouts in global_layouts.items():
        for name, layout in zip(layouts, pattern.pool_layouts(list(layouts.values()), pattern.name), strict=True):
            plan[name] = dataclasses.replace(plan[name], layout=layout)
    for name, weight_plan in get_plan(model).items():
        if name in plan:
            plan[name] = plan[name].with_stats(weight_plan.stats.get_structural_stats())
    return plan


def _fill_missing_axes(model: nn.Module, analyses: Mapping[str, WeightAnalysis]) -> dict[str, WeightAnalysis]:
    inferred_axes = infer_axes(model)
    return {
        name: dataclasses.replace(analysis, axes=analysis.axes or inferred_axes[name])
        for name, analysis in analyses.items()
    }


def _apply_default_skips(analyses: Mapping[str, WeightAnalysis]) -> dict[str, WeightAnalysis]:
    """Skip stem convolutions by default, and do not skip the head if it is the model's only layer."""
    is_only_layer = sum(analysis.axes is not None for analysis in analyses.values()) == 1
    adjusted = {}
    for name, analysis in analyses.items():
        role, axes = analysis.role, analysis.axes
        if axes and axes.is_conv and (channels := axes.shape[1] * axes.groups) < _MIN_INPUT_CHANNELS:
            role = f"stem convolution, with {channels} {'input' if channels == 1 else 'inputs'}"
        elif is_only_layer and role == HEAD_ROLE:
            role = None
        adjusted[name] = dataclasses.replace(analysis, role=role)
    return adjusted


def _select_pattern(
    aliases: list[str], analysis: WeightAnalysis, selection: Selection, ignore_role: bool
) -> Pattern | str:
    """Return the pattern of the weight with the names ``aliases``, or the reason why it is skipped."""
    if reason := selection.get_rejection_reason(aliases):
        return reason
    if analysis.axes is None:
        return analysis.role or "unknown"
    if not ignore_role:
        if analysis.role and not selection.is_selected_by_name(aliases):
            return analysis.role
        if analysis.axes.is_conv and analysis.axes.groups > 1 and analysis.axes.shape[1] == 1:
            return "depthwise convolution"
    return selection.get_pattern(aliases) or "no pattern selects it"


def _create_weight_plan(analysis: WeightAnalysis, choice: Pattern | str) -> WeightPlan:
    if isinstance(choice, Pattern) and analysis.axes:
        try:
            return _create_sparse_weight_plan(analysis, choice.to_layout(analysis.axes))
        except IncompatibleShapeError as reason:
            choice = str(reason)
    return WeightPlan(analysis.axes, skip_reason=str(choice), shared_input_id=analysis.shared_input_id)


def _create_sparse_weight_plan(analysis: WeightAnalysis, layout: Layout) -> WeightPlan:
    notes = [analysis.note]
    if analysis.axes and (layout.kappa, layout.group_size) == (2, 4):
        notes.append(check_gpu_shape_support(analysis.axes))
    return WeightPlan(analysis.axes, layout, shared_input_id=analysis.shared_input_id, notes=tuple(filter(None, notes)))


def check_plan_not_empty(plan: Plan) -> None:
    """Raise ValueError, listing the skip reasons, if ``plan`` has no sparse weight."""
    if not any(weight_plan.layout for weight_plan in plan.values()):
        reasons = "".join(f"\n  {name}: {weight_plan.skip_reason}" for name, weight_plan in list(plan.items())[:10])
        raise ValueError(
            "no weight is selected. A layer that is skipped by default can be named in include."
            + (reasons or " The model has no weight matrix, or is quantized.")
        )


def get_completed_plan(model: nn.Module) -> Plan:
    """Return the plan of ``model``. Entries for unlisted weights, such as new layers', are inferred from values."""
    plan = get_plan(model)
    pattern_counts = collections.Counter(
        weight_plan.layout.name
        for weight_plan in plan.values()
        if weight_plan.layout and weight_plan.layout.pattern_type != "spec"
    )
    unplanned = (
        {name: analysis for name, analysis in analyze_weights(model).items() if name not in plan}
        if pattern_counts
        else {}
    )
    if not unplanned:
        return plan
    [(most_common_pattern, _)] = pattern_counts.most_common(1)
    inferred_plan = resolve_plan(
        model, Selection.from_arguments(model, most_common_pattern, None, None), unplanned, from_zeros=True
    )
    return plan | {
        name: weight_plan
        for name, weight_plan in inferred_plan.items()
        if not (weight_plan.layout and weight_plan.layout.pool)
    }
