"""The bitmask encoding of a sparse tensor: one bit per element, and the values whose bit is set.

It supports every pattern, and at 2:4 has the same size as two-bit indices. The round trip is exact, except that
``-0.0`` becomes ``+0.0``. It uses NumPy, because starting a JIT compiler takes longer than unpacking a billion weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK_SIZE = 1 << 18
"""Elements per chunk, so that a chunk's indices stay in the CPU cache."""


def _view_as_integers(tensor: Tensor) -> np.ndarray:
    return tensor.detach().view(-1).view(_INTEGER_DTYPES[tensor.itemsize]).numpy()


def _count_set_bits(mask: np.ndarray) -> int:
    aligned_size = len(mask) // 8 * 8
    words, remainder = mask[:aligned_size].view(np.uint64), mask[aligned_size:]
    return int(np.bitwise_count(words).sum() + np.bitwise_count(remainder).sum())


class BitmaskTensor:
    """A ``mask``, least significant bit first, and the nonzero ``values``, both in row-major order."""

    def __init__(self, mask: Tensor, values: Tensor, shape: Sequence[int]) -> None:
        """Raise ValueError if the arguments are inconsistent, so that nothing is allocated for an invalid ``shape``."""
        numel = math.prod(shape)
        has_valid_sizes = all(type(size) is int and 0 <= size < 2**62 for size in shape)
        if not has_valid_sizes or mask.dtype != torch.uint8 or mask.shape != ((numel + 7) // 8,):
            raise ValueError(f"mask: {mask.numel()} elements of {mask.dtype} cannot describe the shape {list(shape)}")
        if numel % 8 and int(mask[-1]) >> numel % 8:
            raise ValueError(f"mask: expected no set bit beyond element {numel}, got the last byte {int(mask[-1]):#x}")
        if values.shape != (value_count := _count_set_bits(mask.numpy()),):
            raise ValueError(f"values: expected {value_count} elements, one per set bit, got {values.numel()}")
        self.mask, self.values, self.shape, self.dtype = mask, values, torch.Size(shape), values.dtype

    @classmethod
    def from_dense(cls, tensor: Tensor) -> BitmaskTensor:
        """Encode ``tensor``."""
        bits = _view_as_integers(tensor.detach().cpu().contiguous())
        magnitudes = bits << 1 if tensor.is_floating_point() else bits  # The shift drops the sign bit.
        mask = np.packbits(magnitudes != 0, bitorder="little")
        packed = cls(torch.from_numpy(mask), torch.empty(_count_set_bits(mask), dtype=tensor.dtype), tensor.shape)
        for chunk, indices, values in packed._iterate_chunks(bits):
            chunk.take(indices, out=values, mode="wrap")  # The default mode would copy through a buffer.
        return packed

    def unpack_mask(self) -> Tensor:
        """Return a boolean tensor of ``shape`` that is True where a value is stored."""
        flags = np.unpackbits(self.mask.numpy(), count=self.shape.numel(), bitorder="little")
        return torch.from_numpy(flags.view(bool)).view(self.shape)

    def to_dense(self, out: Tensor | None = None) -> Tensor:
        """Return the decoded tensor. ``out`` must be a contiguous CPU tensor of the same shape and dtype."""
        out = torch.empty(self.shape, dtype=self.dtype) if out is None else out
        for chunk, indices, values in self._iterate_chunks(_view_as_integers(out)):
            chunk.fill(0)
            chunk[indices] = values
        return out

    def _iterate_chunks(self, bits: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each chunk of the dense ``bits``, the indices of its stored values, and those values."""
        mask, values = self.mask.numpy(), _view_as_integers(self.values)
        for start in range(0, len(bits), _CHUNK_SIZE):
            flags = np.unpackbits(mask[start // 8 :][: _CHUNK_SIZE // 8], bitorder="little")
            indices = np.flatnonzero(flags.view(bool))
            yield bits[start : start + _CHUNK_SIZE], indices, values[: len(indices)]
            values = values[len(indices) :]
