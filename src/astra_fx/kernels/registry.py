"""The one list of kernels, from which `accelerate` and loading select."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from astra_fx.kernels.base import Kernel
from astra_fx.kernels.cpu.gemm import CpuDenseInt8Kernel, CpuSparseFloatKernel, CpuSparseInt8Kernel
from astra_fx.kernels.cpu.int8_embedding import Int8EmbeddingKernel
from astra_fx.kernels.cpu.onednn import OneDnnInt8Kernel
from astra_fx.kernels.cuda.kernels import CudaFloat8Kernel, CudaHalfKernel, CudaInt8Kernel, CudaRoundingFloat8Kernel
from astra_fx.kernels.problem import GemmProblem

KERNELS: tuple[type[Kernel], ...] = (
    CpuSparseInt8Kernel,
    CpuDenseInt8Kernel,
    OneDnnInt8Kernel,
    Int8EmbeddingKernel,
    CpuSparseFloatKernel,
    CudaInt8Kernel,
    CudaFloat8Kernel,
    CudaRoundingFloat8Kernel,
    CudaHalfKernel,
)
"""In order of preference. A device's quantized kernels come before its others."""


@functools.cache
def get_kernel(packing_format: str) -> type[Kernel]:
    """Return the kernel that reads a packing format."""
    kernels = {kernel.key: kernel for kernel in KERNELS}
    if (key := packing_format.partition(":")[0]) not in kernels:
        raise ValueError(f"packing_format: expected a prefix in {sorted(kernels)}, got {packing_format!r}")
    return kernels[key]


def get_kernel_matrix(kernel: type[Kernel], weight: Tensor, problem: GemmProblem) -> Tensor | None:
    """Return the matrix that a kernel packs. None if it needs quantized values, and ``weight`` has none."""
    if not kernel.is_quantized:
        return problem.to_matrix(weight)
    qparams = problem.qparams
    return qparams.quantize_exact(weight, problem.axes) if qparams and qparams.dtype == kernel.quantized_dtype else None


def get_unsupported_reason(
    kernel: type[Kernel], matrix: Tensor | None, problem: GemmProblem, dtype: torch.dtype
) -> str | None:
    """Return why a kernel cannot serve a layer of this ``dtype``, or None if it can."""
    if matrix is None:
        return "its weight does not match its quantization parameters"
    reason = kernel.check_device_support(matrix.device, dtype) or kernel.check_problem_support(problem)
    return reason or kernel.check_matrix_support(matrix)


def list_kernels(
    device: torch.device, problem: GemmProblem, *, needs_matmul: bool, needs_embedding: bool
) -> list[type[Kernel]]:
    """Return the kernels for a weight that is multiplied, indexed as an embedding, or both."""
    quantized_dtype = problem.qparams and problem.qparams.dtype
    return [
        kernel
        for kernel in KERNELS
        if kernel.device_type == device.type
        and kernel.supports_matmul == needs_matmul
        and (kernel.supports_embedding or not needs_embedding)
        and (not kernel.is_quantized or kernel.quantized_dtype == quantized_dtype)
    ]


def find_supported_kernels(
    weight: Tensor, problem: GemmProblem, *, is_sparse: bool, is_tied_to_embedding: bool, is_lossy: bool = False
) -> list[type[Kernel]] | str:
    """Return the kernels that can serve a layer, in order of preference, or the reason for none.

    Float kernels are omitted if a quantized one is known to be faster without timing. With ``is_lossy``, the kernels
    that round the weight to float8 replace them, and the int8 ones.
    """
    kernels = list_kernels(weight.device, problem, needs_matmul=True, needs_embedding=is_tied_to_embedding)
    reason = "its weight is tied to an embedding" if is_tied_to_embedding else "it is not sparse"
    if not any(kernel.device_type == weight.device.type for kernel in KERNELS):
        reason = f"there is no kernel for {weight.dtype} on {weight.device.type}"
    quantized_kernels = [kernel for kernel in kernels if kernel.is_quantized]
    if is_lossy and not (problem.qparams and problem.qparams.dtype.is_floating_point):
        quantized_kernels = []
    float_kernels = [kernel for kernel in kernels if not kernel.is_quantized and kernel.is_lossy == is_lossy]
    supported: list[type[Kernel]] = []
    for candidates in (quantized_kernels, float_kernels * is_sparse):
        if candidates and not (supported and (is_lossy or supported[0].min_weight_numel is not None)):
            matrix = get_kernel_matrix(candidates[0], weight, problem)
            reasons = [get_unsupported_reason(kernel, matrix, problem, weight.dtype) for kernel in candidates]
            supported += [kernel for kernel, failure in zip(candidates, reasons, strict=True) if failure is None]
            reason = str(reasons[0])
    return supported or reason
