"""The registered CUDA kernels. They differ only in the dtype that they multiply in."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from astra_fx.kernels.base import Kernel, split_spec
from astra_fx.kernels.constraints import check_gpu_shape_support
from astra_fx.kernels.cuda import cusparselt, runtime, scaling
from astra_fx.kernels.cuda.backend import GemmShape, get_output_dtype
from astra_fx.kernels.cuda.dense import MIN_FLOAT8_CAPABILITY, DenseBackend
from astra_fx.kernels.cuda.gemm import multiply_rows, prepare_rows, run_gemm
from astra_fx.kernels.cuda.packing_format import (
    CudaFormat,
    get_input_scales,
    get_row_scales,
    get_stored_spec,
    join_sections,
)
from astra_fx.kernels.cuda.tuning import Schedule, select_schedule
from astra_fx.kernels.cuda.verification import find_backend, list_failures
from astra_fx.kernels.epilogue import Epilogue
from astra_fx.kernels.problem import GemmProblem, MatmulSpec
from astra_fx.sparsity.counting import count_true, is_finite
from astra_fx.sparsity.qparams import DTYPE_NAMES, clear_negative_zeros, dequantize_affine, quantize_rows
from astra_fx.sparsity.scopes import NON_FINITE_MESSAGE

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_LAYOUT_NAMES = {"cusparselt": "cuSPARSELt", "cutlass": "torchao", "dense": "dense"}
_UNPACK_TOKEN_COUNT = 2048


class CudaKernel(Kernel):
    """Stores a 2:4 matrix in the layouts that `select_schedule` gives."""

    key = device_type = "cuda"
    min_weight_numel = None
    weight_dtypes: tuple[torch.dtype, ...] = (*_HALF_DTYPES, torch.float32)
    min_capability = (8, 0)

    @classmethod
    def get_gemm_shape(cls, matrix: Tensor) -> GemmShape:
        """Return the shape that the backends see for the argument of `pack_weight`."""
        return GemmShape(matrix.device, matrix.dtype, *matrix.shape)

    @classmethod
    def check_device_support(cls, device: torch.device, dtype: torch.dtype) -> str | None:
        if runtime.get_capability(device) < cls.min_capability:
            major, minor = cls.min_capability
            return f"{cls.name} needs a CUDA device of compute capability {major}.{minor} or more"
        return None if dtype in cls.weight_dtypes else f"{cls.name} needs float16 or bfloat16, not {dtype}"

    @classmethod
    def check_problem_support(cls, problem: GemmProblem) -> str | None:
        return super().check_problem_support(problem) or check_gpu_shape_support(problem.axes)

    @classmethod
    def check_matrix_support(cls, matrix: Tensor) -> str | None:
        if matrix.itemsize > 1 and not is_finite(matrix):
            return f"its weight {NON_FINITE_MESSAGE}"
        is_nonzero = (matrix.view(torch.int8) if matrix.itemsize == 1 else matrix) != 0
        if count_true(is_nonzero.reshape(-1, 4), 1).max() > 2:
            return "the GPU kernels need 2:4"
        if select_schedule(shape := cls.get_gemm_shape(matrix)):
            return None
        return "; ".join(list_failures(shape)) or f"{cls.name} needs sizes that are multiples of 32"

    @classmethod
    def convert_matrix(cls, matrix: Tensor, problem: GemmProblem) -> tuple[Tensor, list[Tensor]]:
        """Return the values in the dtype of the matmul, and their scales."""
        if not cls.is_quantized:
            return matrix + 0.0, []  # The addition turns -0.0 into +0.0.
        assert problem.qparams is not None
        return matrix, [problem.qparams.row_scales, problem.qparams.input_scales]

    @classmethod
    def pack_weight(cls, matrix: Tensor, problem: GemmProblem) -> tuple[str, Tensor]:
        return cls._pack_layouts(matrix, problem, select_schedule(cls.get_gemm_shape(matrix)), {})

    @classmethod
    def repack_matrix(cls, matrix: Tensor, problem: GemmProblem, variant: str) -> Tensor | None:
        stored, shape = CudaFormat.parse(variant), cls.get_gemm_shape(matrix)
        if not any(find_backend(layout, shape) for layout in stored.sections):
            return None
        new_variant, data = cls._pack_layouts(matrix, problem, stored.schedule, stored.sections)
        return data if new_variant == variant else None

    @classmethod
    def _pack_layouts(
        cls, matrix: Tensor, problem: GemmProblem, schedule: Schedule, stored_bounds: dict[str, tuple[int, int]]
    ) -> tuple[str, Tensor]:
        """A sparse layout that no backend reads on this device gets zeros, so that the others keep their offsets."""
        (values, scales), shape, sections = cls.convert_matrix(matrix, problem), cls.get_gemm_shape(matrix), {}
        with runtime.select_device(shape.device):
            for layout in dict.fromkeys(layout for _, layout in schedule):
                if backend := DenseBackend if layout == DenseBackend.layout else find_backend(layout, shape):
                    sections[layout] = backend.compress_weight(values.contiguous())
                else:
                    start, end = stored_bounds[layout]
                    sections[layout] = values.new_zeros(end - start, dtype=torch.uint8)
        bounds, data = join_sections(scales, sections)
        return CudaFormat(values.dtype, schedule, bounds).variant, data

    @classmethod
    def describe_variant(cls, variant: str) -> str:
        packing_format = CudaFormat.parse(variant)
        return f"{_LAYOUT_NAMES[packing_format.schedule[-1][1]]} {DTYPE_NAMES.get(packing_format.dtype, '')}".strip()

    @classmethod
    def list_notes(cls, data: Tensor, spec: MatmulSpec) -> list[str]:
        packing_format = CudaFormat.parse(spec.variant)
        [row_count] = get_stored_spec(spec)[0].out_features
        notes = list_failures(GemmShape(data.device, packing_format.dtype, row_count, spec.in_features))
        notes += scaling.list_failures(data.device, packing_format.dtype)
        if len(packing_format.schedule) > 1:
            ranges = (f"{_LAYOUT_NAMES[layout]} from {max(1, count):,}" for count, layout in packing_format.schedule)
            notes.append(f"by token count: {', '.join(ranges)}")
        if "cusparselt" in packing_format.sections and not cusparselt.is_nvmath_installed():
            notes.append("install astra-fx[cuda] for cached plans")
        return notes

    @classmethod
    def unpack_weight(cls, data: Tensor, spec: MatmulSpec, indices: Tensor | None = None) -> Tensor:
        stored_spec, merged_rows = get_stored_spec(spec)
        if merged_rows:
            values = cls.unpack_weight(data, stored_spec).narrow(0, merged_rows.start, spec.out_features[0])
            return values.clone() if indices is None else values[indices]
        packing_format, [out_features] = CudaFormat.parse(spec.variant), spec.out_features
        in_features = spec.in_features
        dtype = packing_format.dtype
        if DenseBackend.layout in packing_format.sections:
            values = packing_format.get_section(data, DenseBackend.layout).view(dtype).view(out_features, -1).clone()
        else:  # The sparse layouts are not documented. Their product with the identity is exact.
            columns, blocks = torch.arange(in_features, device=data.device), []
            for rows in columns.split(_UNPACK_TOKEN_COUNT):
                identity = (rows[:, None] == columns).to(get_output_dtype(dtype)).to(dtype)
                blocks.append(run_gemm(identity, data, spec.variant, out_features).T)
            values = torch.cat(blocks, 1)
        if dtype.itemsize == 1:
            scales = get_row_scales(data, out_features), get_input_scales(data, out_features, in_features)
            values = dequantize_affine(values, *scales)
        return values if indices is None else values[indices]

    @classmethod
    def run_matmul(
        cls,
        x: Tensor,
        weights: Sequence[Tensor],
        spec: MatmulSpec,
        transform: Tensor | None,
        epilogues: Sequence[Epilogue],
    ) -> list[Tensor]:
        rows, token_scales = prepare_rows(x, weights[0], spec, transform)
        return [
            multiply_rows(x, rows, token_scales, *arguments)
            for arguments in zip(weights, split_spec(spec), epilogues, strict=True)
        ]


class CudaHalfKernel(CudaKernel):
    """Rounds nothing."""

    name = "cuSPARSELt"
    weight_dtypes = _HALF_DTYPES


class CudaInt8Kernel(CudaKernel):
    """Quantizes each token symmetrically."""

    name = "cuSPARSELt int8"
    is_quantized = True


class CudaFloat8Kernel(CudaKernel):
    """Scales each token to the range of float8."""

    name = "float8 2:4"
    is_quantized = True
    quantized_dtype = torch.float8_e4m3fn
    min_capability = MIN_FLOAT8_CAPABILITY


class CudaRoundingFloat8Kernel(CudaFloat8Kernel):
    """Rounds a float weight to float8 as it packs, for ``accelerate(float8=True)``."""

    is_quantized = False
    is_lossy = True

    @classmethod
    def get_gemm_shape(cls, matrix: Tensor) -> GemmShape:
        return GemmShape(matrix.device, cls.quantized_dtype, *matrix.shape)

    @classmethod
    def convert_matrix(cls, matrix: Tensor, problem: GemmProblem) -> tuple[Tensor, list[Tensor]]:
        values, row_scales = quantize_rows(matrix.float(), cls.quantized_dtype)
        return clear_negative_zeros(values), [row_scales, row_scales.new_ones(problem.in_features)]
