"""Measures a layer's time, dense and with each N:M pattern that a kernel of its device runs."""

from __future__ import annotations

import dataclasses
import functools
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astra_fx._utils.math import ceil_div
from astra_fx._utils.timing import measure_seconds
from astra_fx.inference.autotune import MIN_SPEEDUP, TensorSpec
from astra_fx.kernels import registry
from astra_fx.kernels.packed_module import PackedModule, copy_module_shallowly
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.kernels.problem import GemmProblem
from astra_fx.model.resizing import update_size_attributes
from astra_fx.passes.attention_blocks import AttentionBlock
from astra_fx.sparsity.layouts import Axes, IncompatibleShapeError
from astra_fx.sparsity.patterns import Pattern
from astra_fx.sparsity.qparams import QuantizationParams, encode_floats
from astra_fx.sparsity.scopes import compute_support

DENSE = "dense"
_PATTERNS = ("8:16", "4:8", "2:4", "4:16", "2:8", "1:4")
"""Least restrictive first. A pattern that packs to the format of an earlier one is no faster, and is skipped."""
_ROUND_COUNT = 9


@torch.no_grad()
def measure_layer_seconds(layer: nn.Module, axes: Axes, input_spec: TensorSpec, *, is_int8: bool) -> dict[str, float]:
    """Return the time of ``layer`` with a weight of ``axes.shape``: dense, and for each pattern that is faster.

    Each time is the minimum over interleaved rounds.
    """
    template = layer.get_parameter("weight")
    problem = GemmProblem.from_module(layer, axes)
    if is_int8:
        scales = (encode_floats(torch.ones(size)) for size in (problem.out_features, problem.in_features))
        problem = dataclasses.replace(problem, qparams=QuantizationParams(*scales, -1.0, 1.0, True))  # type: ignore[call-arg,arg-type]
    values = torch.randint(1, 32, axes.shape, generator=torch.Generator().manual_seed(0)).to(template)
    x = input_spec.create_tensor(template.device)
    runs: list[tuple[str, Callable[[], object]]] = []
    formats = set()
    for pattern in (DENSE, *_PATTERNS):
        try:
            weight = values if pattern == DENSE else _apply_pattern(values, axes, pattern)
        except IncompatibleShapeError:
            continue
        kernels = registry.find_supported_kernels(
            weight, problem, is_sparse=pattern != DENSE, is_tied_to_embedding=False
        )
        if isinstance(kernels, str):
            parameters = [nn.Parameter(weight, requires_grad=False)] if pattern == DENSE else []
        else:
            parameters = [PackedTensor.from_dense(weight, kernel, problem) for kernel in kernels]
        for parameter in parameters:
            packing_format = parameter.descriptor.spec.packing_format if isinstance(parameter, PackedTensor) else None
            if packing_format not in formats:
                formats.add(packing_format)
                runs.append((pattern, functools.partial(_create_layer(layer, parameter, problem).forward, x)))
    seconds: dict[str, float] = {}
    for _ in range(_ROUND_COUNT):
        for pattern, run in runs:
            seconds[pattern] = min(_measure_call_seconds(run, x.device), seconds.get(pattern, float("inf")))
    return {key: value for key, value in seconds.items() if key == DENSE or value * MIN_SPEEDUP <= seconds[DENSE]}


@torch.no_grad()
def measure_attention_seconds(block: AttentionBlock, row_count: int, device: torch.device) -> float:
    """Return the time of the attention operator for about ``row_count`` queries, at its traced sequence lengths."""
    traced_query, traced_key = (node.meta["val"] for node in block.node.args[:2])  # type: ignore[union-attr]
    head_count, batch_size = block.query.axes.shape[0] // block.head_size, ceil_div(row_count, traced_query.shape[-2])
    query, key = (
        torch.ones(batch_size, head_count, *traced.shape[-2:], dtype=traced.dtype, device=device)
        for traced in (traced_query, traced_key)
    )
    run = functools.partial(F.scaled_dot_product_attention, query, key, key)
    return min(_measure_call_seconds(run, device) for _ in range(_ROUND_COUNT))


def _measure_call_seconds(run: Callable[[], object], device: torch.device) -> float:
    """Return the time of ``run``. On a CPU it is that of the calling thread, which takes part in every kernel.

    On a busy machine, a call that outlasts a scheduler time slice is preempted in every round, so wall time would
    overstate large layers only. Windows' thread clock is too coarse.
    """
    if device.type != "cpu" or sys.platform == "win32":
        return measure_seconds(run, device)
    start_time = time.thread_time()
    run()
    return time.thread_time() - start_time


def _apply_pattern(values: Tensor, axes: Axes, pattern: str) -> Tensor:
    scores = torch.rand(axes.shape, generator=torch.Generator().manual_seed(0)).to(values.device)
    return values * compute_support([Pattern.parse(pattern).to_layout(axes)], [scores])[0]


def _create_layer(layer: nn.Module, weight: nn.Parameter, problem: GemmProblem) -> nn.Module:
    """Return a copy of ``layer`` with ``weight``, which may have another shape."""
    module = copy_module_shallowly(layer)
    if (bias := module._parameters.get("bias")) is not None:
        module._parameters["bias"] = nn.Parameter(bias.new_zeros(problem.out_features), requires_grad=False)
    PackedModule.install_weight([module], weight)
    update_size_attributes([module])
    return module
