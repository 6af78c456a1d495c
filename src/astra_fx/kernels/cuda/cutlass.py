"""torchao's CUTLASS kernel: 2:4 in float8 on Hopper, with both scales and the bias in its epilogue."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from astra_fx.kernels.cuda import runtime
from astra_fx.kernels.cuda.backend import GemmBackend, GemmEpilogue, GemmShape, view_as_bytes

_MIN_METADATA_ROWS = 64


@functools.cache
def load_operators() -> Any:
    """Import ``torchao.ops``, which takes seconds."""
    from torchao import ops

    return ops


class CutlassBackend(GemmBackend):
    """The layout is the kept values, and then their metadata."""

    name = "torchao"
    layout = "cutlass"

    @classmethod
    def is_applicable(cls, shape: GemmShape) -> bool:
        is_hopper = runtime.get_capability(shape.device)[0] == 9
        return is_hopper and shape.dtype == torch.float8_e4m3fn and not shape.in_features % 32

    @classmethod
    def has_scaled_epilogue(cls, dtype: torch.dtype) -> bool:
        return True

    @classmethod
    def compress_weight(cls, matrix: Tensor) -> Tensor:
        values, metadata = load_operators().to_sparse_semi_structured_cutlass_sm9x_f8(matrix)
        return torch.cat([view_as_bytes(values), view_as_bytes(metadata)])

    @classmethod
    def compute_product(cls, x: Tensor, weight: Tensor, shape: GemmShape, epilogue: GemmEpilogue) -> Tensor:
        value_count = shape.out_features * shape.in_features // 2
        values = weight[:value_count].view(shape.dtype).view(shape.out_features, -1)
        metadata = weight[value_count:].view(max(shape.out_features, _MIN_METADATA_ROWS), -1)
        token_scales, row_scales, bias, _ = epilogue
        if token_scales is None or row_scales is None:
            ones = x.new_ones(max(x.shape[0], shape.out_features), dtype=torch.float32)
            token_scales, row_scales = ones[: x.shape[0]], ones[: shape.out_features]
        return load_operators().rowwise_scaled_linear_sparse_cutlass_f8f8(
            x, token_scales, values, metadata, row_scales, bias, torch.bfloat16
        )
