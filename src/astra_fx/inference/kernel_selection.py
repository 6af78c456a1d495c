"""Selects a kernel, or the dense matmul, for each weight."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from astra_fx._utils.dynamic_subclass import DynamicSubclassMixin
from astra_fx.inference import autotune
from astra_fx.inference.autotune import MIN_SPEEDUP, TensorSpec
from astra_fx.kernels import registry
from astra_fx.kernels.base import Kernel
from astra_fx.kernels.packed_module import PackedModule
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.kernels.problem import GemmProblem
from astra_fx.model.architectures import is_standard_layer
from astra_fx.model.plan import ParameterRef, WeightPlan
from astra_fx.model.weight_stats import WeightStats
from astra_fx.passes.linear_subclass import is_equivalent_to_linear


class _Candidate(NamedTuple):
    """A weight that some kernels support."""

    refs: list[ParameterRef]
    problem: GemmProblem
    kernels: list[type[Kernel]]
    """In order of preference."""


def get_matmul_module(refs: list[ParameterRef]) -> nn.Module:
    """Return the module that multiplies by a weight, or else its first embedding."""
    return next((module for _, module, _ in refs if not isinstance(module, nn.Embedding)), refs[0].module)


def pack_weights(
    weights: Mapping[str, tuple[list[ParameterRef], WeightPlan]],
    input_specs: Mapping[str, TensorSpec] | None,
    *,
    force: bool,
    float8: bool = False,
    tensor_class: type[PackedTensor] = PackedTensor,
) -> dict[str, WeightStats]:
    """Pack each weight whose kernel is faster than the dense matmul, and return its statistics for the report."""
    groups: dict[Any, dict[str, _Candidate]] = {}
    stats: dict[str, WeightStats] = {}
    for name, (refs, weight_plan) in weights.items():
        module, input_spec = get_matmul_module(refs), (input_specs or {}).get(name)
        if isinstance(module, PackedModule):
            module.restore_class()
        candidate = _find_candidate(refs, weight_plan, is_lossy=float8)
        if not (isinstance(candidate, str) or input_specs is None or input_spec or force):
            candidate = "the example does not call it"
        if isinstance(candidate, str):
            stats[name] = WeightStats(dense_fallback_reason=f"runs dense: {candidate}")
        else:
            weight = module.get_parameter("weight")
            group_key = (repr(module), weight.dtype, weight.device, tuple(candidate.kernels), input_spec)
            groups.setdefault(group_key, {})[name] = candidate
    for (*_, input_spec), candidates in groups.items():
        group_stats = _pack_group(list(candidates.values()), input_spec, tensor_class, force=force)
        stats |= dict.fromkeys(candidates, group_stats)
    return stats


def pack_quantized_values(values: Tensor, refs: list[ParameterRef], weight_plan: WeightPlan, dtype: torch.dtype) -> Any:
    """Return the packed parameter of a plain layer or a large embedding, without creating its float weight.

    ``values`` are the quantized values in the weight's shape. The result is None if no kernel supports them.
    """
    layers = [module for _, module, _ in refs if type(module) is not nn.Embedding or module.max_norm is not None]
    is_plain = len(layers) <= 1 and all(map(is_standard_layer, layers)) and all(key == "weight" for _, _, key in refs)
    if not is_plain or weight_plan.axes is None or len(weight_plan.axes.to_matrices(values.to("meta"))) > 1:
        return None
    problem = GemmProblem.from_module(layers[0] if layers else None, weight_plan.axes, weight_plan.qparams)
    matrix = problem.to_matrix(values)
    for kernel in registry.list_kernels(
        values.device, problem, needs_matmul=bool(layers), needs_embedding=len(layers) < len(refs)
    ):
        is_eligible = (
            kernel.is_quantized and kernel.min_weight_numel is not None and matrix.numel() >= kernel.min_weight_numel
        )
        if is_eligible and not registry.get_unsupported_reason(kernel, matrix, problem, dtype):
            return PackedTensor.from_matrix(matrix, kernel, problem, dtype)
    return None


def _find_candidate(refs: list[ParameterRef], weight_plan: WeightPlan, *, is_lossy: bool) -> _Candidate | str:
    """Return the kernels that support a weight, or the reason for none."""
    module, axes = get_matmul_module(refs), weight_plan.axes
    tied_modules = [other for _, other, _ in refs if other is not module]
    if any(not isinstance(other, nn.Embedding) or other.max_norm is not None for other in tied_modules):
        return "its weight is tied to another layer's"
    if "forward" in vars(module):
        return "another library has replaced the layer's forward"
    is_weight = all(key == "weight" for _, _, key in refs) and not isinstance(
        module, DynamicSubclassMixin | nn.Embedding
    )
    if axes is None or not (is_weight and (is_standard_layer(module) or is_equivalent_to_linear(module, axes))):
        return "it is not the weight of a plain Linear, Conv1D or convolution"
    weight, problem = (
        module.get_parameter("weight").detach(),
        GemmProblem.from_module(module, axes, weight_plan.qparams),
    )
    kernels = registry.find_supported_kernels(
        weight, problem, is_sparse=bool(weight_plan.layout), is_tied_to_embedding=bool(tied_modules), is_lossy=is_lossy
    )
    return kernels if isinstance(kernels, str) else _Candidate(refs, problem, kernels)


def _pack_group(
    candidates: list[_Candidate], input_spec: TensorSpec | None, tensor_class: type[PackedTensor], *, force: bool
) -> WeightStats:
    """Pack layers of the same type and shape if that is faster."""
    modules, problems = [get_matmul_module(item.refs) for item in candidates], [item.problem for item in candidates]
    kernels = candidates[0].kernels
    if force:  # Timing an uncompiled layer on a GPU would favor 16 bits, which need no activation quantization.
        kernels = [kernel for kernel in kernels if kernel.is_quantized == kernels[0].is_quantized]
    kernel, speedup, input_specs = kernels[0], None, [input_spec] if input_spec else []
    if not (input_specs or force) and kernel.min_weight_numel is None:
        input_specs = autotune.create_synthetic_inputs(problems[0], modules[0].get_parameter("weight").dtype)
    if input_specs:
        measurements = [autotune.measure_speedups(modules, kernels, problems, spec) for spec in input_specs]
        speedups = list(map(min, zip(*measurements, strict=True)))
        # Select the first kernel that is within the timing noise of the fastest.
        kernel, speedup = next(
            pair for pair in zip(kernels, speedups, strict=True) if pair[1] * MIN_SPEEDUP >= max(speedups)
        )
    if not force and speedup is None and math.prod(problems[0].axes.shape) < (kernel.min_weight_numel or 0):
        return WeightStats(
            dense_fallback_reason=f"runs dense: under {kernel.min_weight_numel:,} weights for {kernel.name}"
        )
    if not force and speedup is not None and speedup < MIN_SPEEDUP:
        return WeightStats(speedup=speedup, dense_fallback_reason=f"runs dense: no faster on {kernel.name}")
    for refs, problem, _ in candidates:
        tied_modules = list(dict.fromkeys(module for _, module, _ in refs))
        weight = tensor_class.from_dense(tied_modules[0].get_parameter("weight"), kernel, problem)
        PackedModule.install_weight(tied_modules, weight)
    return WeightStats(speedup=speedup)
