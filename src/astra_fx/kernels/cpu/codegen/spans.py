"""Vectorized loops over arrays of any length, which never access an element past the end."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from astra_fx.kernels.cpu.codegen.builder import Builder
from astra_fx.kernels.cpu.codegen.values import F32, I16, I32, Value, get_type_suffix

UNROLL = 4
"""The vectors of an unrolled span. LLVM interleaves their instructions, which hides latency."""


@dataclass(frozen=True)
class Span:
    """``lane_count`` consecutive elements from ``index``. With ``active_count``, only that many exist."""

    builder: Builder
    index: Value
    lane_count: int
    active_count: Value | None = None

    def create_constant(self, number: float) -> Value:
        """Return a float32 vector of the span's length."""
        return self.builder.to_value(number, ir.VectorType(F32, self.lane_count))

    def create_mask(self) -> Value:
        """Return the mask of the elements that exist."""
        assert self.active_count is not None
        lanes = ir.VectorType(I32, self.lane_count)(list(range(self.lane_count)))
        return self.index.wrap_value(lanes) < self.active_count.convert_type(I32)

    def fill_inactive(self, values: Value, number: float) -> Value:
        """Return ``values`` with ``number`` in the lanes past the end."""
        return values if self.active_count is None else self.create_mask().select_value(values, number)

    def load_value(self, element_type: Any, array: Value, *, is_padded: bool = False) -> Value:
        """Load the span of ``array``. Lanes past the end are zero, unless the array ``is_padded`` to whole vectors."""
        b, vector_type = self.builder, ir.VectorType(element_type, self.lane_count)
        offset = self.index * _get_size(element_type)
        if self.active_count is None or is_padded:
            return b.load_value(vector_type, array, offset)
        operands = b.to_pointer(array, offset), b.to_value(1, I32), self.create_mask(), b.to_value(0, vector_type)
        return b.call_symbol(f"llvm.masked.load.{get_type_suffix(vector_type)}.p0", *operands, return_type=vector_type)

    def store_value(self, values: Value, array: Value, *, is_padded: bool = False) -> None:
        """Store the span of ``array``. If the array ``is_padded`` to whole vectors, all lanes are written."""
        b, offset = self.builder, self.index * _get_size(values.type.element)
        if self.active_count is None or is_padded:
            b.store_value(values, array, offset)
            return
        operands = values, b.to_pointer(array, offset), b.to_value(1, I32), self.create_mask()
        b.call_symbol(f"llvm.masked.store.{get_type_suffix(values.type)}.p0", *operands, return_type=ir.VoidType())

    def load_floats(self, array: Value, item_bytes: int | Value) -> Value:
        """Load float32 (``item_bytes`` is 4) or bfloat16 (2) elements as float32."""
        if isinstance(item_bytes, Value):
            values = self.builder.create_variable(self.create_constant(0))
            for is_float32 in self.builder.branch_on(item_bytes == 4):
                values.set_value(self.load_floats(array, 4 if is_float32 else 2))
            return values.get_value()
        if item_bytes == 4:
            return self.load_value(F32, array)
        return (self.load_value(I16, array).convert_type(I32, signed=False) << 16).cast_bits(
            ir.VectorType(F32, self.lane_count)
        )

    def store_floats(self, values: Value, array: Value, item_bytes: int | Value, *, is_padded: bool = False) -> None:
        """Store float32 values as float32, or as bfloat16 rounded to the nearest even."""
        if isinstance(item_bytes, Value):
            for is_float32 in self.builder.branch_on(item_bytes == 4):
                self.store_floats(values, array, 4 if is_float32 else 2, is_padded=is_padded)
            return
        if item_bytes == 2:
            bits = values.cast_bits(ir.VectorType(I32, self.lane_count))
            values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).convert_type(I16)
        self.store_value(values, array, is_padded=is_padded)


def _get_size(element_type: Any) -> int:
    return 4 if element_type == F32 else element_type.width // 8


def loop_spans(b: Builder, element_count: Value, *, unroll: bool = True) -> Iterator[Span]:
    """Emit the body for unrolled spans, for single vectors, and for the masked remainder."""
    start = b.to_value(0)
    for lane_count in [UNROLL * b.lane_count] * unroll + [b.lane_count]:
        stop = element_count & -lane_count
        for index in b.loop_range(stop, start=start, step=lane_count):
            yield Span(b, index, lane_count)
        start = stop
    with b.branch_if(start < element_count):
        yield Span(b, start, b.lane_count, element_count - start)


class Reduction:
    """Accumulates the values of spans. ``combine`` has to be associative, with ``identity`` as its identity."""

    def __init__(self, b: Builder, combine: Any, identity: float, vector_type: Any = None) -> None:
        self.combine, self.lane_count = combine, b.lane_count
        self.partials = [b.create_variable(identity, vector_type or b.floats) for _ in range(UNROLL)]

    def add_values(self, values: Value) -> None:
        """Accumulate the values of one span."""
        for partial, start in zip(self.partials, range(0, values.lane_count, self.lane_count), strict=False):
            partial.set_value(self.combine(partial, values.shuffle_lanes(range(start, start + self.lane_count))))

    def get_result(self) -> Value:
        """Return the scalar result."""
        first, second, third, fourth = self.partials
        combined = self.combine(self.combine(first, second), self.combine(third, fourth))
        return combined.reduce_lanes(self.combine).extract_lane(0)


def fill_bytes(b: Builder, target: Value, byte_count: Value, byte: Value) -> None:
    """Set ``byte_count`` bytes to an ``i8`` value. The write may run up to one vector past the end."""
    for offset in b.loop_range(byte_count, step=b.vector_bytes):
        b.store_value(byte.broadcast_scalar(b.vector_bytes), target, offset)
