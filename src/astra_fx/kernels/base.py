"""The interface of a kernel. ``tests/kernels/test_contract.py`` is the contract that each one passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from astra_fx.kernels.epilogue import Epilogue, apply_epilogue
from astra_fx.kernels.problem import GemmProblem, MatmulSpec
from astra_fx.sparsity.block_diagonal import multiply_block_diagonal


class Kernel:
    """Packs a weight into one tensor, and multiplies by it. Kernels are stateless.

    The ``check_*`` methods return the reason why the kernel cannot serve a layer, or None if it can. A ``matrix`` is
    ``[out_features, in_features]``: the quantized values if the kernel ``is_quantized``, and otherwise the weight.
    """

    name: ClassVar[str]
    key: ClassVar[str]
    """The prefix of the kernel's packing formats. Exported programs store it."""
    device_type: ClassVar[str]
    min_weight_numel: ClassVar[int | None] = 0
    """The smallest weight for which the kernel is selected without example inputs. If None, the layer is benchmarked
    on synthetic inputs."""
    is_quantized: ClassVar[bool] = False
    quantized_dtype: ClassVar[torch.dtype] = torch.int8
    is_lossy: ClassVar[bool] = False
    """Whether `pack_weight` rounds the weight. Such a kernel is selected only on request."""
    supports_matmul: ClassVar[bool] = True
    supports_embedding: ClassVar[bool] = False
    """Whether `unpack_weight` is efficient for a few rows, so that the kernel can serve an embedding."""
    supports_convolution: ClassVar[bool] = False
    """Whether `run_matmul` takes a ``geometry``. Any other kernel runs pointwise convolutions as linear layers."""

    @classmethod
    def check_device_support(cls, device: torch.device, dtype: torch.dtype) -> str | None:
        """Check the hardware and the weight's dtype."""
        raise NotImplementedError

    @classmethod
    def check_problem_support(cls, problem: GemmProblem) -> str | None:
        """Check the layer's type and sizes."""
        return None if problem.is_pointwise else f"{cls.name} serves only linear layers and 1x1 convolutions"

    @classmethod
    def check_matrix_support(cls, matrix: Tensor) -> str | None:
        """Check the weight's values."""
        return None

    @classmethod
    def pack_weight(cls, matrix: Tensor, problem: GemmProblem) -> tuple[str, Tensor]:
        """Return the variant of the packing format, and the packed data, for a supported layer."""
        raise NotImplementedError

    @classmethod
    def repack_matrix(cls, matrix: Tensor, problem: GemmProblem, variant: str) -> Tensor | None:
        """Return the packed data in a variant that another machine selected. None selects the variant anew."""
        return None

    @classmethod
    def describe_variant(cls, variant: str) -> str:
        """Return the kernel's name in a report."""
        return cls.name

    @classmethod
    def list_notes(cls, data: Tensor, spec: MatmulSpec) -> list[str]:
        """Return the notes on one packed weight for a report."""
        return []

    @classmethod
    def unpack_weight(cls, data: Tensor, spec: MatmulSpec, indices: Tensor | None = None) -> Tensor:
        """Return the exact dequantized rows at the 1-D ``indices``, or all rows, in a new floating-point tensor."""
        raise NotImplementedError

    @classmethod
    def compute_product(cls, x: Tensor, data: Tensor, spec: MatmulSpec) -> Tensor:
        """Return the product with one weight, for an ``x`` with any strides. `run_matmul` may be overridden instead."""
        raise NotImplementedError

    @classmethod
    def run_matmul(
        cls,
        x: Tensor,
        weights: Sequence[Tensor],
        spec: MatmulSpec,
        transform: Tensor | None,
        epilogues: Sequence[Epilogue],
    ) -> list[Tensor]:
        """Return one output per weight, with the dtype of ``x`` and the layout that ``spec`` computes."""
        rotated = x if transform is None else multiply_block_diagonal(x, transform.to(x.dtype))
        products = (
            cls.compute_product(rotated, data, weight_spec)
            for data, weight_spec in zip(weights, split_spec(spec), strict=True)
        )
        return [
            to_output_layout(apply_epilogue(product, epilogue, is_convolution=False), x, spec)
            for product, epilogue in zip(products, epilogues, strict=True)
        ]


def split_spec(spec: MatmulSpec) -> list[MatmulSpec]:
    """Return one spec per weight."""
    return [spec._replace(out_features=(out_features,)) for out_features in spec.out_features]


def to_output_layout(y: Tensor, x: Tensor, spec: MatmulSpec) -> Tensor:
    """Return ``y`` with the dtype and the strides that `Kernel.run_matmul` gives for ``x``."""
    shape, strides = spec.compute_output_layout(x.shape, y.shape[1 if spec.geometry else -1])
    return y if (y.dtype, y.stride()) == (x.dtype, strides) else x.new_empty_strided(shape, strides).copy_(y)


def multiply_dense(x: Tensor, matrix: Tensor, spec: MatmulSpec, transform: Tensor | None) -> Tensor:
    """Return the product with an unpacked matrix, from torch's differentiable operators, in the dtype of ``x``."""
    matrix, geometry = matrix.to(x.dtype), spec.geometry
    with torch.autocast(x.device.type, enabled=False):
        if geometry is None:
            return F.linear(x if transform is None else multiply_block_diagonal(x, transform.to(x.dtype)), matrix)
        top, left, bottom, right = geometry.padding
        weight = matrix.reshape(len(matrix), *geometry.kernel_size, -1).movedim(-1, 1)
        return F.conv2d(F.pad(x, (left, right, top, bottom)), weight, None, geometry.stride, 0, geometry.dilation)
