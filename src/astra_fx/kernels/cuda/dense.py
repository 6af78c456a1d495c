"""The dense matmul in the weight's own dtype, which is the fastest for few tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from astra_fx._utils.math import round_up
from astra_fx.kernels.cuda import runtime
from astra_fx.kernels.cuda.backend import GemmBackend, GemmEpilogue, GemmShape, view_as_bytes

MIN_FLOAT8_CAPABILITY = (8, 9)
_INT8_TOKEN_MULTIPLE = 32
"""``torch._int_mm`` needs over 16 tokens, and cuBLAS has no int8 kernel for some unaligned counts."""


class DenseBackend(GemmBackend):
    """torch's own operators."""

    name = layout = "dense"

    @classmethod
    def is_applicable(cls, shape: GemmShape) -> bool:
        return shape.dtype != torch.float8_e4m3fn or runtime.get_capability(shape.device) >= MIN_FLOAT8_CAPABILITY

    @classmethod
    def has_scaled_epilogue(cls, dtype: torch.dtype) -> bool:
        return dtype == torch.float8_e4m3fn

    @classmethod
    def pad_token_count(cls, token_count: int, dtype: torch.dtype) -> int:
        return round_up(token_count, _INT8_TOKEN_MULTIPLE) if dtype == torch.int8 else token_count

    @classmethod
    def compress_weight(cls, matrix: Tensor) -> Tensor:
        return view_as_bytes(matrix)

    @classmethod
    def compute_product(cls, x: Tensor, weight: Tensor, shape: GemmShape, epilogue: GemmEpilogue) -> Tensor:
        columns = weight.view(shape.dtype).view(shape.out_features, shape.in_features).T
        token_scales, row_scales, bias, has_relu = epilogue
        if shape.dtype == torch.int8:
            return torch._int_mm(x, columns).bfloat16()
        if shape.dtype == torch.float8_e4m3fn:
            if token_scales is None or row_scales is None:
                token_scales = row_scales = x.new_ones(1, dtype=torch.float32)
            return torch._scaled_mm(
                x, columns, token_scales[:, None], row_scales[None], bias, out_dtype=torch.bfloat16, use_fast_accum=True
            )
        y = x.new_empty((x.shape[0], shape.out_features))  # With ``out``, autocast does not apply.
        y = torch.mm(x, columns, out=y) if bias is None else torch.addmm(bias, x, columns, out=y)
        return y.relu_() if has_relu else y
