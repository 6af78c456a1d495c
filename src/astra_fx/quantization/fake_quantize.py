"""Simulates the outputs of the 8-bit kernels in floating point, on any device."""

from __future__ import annotations

import collections
import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import get_device, move_to_device
from astra_fx.calibration.batches import select_evenly
from astra_fx.calibration.context import Calibration
from astra_fx.calibration.output_error import get_float_tensors
from astra_fx.model.architectures import is_standard_layer
from astra_fx.model.plan import Plan, WeightPlan, get_parameter_refs
from astra_fx.quantization.rounding import fake_quantize_activations


def simulate_outputs(calibration: Calibration, plan: Plan, sample_count: int) -> list[Tensor]:
    """Return a flat subsample of each model output, with fake-quantized inputs for the quantized layers in ``plan``."""
    model, refs_by_name = calibration.model, get_parameter_refs(calibration.model)
    chunks_by_output = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        for name, weight_plan in plan.items():
            for _, module, key in refs_by_name[name]:
                if weight_plan.qparams and key == "weight" and is_standard_layer(module):
                    hook = functools.partial(_fake_quantize_input, weight_plan)
                    stack.enter_context(module.register_forward_pre_hook(hook))
        for _, call in select_evenly(calibration.samples, sample_count):
            args, kwargs = move_to_device(call, get_device(model), copy=True)
            outputs = get_float_tensors(calibration.run(*args, **kwargs))
            # A scalar that accompanies other outputs is a loss, and is ignored.
            for index, output in enumerate([output for output in outputs if output.dim()] or outputs):
                chunks_by_output[index].append(
                    output.flatten()[:: output.numel() // 2**18 | 1].to("cpu", torch.float32, copy=True)
                )
    return [torch.cat(chunks) for chunks in chunks_by_output.values()]


def _fake_quantize_input(weight_plan: WeightPlan, module: nn.Module, args: tuple[Any, ...]) -> Any:
    qparams, axes = weight_plan.qparams, weight_plan.axes
    if not (args and qparams and axes):
        return None
    inputs, scales = args[0], qparams.input_scales.to(args[0].device)
    dims: tuple[int, ...] = (-1,)
    if axes.is_conv:  # The range is that of a pixel for a pointwise convolution, and otherwise that of an image.
        scales = scales[: axes.shape[1]].view(-1, *[1] * len(axes.shape[2:]))
        dims = (-scales.dim(),) if axes.is_matrix else tuple(range(-scales.dim(), 0))
    return (fake_quantize_activations(inputs * scales, dims, qparams.dtype) / scales).to(inputs.dtype), *args[1:]
