"""The steps before and after an 8-bit matmul.

Under a tracer they are torch operators, which inductor fuses. Otherwise each is one Triton kernel, if that passes its
check on the device.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from astra_fx.kernels.cuda import runtime
from astra_fx.kernels.cuda.backend import GemmShape
from astra_fx.kernels.cuda.probe import create_test_matrix, is_close
from astra_fx.kernels.cuda.verification import MISMATCH_REASON, describe_exception
from astra_fx.sparsity.qparams import quantize_rows

_CHECKED_SHAPE = 3, 2080
"""Its rows are longer than one block of a kernel."""

_failures: dict[tuple[torch.device, torch.dtype], str | None] = {}


@functools.cache
def load_kernels() -> Any:
    """Import the Triton kernels."""
    from astra_fx.kernels.cuda import triton_kernels

    return triton_kernels


def quantize_tokens(x: Tensor, input_scales: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the matrix ``x * input_scales`` in the 8-bit ``dtype``, and the scale of each token."""
    if _can_launch(x, dtype):
        with runtime.select_device(x.device):
            return load_kernels().quantize_tokens(x, input_scales, dtype)
    return quantize_rows(x * input_scales, dtype)


def scale_product(
    product: Tensor, token_scales: Tensor, row_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return the contiguous ``product`` times both scales, plus ``bias``, in ``dtype``."""
    if _can_launch(product, torch.int8):  # This kernel does not depend on the 8-bit dtype.
        with runtime.select_device(product.device):
            return load_kernels().scale_product(product, token_scales, row_scales, bias, dtype)
    y = product * token_scales[:, None] * row_scales
    return (y if bias is None else y + bias).to(dtype)


def list_failures(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Return why the Triton kernels do not serve ``dtype`` on ``device``, if they have failed their check."""
    reason = _failures.get((device, dtype))
    return [f"Triton was dropped: {reason}"] if reason else []


def _can_launch(x: Tensor, dtype: torch.dtype) -> bool:
    return type(x) is Tensor and len(x) > 0 and runtime.has_triton(x.device) and _is_verified(x.device, dtype)


def _is_verified(device: torch.device, dtype: torch.dtype) -> bool:
    if (device, dtype) not in _failures:
        with runtime.select_device(device):
            if runtime.is_capturing():
                return False
            try:
                _failures[device, dtype] = None if _matches_torch(device, dtype) else MISMATCH_REASON
            except Exception as error:  # Triton needs a C compiler, for one.
                _failures[device, dtype] = describe_exception(error)
    return _failures[device, dtype] is None


def _matches_torch(device: torch.device, dtype: torch.dtype) -> bool:
    x = create_test_matrix(*_CHECKED_SHAPE, GemmShape(device, torch.float16, *_CHECKED_SHAPE))
    scales = torch.linspace(0.5, 2, x.shape[1], dtype=torch.float32, device=device)
    values, token_scales = load_kernels().quantize_tokens(x, scales, dtype)
    y = load_kernels().scale_product(values.half(), token_scales, scales, x[0], torch.float32)
    values, token_scales = quantize_rows(x * scales, dtype)
    return is_close(y, values.float() * token_scales[:, None] * scales + x[0])
