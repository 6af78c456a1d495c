"""oneDNN's dense int8 matmul. It is the fastest kernel on a CPU with a matrix unit, such as Intel's AMX."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from astra_fx.kernels.base import multiply_dense
from astra_fx.kernels.cpu.gemm import check_cpu_support, check_int8_sum
from astra_fx.kernels.cpu.int8_embedding import Int8EmbeddingKernel
from astra_fx.kernels.cpu.packing import require_host_isa
from astra_fx.kernels.problem import GemmProblem, MatmulSpec
from astra_fx.sparsity.counting import is_finite
from astra_fx.sparsity.qparams import QUANT_MAX

_prepacked_weights = WeakIdKeyDictionary()
"""Each weight in oneDNN's opaque layout, which a graph cannot hold."""


class OneDnnInt8Kernel(Int8EmbeddingKernel):
    """Quantizes each token symmetrically."""

    name = "oneDNN int8"
    key = "onednn"
    min_weight_numel = 0
    supports_matmul = True
    supports_embedding = False

    @classmethod
    def check_device_support(cls, device: torch.device, dtype: torch.dtype) -> str | None:
        if reason := check_cpu_support(device, dtype):
            return reason
        is_exact = require_host_isa().has_vnni and torch.backends.mkldnn.is_available()
        return None if is_exact else "without VNNI, oneDNN's int8 saturates"

    @classmethod
    def check_problem_support(cls, problem: GemmProblem) -> str | None:
        return super().check_problem_support(problem) or check_int8_sum(problem)

    @classmethod
    def compute_product(cls, x: Tensor, data: Tensor, spec: MatmulSpec) -> Tensor:
        values, row_scales, input_scales = cls.split_data(data, spec)
        scaled = x.reshape(-1, x.shape[-1]) * input_scales
        token_scales = scaled.abs().amax(1, keepdim=True).div_(QUANT_MAX)
        if not (len(scaled) and is_finite(token_scales)):
            return multiply_dense(x.float(), cls.unpack_weight(data, spec), spec, None)
        if data not in _prepacked_weights:
            _prepacked_weights[data] = torch.ops.onednn.qlinear_prepack(values, None)
        y = torch.ops.onednn.qlinear_pointwise(
            qx=scaled.div_(token_scales.clamp_min(1e-37)).add_(128.5).to(torch.uint8),
            x_scale=1.0,
            x_zero_point=128,
            qw=_prepacked_weights[data],
            w_scale=row_scales,
            w_zero_point=torch.zeros(1, dtype=torch.long),
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )
        return y.mul_(token_scales).view(*x.shape[:-1], len(values))
