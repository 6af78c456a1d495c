"""cuSPARSELt, NVIDIA's 2:4 library: with cached plans through nvmath-python, or else through torch's operator."""

from __future__ import annotations

import functools
import importlib.util

import torch
from torch import Tensor

from astra_fx._utils.math import round_up
from astra_fx.kernels.cuda import cusparselt_plan, runtime
from astra_fx.kernels.cuda.backend import GemmBackend, GemmEpilogue, GemmShape, get_output_dtype, view_as_bytes
from astra_fx.kernels.cuda.dense import MIN_FLOAT8_CAPABILITY


@functools.cache
def is_nvmath_installed() -> bool:
    """Return whether the ``cuda`` extra is installed."""
    return importlib.util.find_spec("nvmath") is not None


class TorchCusparseLtBackend(GemmBackend):
    """Creates a plan in every call, and uses the default algorithm."""

    name = "cuSPARSELt through torch"
    layout = "cusparselt"

    @classmethod
    def is_applicable(cls, shape: GemmShape) -> bool:
        multiple = 32 // shape.dtype.itemsize
        if shape.out_features % multiple or shape.in_features % multiple:
            return False
        return shape.dtype != torch.float8_e4m3fn or runtime.get_capability(shape.device) >= MIN_FLOAT8_CAPABILITY

    @classmethod
    def pad_token_count(cls, token_count: int, dtype: torch.dtype) -> int:
        return round_up(token_count, 16 // dtype.itemsize)

    @classmethod
    def compress_weight(cls, matrix: Tensor) -> Tensor:
        return view_as_bytes(torch._cslt_compress(matrix))

    @classmethod
    def compute_product(cls, x: Tensor, weight: Tensor, shape: GemmShape, epilogue: GemmEpilogue) -> Tensor:
        compressed = weight.view(shape.dtype).view(shape.out_features, -1)
        output_dtype = get_output_dtype(shape.dtype) if shape.dtype.itemsize == 1 else None
        y = torch._cslt_sparse_mm(compressed, x.T, epilogue.bias, out_dtype=output_dtype, transpose_result=True)
        return y.relu_() if epilogue.has_relu else y


class NvmathCusparseLtBackend(TorchCusparseLtBackend):
    """Reuses its plans, whose algorithms are timed."""

    name = "cuSPARSELt through nvmath"

    @classmethod
    def is_applicable(cls, shape: GemmShape) -> bool:
        return is_nvmath_installed() and super().is_applicable(shape)

    @classmethod
    def compute_product(cls, x: Tensor, weight: Tensor, shape: GemmShape, epilogue: GemmEpilogue) -> Tensor:
        return cusparselt_plan.get_plan(x.shape[0], weight, shape, epilogue).compute_product(x, weight)
