"""`quantize`: selects the weights, collects activation statistics and applies 8-bit quantization."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx.calibration.batches import Forward
from astra_fx.calibration.context import Calibration
from astra_fx.export.packed_directory import enable_packed_saving
from astra_fx.kernels.packed_module import PackedModule
from astra_fx.model.lora import has_masked_adapters
from astra_fx.model.parametrization import get_parametrized_layer_path
from astra_fx.model.plan import Plan, WeightPlan, get_parameter_refs, set_plan, unwrap_model
from astra_fx.model.rotated import get_transforms
from astra_fx.model.weight_access import check_model_weights
from astra_fx.passes.head_detection import ROUTER_ROLE
from astra_fx.planning.rules import EMBEDDING, TIED_HEAD, WeightAnalysis
from astra_fx.planning.selection import Selection, Selectors
from astra_fx.planning.weight_analysis import analyze_weights
from astra_fx.quantization.activation_stats import ActivationStats
from astra_fx.quantization.error_bound import apply_within_error_bound
from astra_fx.quantization.smoothquant import choose_input_scales
from astra_fx.quantization.weight_quantization import (
    QuantizationResult,
    create_float_fallback,
    quantize_weight_only,
    quantize_with_activations,
)
from astra_fx.reporting.measure import build_report
from astra_fx.reporting.reports import Report
from astra_fx.runtime.sparse_module import detach_searches
from astra_fx.sparsity.counting import is_finite
from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.qparams import DTYPE_NAMES
from astra_fx.sparsity.scopes import NON_FINITE_MESSAGE
from astra_fx.verification.model import get_verified_plan

_MIN_HESSIAN_BUDGET_BYTES = 1 << 30


def quantize(
    model: nn.Module,
    data: Any,
    *,
    include: Selectors = None,
    exclude: Selectors = None,
    forward: Forward | None = None,
    dtype: torch.dtype = torch.int8,
) -> Report:
    """Fake-quantize the weights to 8 bits, preserving every zero. It is the only step after pruning that rounds.

    It covers the sparse layers, the dense layers and the embeddings. `accelerate`, `save` and `export_onnx` then use
    8 bits, while ``state_dict()`` keeps float tensors. A layer stays in float if rounding would change its output by
    over 10% of the norm. So do the most sensitive layers, until the model's outputs meet the same bound.

    Args:
        model: A sparse model. It is modified in place, and only after calibration has succeeded.
        data: Batches as for `prune`. They determine the activation ranges, so they should resemble inference inputs.
        include: Globs on module or parameter names. Only the layers that match are quantized.
        exclude: Globs for layers that stay in float.
        forward: How to call the model on a batch, as for `prune`.
        dtype: ``torch.int8``, or ``torch.float8_e4m3fn`` for a GPU. On a CPU and in ONNX, float8 weights run in float.

    Returns:
        The report, with each layer's error or the reason that it stays in float. Its ``summary`` has
        ``int8_output_error`` or ``float8_output_error``: the largest change of a model output, relative to its norm.

    Raises:
        ValueError: If the model is not sparse or is accelerated, nothing is selected, or a batch produces a NaN.

    Example:
        >>> import torch, astra_fx
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        >>> x = torch.randn(256, 32)
        >>> _ = astra_fx.prune(model, [x])
        >>> astra_fx.quantize(model, [x]).summary["int8_output_error"] < 0.02
        True
    """
    if dtype not in list(DTYPE_NAMES):
        raise ValueError(f"dtype: expected torch.int8 or torch.float8_e4m3fn, got {dtype!r}")
    model, dtype_name = unwrap_model(model), DTYPE_NAMES[dtype]
    plan = get_verified_plan(model, "quantize the model")
    check_model_weights(model, plan)
    if any(isinstance(module, PackedModule) for module in model.modules()) or has_masked_adapters(model):
        raise ValueError("quantize needs plain layers: merge any LoRA adapters before it, and accelerate after it")
    selection = Selection.from_arguments(model, None, include, exclude)
    calibration = Calibration.from_data(model, data, forward)
    analyses = analyze_weights(model, calibration.capture_graph())
    axes_by_name, results = _select_weights(model, selection, plan, analyses, dtype_name)
    with calibration.enter_eval_mode():
        for groups in _partition_into_passes(model, axes_by_name, analyses):
            results |= _quantize_groups(calibration, groups, axes_by_name, analyses, dtype)
        detach_searches(model)
        for transform in get_transforms(model):  # Rounded so that a checkpoint can store them in bfloat16.
            transform.copy_(transform.bfloat16())
        for name in results:
            entry = plan.get(name) or WeightPlan(analyses[name].axes, skip_reason=analyses[name].role or "has no plan")
            plan[name] = dataclasses.replace(entry, axes=axes_by_name.get(name, entry.axes))
        plan = _record_results(plan, results, dtype_name)
        fallback_results, error = apply_within_error_bound(calibration, plan, results, dtype_name)
        plan = _record_results(plan, fallback_results, dtype_name)
        set_plan(model, plan)
    enable_packed_saving(model)
    report = build_report(model, plan)
    return dataclasses.replace(report, summary={f"{dtype_name}_output_error": error, **report.summary})


def _record_results(plan: Plan, results: Mapping[str, QuantizationResult], dtype_name: str) -> Plan:
    updated_plan = dict(plan)
    for name, (error, qparams, _, reason) in results.items():
        merged_stats = dataclasses.replace(
            plan[name].stats,
            int8_error=error if dtype_name == "int8" else None,
            float8_error=error if dtype_name == "float8" else None,
            float_fallback_reason=reason,
        )
        updated_plan[name] = dataclasses.replace(plan[name], stats=merged_stats, qparams=qparams)
    return updated_plan


def _select_weights(
    model: nn.Module, selection: Selection, plan: Plan, analyses: Mapping[str, WeightAnalysis], dtype_name: str
) -> tuple[dict[str, Axes], dict[str, QuantizationResult]]:
    """Return the axes of the weights to quantize, and a float fallback for each selected but unsupported weight."""
    refs_by_name, axes_by_name, fallbacks = get_parameter_refs(model), {}, {}
    for name, analysis in analyses.items():
        weight, aliases = model.get_parameter(name), [ref.name for ref in refs_by_name[name]]
        axes = Axes(tuple(weight.shape), reduce_dim=1) if analysis.role == EMBEDDING else analysis.axes
        axes = plan[name].axes if name in plan and plan[name].layout else axes
        if axes is None or not weight.numel() or selection.get_rejection_reason(aliases):
            continue
        if axes.is_conv and dtype_name == "float8":
            fallbacks[name] = create_float_fallback("a convolution has no float8 kernel")
        elif axes.groups > 1:
            fallbacks[name] = create_float_fallback("a grouped convolution has no int8 kernel")
        elif axes.is_per_head or get_parametrized_layer_path(name) is not None:
            fallbacks[name] = create_float_fallback(f"no {dtype_name} kernel serves a weight in this form")
        elif analysis.role == ROUTER_ROLE and not selection.is_selected_by_name(aliases):
            fallbacks[name] = create_float_fallback("rounding would change a router's choices")
        elif not is_finite(weight):
            raise ValueError(f"{name} {NON_FINITE_MESSAGE}")
        else:
            axes_by_name[name] = axes
    if not axes_by_name:
        reasons = "".join(f"\n  {name}: {fallbacks[name].float_fallback_reason}" for name in list(fallbacks)[:5])
        raise ValueError(f"no weight is selected for {dtype_name}{reasons}")
    return axes_by_name, fallbacks


def _partition_into_passes(
    model: nn.Module, axes_by_name: Mapping[str, Axes], analyses: Mapping[str, WeightAnalysis]
) -> Iterator[list[list[str]]]:
    """Yield the shared-input groups for each pass over the data, limiting its Hessians to half the model's size."""
    names_by_input: dict[str, list[str]] = {}
    for name in axes_by_name:
        names_by_input.setdefault(analyses[name].shared_input_id or name, []).append(name)
    budget_bytes = max(_MIN_HESSIAN_BUDGET_BYTES, sum(parameter.nbytes for parameter in model.parameters()) // 2)
    groups, used_bytes = [], 0
    for names in names_by_input.values():
        axes = axes_by_name[names[0]]
        groups.append(names)
        used_bytes += 4 * (math.prod(axes.shape[1:]) if axes.is_conv else axes.shape[axes.reduce_dim]) ** 2
        if used_bytes >= budget_bytes:
            yield groups
            groups, used_bytes = [], 0
    yield groups


def _quantize_groups(
    calibration: Calibration,
    groups: list[list[str]],
    axes_by_name: Mapping[str, Axes],
    analyses: Mapping[str, WeightAnalysis],
    dtype: torch.dtype,
) -> dict[str, QuantizationResult]:
    """Quantize the weights in ``groups`` in one pass over the data, without modifying the model."""

    def get_matrix(name: str) -> Tensor:
        return axes_by_name[name].to_matrices(calibration.model.get_parameter(name).detach()).flatten(0, 1).float()

    stats_by_name = {}
    for name, *_ in groups:
        axes, weight = axes_by_name[name], calibration.model.get_parameter(name)
        if analyses[name].role != EMBEDDING and (axes.is_conv or len(axes.shape) == 2):
            stats_by_name[name] = ActivationStats(axes, weight.device, get_matrix(name) if axes.is_conv else None)
    if stats_by_name:
        weights = {name: (calibration.model.get_parameter(name), axes_by_name[name]) for name in stats_by_name}
        calibration.observe_matmuls(
            weights, lambda observation: stats_by_name[observation.name].add_observation(observation)
        )
    results = {}
    for names in groups:
        stats = stats_by_name.pop(names[0], None)
        if stats is None or not stats.sample.any():
            for name in names:
                if axes_by_name[name].is_conv:
                    results[name] = create_float_fallback("no data reached it")
                else:
                    results[name] = quantize_weight_only(get_matrix(name), dtype)
            continue
        is_embedding = any(analyses[name].role == TIED_HEAD for name in names)
        if dtype == torch.int8:
            scales = choose_input_scales(stats, torch.cat(list(map(get_matrix, names))), is_embedding=is_embedding)
        else:  # The relative precision of float8 does not depend on a feature's magnitude.
            scales = torch.ones_like(stats.input_max)
        for name in names:
            results[name] = quantize_with_activations(get_matrix(name), stats, scales, dtype, is_embedding=is_embedding)
    return results
