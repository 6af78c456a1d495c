"""The interface of a GEMM backend: one library's matmul on one layout of the weight."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

ALIGNMENT_BYTES = 16


class GemmShape(NamedTuple):
    """A weight matrix on a device. ``dtype`` is also that of the input."""

    device: torch.device
    dtype: torch.dtype
    out_features: int
    in_features: int


class GemmEpilogue(NamedTuple):
    """``relu(product * token_scales[:, None] * row_scales + bias)``, as a library computes it inside its kernel.

    A 16-bit matmul takes ``bias`` and ``has_relu``. An 8-bit one takes both float32 scales and ``bias`` if its backend
    `has_scaled_epilogue`, and otherwise nothing. ``bias`` has the output's dtype.
    """

    token_scales: Tensor | None = None
    row_scales: Tensor | None = None
    bias: Tensor | None = None
    has_relu: bool = False


def get_output_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of a product. bfloat16 holds any unscaled 8-bit sum, at half the traffic of 32 bits."""
    return torch.bfloat16 if dtype.itemsize == 1 else dtype


class GemmBackend:
    """Backends are stateless. Those with equal ``layout`` read the same bytes."""

    name: ClassVar[str]
    layout: ClassVar[str]

    @classmethod
    def is_applicable(cls, shape: GemmShape) -> bool:
        """Return whether the library documents support for this architecture, dtype and size."""
        raise NotImplementedError

    @classmethod
    def has_scaled_epilogue(cls, dtype: torch.dtype) -> bool:
        """Return whether `compute_product` applies per-token and per-row scales."""
        return False

    @classmethod
    def pad_token_count(cls, token_count: int, dtype: torch.dtype) -> int:
        """Return the smallest token count that `compute_product` accepts, from ``token_count`` up."""
        return token_count

    @classmethod
    def compress_weight(cls, matrix: Tensor) -> Tensor:
        """Return a contiguous 2:4 matrix without ``-0.0`` as flat bytes in ``layout``. Nothing checks the pattern."""
        raise NotImplementedError

    @classmethod
    def compute_product(cls, x: Tensor, weight: Tensor, shape: GemmShape, epilogue: GemmEpilogue) -> Tensor:
        """Return the contiguous ``x @ matrix.T`` for the bytes ``weight``. All operands are contiguous and aligned."""
        raise NotImplementedError

    @classmethod
    def run_padded(cls, x: Tensor, weight: Tensor, shape: GemmShape, epilogue: GemmEpilogue) -> Tensor:
        """Call `compute_product` for any token count and strides. The libraries silently misread strided operands."""
        token_count = x.shape[0]
        if not token_count:
            return x.new_empty((0, shape.out_features), dtype=get_output_dtype(x.dtype))
        padded_count = cls.pad_token_count(token_count, x.dtype)
        token_scales, row_scales, bias, has_relu = epilogue
        epilogue = GemmEpilogue(
            None if token_scales is None else _align_rows(token_scales, padded_count),
            None if row_scales is None else _align_rows(row_scales, shape.out_features),
            None if bias is None else _align_rows(bias, shape.out_features),
            has_relu,
        )
        y = cls.compute_product(_align_rows(x, padded_count), weight, shape, epilogue)
        return y if padded_count == token_count else y[:token_count]


def _align_rows(tensor: Tensor, row_count: int) -> Tensor:
    """Return ``tensor`` contiguous and aligned, with ``row_count`` rows. Added rows reach only their own outputs."""
    if tensor.shape[0] == row_count and tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT_BYTES:
        return tensor
    padded = tensor.new_empty((row_count, *tensor.shape[1:]))
    padded[: tensor.shape[0]].copy_(tensor)
    return padded


def view_as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat uint8 view of a contiguous tensor."""
    return tensor.view(-1).view(torch.uint8)
