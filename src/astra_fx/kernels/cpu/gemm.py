"""The kernels that run on the generated microkernel: sparse float, sparse int8 and dense int8."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from astra_fx.kernels.base import Kernel
from astra_fx.kernels.cpu import isa, packing
from astra_fx.kernels.cpu.executor import execute_program
from astra_fx.kernels.cpu.packing_format import MAX_INT8_IN_FEATURES, PackingFormat
from astra_fx.kernels.cpu.program import Instruction, Program
from astra_fx.kernels.cpu.stages import NATIVE_DTYPES, MatmulStage
from astra_fx.kernels.cpu.structs import TRANSFORM_MULTIPLE
from astra_fx.kernels.epilogue import Epilogue
from astra_fx.kernels.problem import GemmProblem, MatmulSpec
from astra_fx.sparsity.block_diagonal import multiply_block_diagonal
from astra_fx.sparsity.counting import is_finite
from astra_fx.sparsity.scopes import NON_FINITE_MESSAGE


def check_cpu_support(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why no CPU kernel can serve a weight, or None."""
    if device.type != "cpu" or dtype not in (*NATIVE_DTYPES, torch.float16):
        return f"there is no kernel for {dtype} on {device.type}"
    return None if isa.get_host_isa() else "the CPU kernel needs AVX2 and FMA on x86-64"


def check_int8_sum(problem: GemmProblem) -> str | None:
    """Return why an int32 cannot hold the layer's sums, or None."""
    if problem.in_features > MAX_INT8_IN_FEATURES:
        return f"a sum over more than {MAX_INT8_IN_FEATURES:,} int8 products could overflow"
    return None


@functools.lru_cache(maxsize=4096)
def _create_program(spec: MatmulSpec, activations: tuple[str, ...], is_present: tuple[bool, ...]) -> Program:
    numbers = itertools.count()
    operands = tuple(next(numbers) if flag else None for flag in is_present)
    return Program((Instruction(MatmulStage(spec, activations), operands),), tuple(next(numbers) for _ in activations))


def _to_native_dtype(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.dtype in NATIVE_DTYPES else tensor.float()


class CpuGemmKernel(Kernel):
    """The base of the kernels that share the CPU packing formats."""

    key = device_type = "cpu"
    supports_convolution = True

    @classmethod
    def list_formats(cls, dtype: torch.dtype) -> list[PackingFormat]:
        """Return the formats for a matrix of ``dtype``, fastest first."""
        raise NotImplementedError

    @classmethod
    def find_format(cls, matrix: Tensor) -> PackingFormat | None:
        """Return the fastest format that holds ``matrix``."""
        return next((item for item in cls.list_formats(matrix.dtype) if packing.fits_format(matrix, item)), None)

    @classmethod
    def check_device_support(cls, device: torch.device, dtype: torch.dtype) -> str | None:
        return check_cpu_support(device, dtype)

    @classmethod
    def check_problem_support(cls, problem: GemmProblem) -> str | None:
        if not problem.is_pointwise and (
            problem.axes.groups > 1 or not problem.pads_with_zeros or not problem.geometry
        ):
            return "the CPU kernel serves ungrouped 1-D and 2-D convolutions that pad with zeros"
        return check_int8_sum(problem) if cls.is_quantized else None

    @classmethod
    def check_matrix_support(cls, matrix: Tensor) -> str | None:
        if matrix.is_floating_point() and not is_finite(matrix):
            return f"its weight {NON_FINITE_MESSAGE}"
        return None if cls.find_format(matrix) else "the CPU kernel needs at most 8 of 16 weights"

    @classmethod
    def pack_weight(cls, matrix: Tensor, problem: GemmProblem) -> tuple[str, Tensor]:
        packing_format = cls.find_format(matrix)
        assert packing_format is not None
        if packing_format.dtype == "float32" and all(rows.bfloat16().equal(rows) for rows in (matrix[:1], matrix)):
            packing_format = dataclasses.replace(packing_format, dtype="narrow")
        return packing_format.name, cls._pack_in_format(matrix, problem, packing_format)

    @classmethod
    def repack_matrix(cls, matrix: Tensor, problem: GemmProblem, variant: str) -> Tensor | None:
        packing_format = PackingFormat.parse(variant)
        is_usable = packing_format.isa in isa.list_supported_isas() and matrix.is_floating_point() != cls.is_quantized
        return cls._pack_in_format(matrix, problem, packing_format) if is_usable else None

    @classmethod
    def _pack_in_format(cls, matrix: Tensor, problem: GemmProblem, packing_format: PackingFormat) -> Tensor:
        qparams = problem.qparams
        scales = (qparams.row_scales, qparams.input_scales) if qparams and cls.is_quantized else ()
        return packing.pack_matrix(matrix, packing_format, *scales)

    @classmethod
    def unpack_weight(cls, data: Tensor, spec: MatmulSpec, indices: Tensor | None = None) -> Tensor:
        packing_format = PackingFormat.parse(spec.variant)
        return packing.unpack_matrix(data, packing_format, spec.out_features[0], spec.in_features, indices)

    @classmethod
    def run_matmul(
        cls,
        x: Tensor,
        weights: Sequence[Tensor],
        spec: MatmulSpec,
        transform: Tensor | None,
        epilogues: Sequence[Epilogue],
    ) -> list[Tensor]:
        if x.dtype not in NATIVE_DTYPES:
            return [y.to(x.dtype) for y in cls.run_matmul(x.float(), weights, spec, transform, epilogues)]
        if transform is not None and transform.shape[-1] % TRANSFORM_MULTIPLE:
            x, transform = multiply_block_diagonal(x, transform.to(x.dtype)), None
        operands, activations = [x, None if transform is None else transform.float()], []
        for data, (scale, bias, gate, residual, activation) in zip(weights, epilogues, strict=True):
            operands += [data, None if scale is None else scale.float(), *map(_to_native_dtype, (bias, gate, residual))]
            activations.append(activation)
        program = _create_program(spec, tuple(activations), tuple([operand is not None for operand in operands]))
        return execute_program(program, [operand for operand in operands if operand is not None])


class CpuSparseFloatKernel(CpuGemmKernel):
    """Accumulates in float32, and rounds no weight. Values are stored in bfloat16 wherever that is exact."""

    name = "CPU sparse"
    min_weight_numel = 256 * 512

    @classmethod
    def list_formats(cls, dtype: torch.dtype) -> list[PackingFormat]:
        host_isa = packing.require_host_isa()
        is_native = dtype == torch.bfloat16 and host_isa.has_bfloat16
        return PackingFormat.list_sparse("bfloat16" if is_native else "float32", host_isa)

    @classmethod
    def describe_variant(cls, variant: str) -> str:
        packing_format = PackingFormat.parse(variant)
        return f"CPU {packing_format.kept}:{packing_format.window}"


class CpuSparseInt8Kernel(CpuGemmKernel):
    """Quantizes activations dynamically, and accumulates exactly in int32."""

    name = "CPU sparse int8"
    is_quantized = True

    @classmethod
    def list_formats(cls, dtype: torch.dtype) -> list[PackingFormat]:
        return PackingFormat.list_sparse("int8", packing.require_host_isa())


class CpuDenseInt8Kernel(CpuGemmKernel):
    """The int8 microkernel without the shuffle, for layers that are not pruned."""

    name = "CPU dense int8"
    is_quantized = supports_embedding = True

    @classmethod
    def list_formats(cls, dtype: torch.dtype) -> list[PackingFormat]:
        return [PackingFormat.create_dense("int8", packing.require_host_isa())]
