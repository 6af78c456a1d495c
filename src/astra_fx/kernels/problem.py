"""Descriptions of what a layer computes with its weight, and of how that weight is packed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.qparams import QuantizationParams


class ConvGeometry(NamedTuple):
    """A 2-D convolution. ``padding`` is top, left, bottom and right."""

    kernel_size: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)
    dilation: tuple[int, ...] = (1, 1)

    def compute_output_size(self, input_size: Sequence[Any]) -> list[Any]:
        """Return the output's height and width."""
        extents = [self.dilation[dim] * (self.kernel_size[dim] - 1) + 1 for dim in (0, 1)]
        padded_size = [input_size[dim] + self.padding[dim] + self.padding[dim + 2] for dim in (0, 1)]
        return [(padded_size[dim] - extents[dim]) // self.stride[dim] + 1 for dim in (0, 1)]


class MatmulSpec(NamedTuple):
    """The static arguments of `astra_fx.kernels.ops.packed_matmul`, for weights that share one input."""

    packing_format: str
    """``{kernel key}:{variant}``. The variant is the kernel's own description of the layout."""
    in_features: int
    """For a convolution, the channels times the kernel positions."""
    out_features: tuple[int, ...]
    """One entry per weight."""
    input_key: str = ""
    """Equal for weights that quantize their input in the same way."""
    geometry: ConvGeometry | None = None
    """None for a linear layer."""

    @property
    def variant(self) -> str:
        """The part of ``packing_format`` after the kernel's key."""
        return self.packing_format.partition(":")[2]

    def compute_output_layout(self, input_shape: Sequence[Any], out_features: int) -> tuple[tuple[Any, ...], ...]:
        """Return the shape and the strides of one output. A convolution's is channels-last."""
        if self.geometry is None:
            shape = (*input_shape[:-1], out_features)
            return shape, compute_contiguous_strides(shape)
        height, width = self.geometry.compute_output_size(input_shape[2:])
        shape = input_shape[0], out_features, height, width
        return shape, (height * width * out_features, 1, width * out_features, out_features)


def compute_contiguous_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    """Return the strides of a contiguous tensor."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class GemmProblem:
    """What a layer computes with its weight. Only a convolution has a stride, a dilation and padding."""

    axes: Axes
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    """The padding before each dimension, and then after each."""
    pads_with_zeros: bool = True
    qparams: QuantizationParams | None = None
    """None unless the weight is quantized."""

    @classmethod
    def from_module(cls, module: Any, axes: Axes, qparams: QuantizationParams | None = None) -> GemmProblem:
        """Describe a Linear, a Conv1D, an Embedding or a convolution."""
        if not axes.is_conv:
            return cls(axes, qparams=qparams)
        sides = module._reversed_padding_repeated_twice  # The last dimension comes first, and "same" is resolved.
        padding = (*sides[-2::-2], *sides[::-2])
        pads_with_zeros = module.padding_mode == "zeros" or not any(padding)
        return cls(axes, tuple(module.stride), tuple(module.dilation), padding, pads_with_zeros, qparams)

    @property
    def out_features(self) -> int:
        """The rows of the weight matrix."""
        return self.axes.shape[self.axes.output_dim]

    @property
    def in_features(self) -> int:
        """The columns of the weight matrix. For a convolution, the channels times the kernel positions."""
        return math.prod(self.axes.shape[1:]) if self.axes.is_conv else self.axes.shape[self.axes.reduce_dim]

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a linear layer, or a convolution that applies one to each pixel."""
        return self.axes.is_matrix and not any(self.padding)

    @property
    def geometry(self) -> ConvGeometry | None:
        """None unless it is a 1-D or a 2-D convolution. A 1-D one has a height of 1."""
        kernel_size = self.axes.shape[2:]
        if len(self.stride) == 1:
            before, after = self.padding
            return ConvGeometry((1, *kernel_size), (1, *self.stride), (0, before, 0, after), (1, *self.dilation))
        return ConvGeometry(kernel_size, self.stride, self.padding, self.dilation) if len(self.stride) == 2 else None

    def to_matrix(self, weight: Tensor) -> Tensor:
        """Return the weight as ``[out_features, in_features]``."""
        return self.axes.to_matrices(weight.detach())[0]
