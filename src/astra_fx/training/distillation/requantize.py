"""Quantizes 8-bit weights again after training, which leaves them no longer representable in 8 bits."""

from __future__ import annotations

import glob
from collections.abc import Sequence

import torch
from torch import nn

from astra_fx._utils.model_calls import CallArgs, move_to_device
from astra_fx.calibration.batches import Forward, select_evenly
from astra_fx.model.dtensor_utils import is_dtensor
from astra_fx.model.plan import Plan, get_plan
from astra_fx.model.process_group import RankGroup
from astra_fx.quantization.quantize import quantize

_CALIBRATION_BATCH_COUNT = 64


def find_int8_weights(model: nn.Module, plan: Plan) -> list[str]:
    """Return the names of the weights that their quantization parameters in ``plan`` represent exactly."""
    names = []
    for name, weight_plan in plan.items():
        if weight_plan.qparams and weight_plan.axes:
            if is_dtensor(weight := model.get_parameter(name)):
                raise ValueError(f"distill cannot keep the sharded weight {name} in int8: distill before quantize")
            if weight_plan.qparams.quantize_exact(weight, weight_plan.axes) is not None:
                names.append(name)
    return names


def requantize_weights(
    model: nn.Module, names: Sequence[str], calls: Sequence[CallArgs], forward: Forward | None, ranks: RankGroup
) -> None:
    """Quantize the weights in ``names``. Every rank calibrates on rank 0's ``calls``, so the replicas stay equal."""
    if names:
        local_calls = select_evenly(calls, _CALIBRATION_BATCH_COUNT) if ranks.rank == 0 else []
        shared_calls = ranks.all_gather_object(move_to_device(local_calls, torch.device("cpu")))[0]
        batches = [args[0] if args else kwargs for args, kwargs in shared_calls]
        dtypes = {name: entry.qparams.dtype for name, entry in get_plan(model).items() if entry.qparams}
        for dtype in dict.fromkeys(dtypes[name] for name in names):
            include = [glob.escape(name) for name in names if dtypes[name] == dtype]
            quantize(model, batches, include=include, forward=forward, dtype=dtype)
