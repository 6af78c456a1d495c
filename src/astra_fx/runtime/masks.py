"""Frozen masks at one bit per weight, and their text encoding in a checkpoint."""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from astra_fx.runtime import compiler, multi_tensor, step

_BIT_VALUES = tuple(float(1 << bit) for bit in range(8))


def pack_mask(mask: Tensor) -> Tensor:
    """Pack a boolean tensor in row-major order into uint8 ``[bytes, 1]``, least significant bit first."""
    bits = torch.nn.functional.pad(mask.reshape(-1), (0, -mask.numel() % 8)).view(-1, 8)
    return (bits * _get_bit_values(mask).byte()).sum(1, keepdim=True, dtype=torch.uint8)


def unpack_mask(packed: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the boolean tensor of ``shape`` that `pack_mask` packed into ``packed``."""
    return step.unpack_bits(packed, _get_bit_values(packed)).view(-1)[: math.prod(shape)].view(*shape)


def apply_mask(values: Tensor, packed: Tensor, *, compiled: bool, gate: Tensor | None = None) -> None:
    """Zero ``values`` in place wherever ``packed`` has a set bit, unless ``gate``, a boolean scalar, is False."""
    if not (values.is_contiguous() and values.numel() % 8 == 0 and len(packed) > 1):
        values.masked_fill_(unpack_mask(packed if gate is None else packed * gate, values.shape), 0)
    elif gate is None:
        compiler.update_rows(step.zero_masked, values.view(-1, 8), packed, _get_bit_values(packed), compiled)
    else:
        # The gate is expanded to rows and applied after batching, so that it adds no kernel launch per small layer.
        def apply_gated_mask(rows: Tensor, packed: Tensor, gates: Tensor) -> None:
            compiler.update_rows(step.zero_masked, rows, packed * gates, _get_bit_values(packed), compiled)

        tensors = (values.view(-1, 8), packed, gate.expand_as(packed))
        multi_tensor.batch_call((apply_mask, compiled), apply_gated_mask, tensors, in_place=True)


def encode_tensor(tensor: Tensor) -> str:
    """Return the bytes of ``tensor`` as base64."""
    return base64.b64encode(tensor.cpu().numpy().tobytes()).decode("ascii")


def decode_tensor(text: str, dtype: torch.dtype) -> Tensor:
    """Return the flat CPU tensor of ``dtype`` that `encode_tensor` encoded as ``text``."""
    return torch.frombuffer(bytearray(base64.b64decode(text, validate=True)), dtype=dtype)


def _get_bit_values(tensor: Tensor) -> Tensor:
    return compiler.get_scalar_tensor(tensor.device, _BIT_VALUES)
