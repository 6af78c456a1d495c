"""Storing an ONNX file's initializers as a bit mask and values, or in 16 bits, which runtimes expand on loading."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from astra_fx.export.bitmask import BitmaskTensor
from astra_fx.export.onnx.builder import GraphBuilder
from astra_fx.export.onnx.byte_packing import add_unpack_nodes, pack_bytes
from astra_fx.kernels.onnxruntime.opset import DOMAIN

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_BLOCK_SIZE = 4096
"""Mask bits in one CumSum. TensorRT has that operator only for floats, which count exactly only up to a limit."""
_MIN_SAVED_BYTES = 8192
"""The saving that offsets the size of the decoding nodes."""


def clear_negative_zeros(model: onnx.ModelProto) -> None:
    """Replace ``-0.0`` by ``0.0`` in weights.

    Folding in a negative scale leaves ``-0.0``, which neither TensorRT nor `compact_initializers` treats as zero.
    """
    for initializer in model.graph.initializer:
        if initializer.data_type in _FLOAT_TYPES and len(initializer.dims) >= 2:
            array = numpy_helper.to_array(initializer)
            bits = array.view(f"i{array.itemsize}")
            if (is_negative_zero := bits == np.iinfo(bits.dtype).min).any():
                initializer.CopyFrom(
                    numpy_helper.from_array((bits * ~is_negative_zero).view(array.dtype), initializer.name)
                )


def compact_initializers(model: onnx.ModelProto) -> None:
    """Replace, in place, each initializer that packing makes smaller and that only standard operators read.

    The cumulative sum of the mask's bits, times each bit, indexes the values, to which a zero is prepended.
    """
    graph, builder = model.graph, GraphBuilder(model.graph, "astra_fx.compact")
    library_inputs = {name for node in graph.node if node.domain == DOMAIN for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        initializer = graph.initializer[index]
        if initializer.data_type not in (*_FLOAT_TYPES, TensorProto.INT8) or initializer.name in library_inputs:
            continue
        array, name = numpy_helper.to_array(initializer), initializer.name
        packed = BitmaskTensor.from_dense(torch.tensor(array.view(f"i{array.itemsize}")))
        mask, values = packed.mask.numpy(), packed.values.numpy()
        if mask.nbytes + values.nbytes + _MIN_SAVED_BYTES > array.nbytes or array.size >= 2**31:
            continue
        indices = _add_index_nodes(builder, mask, array.shape)
        values = np.concatenate([np.zeros(1, values.dtype), values]).view(array.dtype)
        if initializer.data_type == TensorProto.INT8:
            integers = add_unpack_nodes(builder, builder.add_constant(pack_bytes(values)), len(values))
            floats = builder.add_node("Cast", builder.add_node("Gather", integers, indices), to=TensorProto.FLOAT)
            identity_qparams = builder.add_constant(np.array(1, np.float32)), builder.add_constant(np.array(0, np.int8))
            builder.add_node("QuantizeLinear", floats, *identity_qparams, output=name)
        else:
            builder.add_node("Gather", builder.add_constant(values), indices, output=name)
        del graph.initializer[index]
    for node in reversed(builder.nodes):
        graph.node.insert(0, node)


def narrow_initializers(model: onnx.ModelProto) -> None:
    """Store in 16 bits, in place, each large float32 initializer for which that is exact. Runtimes fold the Cast."""
    for initializer in model.graph.initializer:
        if initializer.data_type != TensorProto.FLOAT or math.prod(initializer.dims) * 2 < _MIN_SAVED_BYTES:
            continue
        array, name = numpy_helper.to_array(initializer), initializer.name
        for dtype in map(helper.tensor_dtype_to_np_dtype, (TensorProto.BFLOAT16, TensorProto.FLOAT16)):
            with np.errstate(over="ignore"):
                narrowed = array.astype(dtype)
            if np.array_equal(narrowed.astype(np.float32), array):
                initializer.CopyFrom(numpy_helper.from_array(narrowed, f"{name}.16_bit"))
                model.graph.node.insert(0, helper.make_node("Cast", [initializer.name], [name], to=TensorProto.FLOAT))
                break


def add_expansion_nodes(builder: GraphBuilder, mask: str, values: str, shape: Sequence[int], dtype: Any) -> str:
    """Add nodes that decode the uint8 ``mask`` and the ``values`` of a `BitmaskTensor`. TensorRT cannot run them."""
    bits = _add_bit_nodes(builder, builder.add_node("Cast", mask, to=TensorProto.INT32), np.int32, -1)
    ranks = builder.add_node("CumSum", bits, builder.add_constant(np.array(0)))
    padded_values = builder.add_node("Concat", builder.add_constant(np.zeros(1, dtype)), values, axis=0)
    elements = builder.add_node("Gather", padded_values, builder.add_node("Mul", ranks, bits))
    return _add_crop_nodes(builder, elements, shape)


def _add_bit_nodes(builder: GraphBuilder, mask_bytes: str, dtype: Any, *shape: int) -> str:
    table = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little").astype(dtype)
    bits = builder.add_node("Gather", builder.add_constant(table), mask_bytes)
    return builder.add_node("Reshape", bits, builder.add_integers(*shape))


def _add_crop_nodes(builder: GraphBuilder, vector: str, shape: Sequence[int]) -> str:
    elements = builder.add_node("Slice", vector, builder.add_integers(0), builder.add_integers(math.prod(shape)))
    return builder.add_node("Reshape", elements, builder.add_integers(*shape))


def _add_index_nodes(builder: GraphBuilder, mask: np.ndarray, shape: tuple[int, ...]) -> str:
    """Add nodes that compute a tensor of ``shape`` with each set bit's one-based rank in ``mask``, and 0 elsewhere."""
    mask = np.pad(mask, (0, -len(mask) % (_BLOCK_SIZE // 8)))
    block_counts = np.bitwise_count(mask).reshape(-1, _BLOCK_SIZE // 8).sum(1)
    block_offsets = (block_counts.cumsum() - block_counts).astype(np.int32)[:, None]
    signed_bytes = add_unpack_nodes(builder, builder.add_constant(pack_bytes(mask.astype(np.int16) - 128)), len(mask))
    mask_bytes = builder.add_node("Add", signed_bytes, builder.add_constant(np.array(128, np.int32)))
    bits = _add_bit_nodes(builder, mask_bytes, np.float32, -1, _BLOCK_SIZE)
    counts = builder.add_node(
        "Cast", builder.add_node("CumSum", bits, builder.add_constant(np.array(1))), to=TensorProto.INT32
    )
    ranks = builder.add_node("Add", counts, builder.add_constant(block_offsets))
    indices = builder.add_node("Mul", ranks, builder.add_node("Cast", bits, to=TensorProto.INT32))
    return _add_crop_nodes(builder, builder.add_node("Reshape", indices, builder.add_integers(-1)), shape)
