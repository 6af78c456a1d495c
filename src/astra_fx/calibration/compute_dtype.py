"""Selection of the compute dtype for matmuls that tolerate rounding error."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


@functools.cache
def get_fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if ``device`` has native bfloat16 matmuls, and float32 otherwise."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    has_native_bfloat16 = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return torch.bfloat16 if has_native_bfloat16 else torch.float32


def matmul_in_dtype(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute ``left @ right`` in ``dtype`` and return float32. For float16, ``left`` is scaled to avoid overflow."""
    if dtype == torch.float16:
        scale = left.abs().amax().float().clamp_min(1e-30)
        return ((left / scale).to(dtype) @ right.to(dtype)).float() * scale
    return (left.to(dtype) @ right.to(dtype)).float()


_MIN_AUTOCAST_NUMEL = 10**6
"""Below this parameter count, the casts cost more time than bfloat16 matmuls save."""


@contextlib.contextmanager
def upcast_parameters(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Temporarily cast the 16-bit ``parameters`` to float32, so that small updates are not lost to rounding."""
    original_dtypes = [(parameter, parameter.dtype) for parameter in parameters if parameter.itemsize == 2]
    try:
        for parameter, _ in original_dtypes:
            parameter.data = parameter.data.float()
        yield
    finally:
        for parameter, dtype in original_dtypes:
            parameter.data, parameter.grad = parameter.data.to(dtype), None


def create_autocast(module: nn.Module) -> torch.autocast:
    """Return an autocast context that is enabled if bfloat16 is faster, or if ``module`` has 16-bit parameters.

    The latter case covers the mixed dtypes that `upcast_parameters` produces.
    """
    parameters = list(module.parameters())
    device, dtypes = parameters[0].device, {parameter.dtype for parameter in parameters}
    is_bfloat16_faster = (
        dtypes == {torch.float32}
        and get_fast_dtype(device) == torch.bfloat16
        and sum(parameter.numel() for parameter in parameters) > _MIN_AUTOCAST_NUMEL
    )
    half_dtype = next((dtype for dtype in dtypes if dtype.itemsize == 2), None)
    return torch.autocast(
        device.type,
        half_dtype or torch.bfloat16,
        enabled=is_bfloat16_faster or half_dtype is not None,
        cache_enabled=False,
    )
