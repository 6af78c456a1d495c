"""An embedding that stays in int8. Only the rows that are looked up are dequantized."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from astra_fx.kernels.base import Kernel
from astra_fx.kernels.problem import GemmProblem, MatmulSpec
from astra_fx.sparsity.qparams import dequantize_affine


class Int8EmbeddingKernel(Kernel):
    """Saves memory and not time, so only loading selects it. The data is both scale vectors and then the values."""

    name = "int8 table"
    key = "int8_rows"
    device_type = "cpu"
    min_weight_numel = 1 << 20
    is_quantized = supports_embedding = True
    supports_matmul = False

    @classmethod
    def check_device_support(cls, device: torch.device, dtype: torch.dtype) -> str | None:
        return None

    @classmethod
    def pack_weight(cls, matrix: Tensor, problem: GemmProblem) -> tuple[str, Tensor]:
        assert problem.qparams is not None
        sections = problem.qparams.row_scales, problem.qparams.input_scales, matrix.reshape(-1)
        return "", torch.cat([section.view(torch.uint8) for section in sections])

    @classmethod
    def split_data(cls, data: Tensor, spec: MatmulSpec) -> tuple[Tensor, Tensor, Tensor]:
        """Return views of the values, the row scales and the input scales."""
        out_features, in_features = spec.out_features[0], spec.in_features
        row_scales, input_scales, values = data.split([4 * out_features, 4 * in_features, out_features * in_features])
        return (
            values.view(torch.int8).view(out_features, in_features),
            row_scales.view(torch.float32),
            input_scales.view(torch.float32),
        )

    @classmethod
    def unpack_weight(cls, data: Tensor, spec: MatmulSpec, indices: Tensor | None = None) -> Tensor:
        values, row_scales, input_scales = cls.split_data(data, spec)
        if indices is None:
            return dequantize_affine(values, row_scales, input_scales)
        return dequantize_affine(F.embedding(indices, values), row_scales[indices], input_scales)
