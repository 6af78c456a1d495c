"""Sensitivity of a sequential target's output to errors in the outputs of its layers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import restrict_gradients
from astra_fx.calibration.compute_dtype import get_fast_dtype, matmul_in_dtype


def compute_output_sensitivities(
    target_module: nn.Module, layers: Mapping[str, nn.Module], replays: Sequence[Callable[[], Tensor]]
) -> dict[str, Tensor]:
    """Return the sensitivity matrix ``G`` of each of ``layers``. Each of ``replays`` runs ``target_module`` once.

    ``G`` maps an error in the layer's output to the relative error in the output of ``target_module``. It is the
    second moment of backpropagated random vectors. This matters for attention, where a query's error has an
    effect only along the keys, and a value's only through the output projection.
    """
    second_moments: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    generator = torch.Generator().manual_seed(0)

    def create_output_hook(name: str) -> Callable[..., None]:
        return lambda module, args, output: outputs.__setitem__(name, output.requires_grad_())

    with contextlib.ExitStack() as stack, restrict_gradients(target_module, ()), torch.enable_grad():
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(create_output_hook(name)))
        for replay in replays:
            outputs.clear()
            result = replay()
            if not (outputs and result.requires_grad):
                return {}
            probe = torch.randn(result.shape, generator=generator).to(result.device)
            probe /= result.detach().float().norm(dim=-1, keepdim=True).clamp_min(1e-6)
            probe /= probe.abs().median()
            gradients = torch.autograd.grad(result, list(outputs.values()), probe.to(result.dtype), allow_unused=True)
            for name, gradient in zip(outputs, gradients, strict=True):
                if gradient is not None:
                    rows = gradient.reshape(1, -1, gradient.shape[-1]).float()
                    row_norms = rows.norm(dim=2, keepdim=True)
                    # Bound each token's norm, so that a few large gradients do not dominate the sum.
                    rows = (rows / (row_norms + row_norms.median())).nan_to_num()
                    second_moments[name] = second_moments.get(name, 0) + matmul_in_dtype(
                        rows.mT, rows, get_fast_dtype(rows.device)
                    )
    return {
        name: matrix / max_entry
        for name, matrix in second_moments.items()
        if 0 < (max_entry := float(matrix.amax())) < math.inf
    }
