"""Checks each backend against the dense result before its first use for a shape on a device."""

from __future__ import annotations

import torch
from torch import Tensor

from astra_fx._utils.model_calls import summarize_error
from astra_fx.kernels.cuda import runtime
from astra_fx.kernels.cuda.backend import GemmBackend, GemmEpilogue, GemmShape, get_output_dtype
from astra_fx.kernels.cuda.cusparselt import NvmathCusparseLtBackend, TorchCusparseLtBackend
from astra_fx.kernels.cuda.cutlass import CutlassBackend
from astra_fx.kernels.cuda.dense import DenseBackend
from astra_fx.kernels.cuda.probe import create_test_matrix, is_close

BACKENDS: tuple[type[GemmBackend], ...] = (
    CutlassBackend,
    NvmathCusparseLtBackend,
    TorchCusparseLtBackend,
    DenseBackend,
)
"""In order of preference."""
LAYOUTS = tuple(dict.fromkeys(backend.layout for backend in BACKENDS))
MISMATCH_REASON = "its result differs from the dense one"
_TOKEN_COUNT = 45
"""It needs padding in every backend that pads."""

_failures: dict[tuple[type[GemmBackend], GemmShape], str | None] = {}


def find_backend(layout: str, shape: GemmShape) -> type[GemmBackend] | None:
    """Return the first backend for ``layout`` that passes its check. The check is skipped during graph capture."""
    for backend in BACKENDS:
        if backend.layout == layout and backend.is_applicable(shape):
            if (backend, shape) not in _failures:
                with runtime.select_device(shape.device):
                    if runtime.is_capturing():
                        return backend
                    _failures[backend, shape] = _verify_backend(backend, shape)
            if _failures[backend, shape] is None:
                return backend
    return None


def drop_backend(backend: type[GemmBackend], shape: GemmShape, reason: str) -> None:
    """Record that ``backend`` must not serve ``shape``."""
    _failures[backend, shape] = reason


def list_failures(shape: GemmShape) -> list[str]:
    """Return a description of each backend that has been dropped for ``shape``."""
    reasons = {backend: _failures.get((backend, shape)) for backend in BACKENDS}
    return [f"{backend.name} was dropped: {reason}" for backend, reason in reasons.items() if reason]


def describe_exception(error: Exception) -> str:
    """Return the reason to drop a backend that raised ``error``. Running out of memory is none, and is re-raised."""
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    return f"it raised {summarize_error(error)}"


@torch.no_grad()
def _verify_backend(backend: type[GemmBackend], shape: GemmShape) -> str | None:
    matrix = create_test_matrix(shape.out_features, shape.in_features, shape, is_sparse=True)
    x, output_dtype = create_test_matrix(_TOKEN_COUNT, shape.in_features, shape), get_output_dtype(shape.dtype)
    with torch.autocast(shape.device.type, enabled=False):
        product = (x.to(output_dtype) @ matrix.to(output_dtype).T).float()
    try:
        weight = backend.compress_weight(matrix)
        for epilogue, expected in _list_epilogue_cases(backend, shape, product):
            y = backend.run_padded(x, weight, shape, epilogue)
            if not (y.dtype == output_dtype and y.is_contiguous() and is_close(y, expected)):
                return MISMATCH_REASON
    except Exception as error:  # The libraries raise many types, from ImportError to their own.
        return describe_exception(error)
    return None


def _list_epilogue_cases(
    backend: type[GemmBackend], shape: GemmShape, product: Tensor
) -> list[tuple[GemmEpilogue, Tensor]]:
    """Return each kind of epilogue that the backend takes, with its expected result."""
    token_scales, row_scales = (torch.linspace(0.5, 2, size, device=shape.device).float() for size in product.shape)
    bias = (product[0] / 2).to(get_output_dtype(shape.dtype))
    cases = [(GemmEpilogue(), product)]
    if shape.dtype.itemsize > 1:
        cases.append((GemmEpilogue(bias=bias), product + bias))
        cases.append((GemmEpilogue(bias=bias, has_relu=True), (product + bias).relu()))
    elif backend.has_scaled_epilogue(shape.dtype):
        expected = product * token_scales[:, None] * row_scales + bias
        cases.append((GemmEpilogue(token_scales, row_scales, bias), expected))
    return cases
