"""Storing bytes four to an int32, since TensorRT documents Gather and Cast for int32 but not for int8."""

from __future__ import annotations

import numpy as np

from astra_fx.export.onnx.builder import GraphBuilder


def pack_bytes(array: np.ndarray) -> np.ndarray:
    """Pack integers in [-128, 127] into int32 words. Byte ``k`` of the words holds quarter ``k`` of the last axis."""
    padded = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % 4)])
    *low_bytes, words = (quarter.astype(np.int32) for quarter in np.split(padded, 4, axis=-1))
    for byte in reversed(low_bytes):
        words = words * 256 + (byte + 128)
    return words


def add_unpack_nodes(builder: GraphBuilder, words: str, size: int) -> str:
    """Add the inverse of `pack_bytes`, with an int32 output. ``size`` is the last axis's length before packing."""
    base, offset = (builder.add_constant(np.array(value, np.int32)) for value in (256, 128))
    quarters = []
    for _ in range(3):
        remainder = builder.add_node("Mod", words, base)
        quarters.append(builder.add_node("Sub", remainder, offset))
        words = builder.add_node("Div", builder.add_node("Sub", words, remainder), base)
    padded = builder.add_node("Concat", *quarters, words, axis=-1)
    return builder.add_node("Slice", padded, *(builder.add_constant(np.array([value])) for value in (0, size, -1)))
