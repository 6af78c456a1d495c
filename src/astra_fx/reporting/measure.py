"""`report`: measuring the current state of a model's weights."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.model.plan import Plan, WeightPlan, get_trace_status, group_by_pool, unwrap_model
from astra_fx.model.rotated import Rotated, get_layers_by_core_name
from astra_fx.model.weight_access import get_weight_values
from astra_fx.planning.resolve import get_completed_plan
from astra_fx.planning.weight_analysis import analyze_weights
from astra_fx.reporting.reports import Report, Row
from astra_fx.runtime.sparse_module import get_searches, get_searches_by_name, get_step_callbacks
from astra_fx.sparsity.counting import count_nonzeros, is_finite
from astra_fx.sparsity.layouts import Layout
from astra_fx.sparsity.scopes import compute_support, find_converged_scopes, is_within_kappa

_STALE_QPARAMS_NOTE = "float again: it has changed since quantize"


def report(model: nn.Module) -> Report:
    """Measure each weight: its pattern, sparsity and convergence, or why it is dense.

    Args:
        model: Any module, with or without a plan. If it is sharded, every rank must make the call.

    Returns:
        A `Report`, which prints as a table.

    Raises:
        ValueError: If a weight is on the meta device.

    Example:
        >>> import torch, astra_fx
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> _ = astra_fx.prune(model, [x])
        >>> astra_fx.report(model)["2.weight"].skipped
        'output head'
    """
    model = unwrap_model(model)
    for callback in get_step_callbacks(model):
        callback.run_deferred_work()
    default_plan = {
        name: WeightPlan(analysis.axes, skip_reason="has no plan") for name, analysis in analyze_weights(model).items()
    }
    for search in get_searches(model):
        search.restart_if_modified()
    return build_report(model, default_plan | get_completed_plan(model))


def build_report(model: nn.Module, plan: Plan) -> Report:
    """Return a report with one row for each weight of ``model`` in ``plan``."""
    searches_by_name = get_searches_by_name(model)
    stats_by_search = {search: search.get_stats() for search in dict.fromkeys(searches_by_name.values())}
    nonzero_counts: dict[str, int] = {}
    converged_fractions: dict[str, float] = {}
    for pool in group_by_pool(plan):
        converged_fractions |= dict.fromkeys(pool, _compute_converged_fraction(model, pool, nonzero_counts))
    rows, rotated_layers = [], get_layers_by_core_name(model)
    for name, weight_plan in plan.items():
        search, weight = searches_by_name.get(name), model.get_parameter(name)
        stats = (weight_plan.with_stats(stats_by_search[search]) if search else weight_plan).stats
        if name not in nonzero_counts:
            nonzero_counts[name] = count_nonzeros(get_weight_values(model, name))
        qparams, axes = weight_plan.qparams, weight_plan.axes
        is_exact = bool(qparams and axes and qparams.quantize_exact(get_weight_values(model, name), axes) is not None)
        is_float8 = qparams is not None and qparams.dtype_name == "float8"
        optional_notes = [
            f"shrunk from {'x'.join(map(str, stats.original_shape))}" if stats.original_shape else None,
            stats.calibration_fallback,
            stats.rotation_skip_reason,
            stats.float_fallback_reason,
            _STALE_QPARAMS_NOTE if qparams and not is_exact else None,
            stats.dense_fallback_reason,
            *(weight.list_notes() if isinstance(weight, PackedTensor) else ()),
        ]
        row = Row(
            name,
            tuple(weight.shape),
            sparsity=1 - nonzero_counts[name] / max(1, weight.numel()),
            pattern=weight_plan.layout.name if weight_plan.layout else None,
            skipped=weight_plan.skip_reason,
            start=stats.start_mode,
            phase=search.phase if search else None,
            converged=converged_fractions.get(name),
            lam=_drop_non_finite(stats.lam),
            certificate={key: _drop_non_finite(value) for key, value in (stats.certificate or {}).items()} or None,
            error=_drop_non_finite(stats.output_error),
            kernel=weight.kernel_name if isinstance(weight, PackedTensor) else None,
            int8=is_exact and not is_float8,
            int8_error=_drop_non_finite(stats.int8_error),
            float8=is_exact and is_float8,
            float8_error=_drop_non_finite(stats.float8_error),
            speedup=stats.speedup,
            rotation=rotated_layers[name].transform.shape[1] if name in rotated_layers else None,
            notes=(*weight_plan.notes, *filter(None, optional_notes)),
            history=[list(map(_drop_non_finite, sample)) for sample in stats.history or ()],
        )
        rows.append(row)
    summary = {"rotations": _summarize_rotations(rotated_layers, plan)} if rotated_layers else {}
    return Report(rows, get_trace_status(model) or "by module types, with no batch traced", summary)


def _summarize_rotations(layers: dict[str, Rotated], plan: Plan) -> dict[str, Any]:
    """Return the cost of the transforms of ``layers``: one multiplication per element and token, and the time.

    The time is None until `accelerate` has measured it.
    """
    transform_numel = sum(transform.numel() for transform in {layer.transform for layer in layers.values()})
    core_numels = {name: layer.core.weight.numel() for name, layer in layers.items()}
    overheads = {
        name: overhead
        for name in layers.keys() & plan.keys()
        if (overhead := plan[name].stats.rotation_overhead) is not None
    }
    weighted_sum = sum(overhead * core_numels[name] for name, overhead in overheads.items())
    mean_overhead = weighted_sum / sum(core_numels[name] for name in overheads) if overheads else None
    return {"weights": transform_numel, "share": transform_numel / sum(core_numels.values()), "time": mean_overhead}


def _compute_converged_fraction(model: nn.Module, pool: dict[str, Layout], nonzero_counts: dict[str, int]) -> float:
    """Return the fraction of the scopes of ``pool`` that are within kappa or have converged.

    Each weight's nonzero count is also written to ``nonzero_counts``, which saves a pass over its memory.
    """

    def compute_nonzero_mask(name: str) -> Tensor:
        weight = get_weight_values(model, name)
        mask = weight.bool()
        nonzero_counts[name] = count_nonzeros(mask)
        return mask if is_finite(weight) else torch.ones_like(mask)  # A NaN must not count as converged.

    layouts = list(pool.values())
    if is_within_kappa(layouts, map(compute_nonzero_mask, pool)):
        return 1.0
    weights = [get_weight_values(model, name) for name in pool]
    masks = compute_support(layouts, [weight.abs() for weight in weights])
    return float(find_converged_scopes(layouts, weights, masks).double().mean())


def _drop_non_finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
