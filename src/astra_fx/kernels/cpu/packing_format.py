"""The memory layout of a packed CPU weight.

Output rows lie along the lanes of a vector, which is a *tile*. A *group* of tiles is multiplied at once. The
microkernel broadcasts a *window* of inputs, selects each row's inputs from it with one shuffle, and accumulates.

A group is a sequence of *chunks*. A chunk has one vector of positions per tile, unless the format is dense, and
then one vector of values per tile for each of its *fields*. The position of a value within its window is the bit
field of that number in the matching element of the positions.

Without VNNI, ``vpmaddubsw`` adds two adjacent products in 16 bits. Packing pairs each window's largest value with
its smallest. If a pair could still saturate, the excess moves to the group's *corrections*: single weights that the
microkernel adds last. Sums are therefore exact for all weights and activations.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from astra_fx._utils.math import ceil_div, round_up
from astra_fx.kernels.cpu.isa import INSTRUCTION_SETS, InstructionSet
from astra_fx.kernels.cpu.structs import FormatInfo

ACTIVATION_BYTES = {"int8": 1, "int16": 2, "bfloat16": 2, "float32": 4, "narrow": 4}
"""By format dtype. ``narrow`` multiplies in float32 and stores the values of two fields as a bfloat16 pair."""
SPARSE_WINDOWS = {
    1: ((4, 16), (4, 8), (8, 16)),
    2: ((2, 8), (4, 16), (2, 4), (4, 8), (8, 16)),
    4: ((1, 4), (2, 8), (4, 16), (2, 4), (4, 8), (8, 16)),
}
"""``(kept, window)`` by activation size, fastest first."""
CORRECTION_BYTES = 8
MAX_INT8_IN_FEATURES = 2**31 // (255 * 127)
"""A longer sum could overflow an int32."""


@dataclass(frozen=True)
class PackingFormat:
    """Stores ``kept`` of every ``window`` weights for the microkernel of ``isa``."""

    dtype: str
    kept: int
    window: int
    isa: InstructionSet

    @classmethod
    def list_sparse(cls, dtype: str, isa: InstructionSet) -> list[PackingFormat]:
        """Return the sparse formats of a dtype, fastest first."""
        return [cls(dtype, kept, window, isa) for kept, window in SPARSE_WINDOWS[ACTIVATION_BYTES[dtype]]]

    @classmethod
    def create_dense(cls, dtype: str, isa: InstructionSet) -> PackingFormat:
        """Return the format that stores every weight."""
        window = 4 // ACTIVATION_BYTES[dtype]
        return cls(dtype, window, window, isa)

    @classmethod
    def parse(cls, name: str) -> PackingFormat:
        """The inverse of `name`."""
        dtype, kept, window, isa_name = name.split("_", 3)
        return cls(dtype, int(kept), int(window), INSTRUCTION_SETS[isa_name])

    @property
    def name(self) -> str:
        """Such as ``int8_4_8_avx2``."""
        return f"{self.dtype}_{self.kept}_{self.window}_{self.isa.name}"

    @property
    def is_dense(self) -> bool:
        """Whether the format stores no positions."""
        return self.kept == self.window

    @functools.cached_property
    def info(self) -> FormatInfo:
        """The derived sizes, with no microkernel address."""
        item_bytes, is_wide = ACTIVATION_BYTES[self.dtype], self.isa.lane_count == 16
        position_bits = 2 if (item_bytes, self.window) == (4, 4) else 4
        field_count = 4 if self.is_dense else 8 * item_bytes // position_bits
        # A broadcast of 16 bytes or more is expensive, so more tiles share it.
        tile_count = 4 if is_wide and (self.is_dense or self.window * item_bytes >= 16) else 2
        value_bytes = 2 if self.dtype == "narrow" else item_bytes
        vector_count = field_count * value_bytes // item_bytes + (not self.is_dense)
        return FormatInfo(
            item_bytes=item_bytes,
            value_bytes=value_bytes,
            kept=self.kept,
            window=self.window,
            position_bits=position_bits,
            field_count=field_count,
            group_rows=tile_count * self.isa.lane_count,
            chunk_inputs=self.window * field_count * 4 // (self.kept * item_bytes),
            chunk_bytes=vector_count * tile_count * self.isa.lane_count * 4,
            pass_tokens=4 if not is_wide else 6 if self.is_dense else 16 // tile_count,
            has_corrections=int(self.dtype == "int8" and not self.isa.has_vnni),
        )


class WeightLayout(NamedTuple):
    """The sections of a packed weight, as byte offsets. The groups start at 0. Only int8 has further sections."""

    group_count: Any
    chunk_count: Any
    group_bytes: Any
    input_scales: Any
    """float32, one per input."""
    row_scales: Any
    """float32, one per padded row."""
    row_sums: Any
    """int32, one per padded row."""
    correction_starts: Any
    """int64: the index of each group's first correction, and then their total."""
    corrections: Any
    """Each is an int32 input index, an int16 byte offset into the group's sums, and an int16 value."""


def compute_weight_layout(info: Any, out_features: Any, in_features: Any) -> WeightLayout:
    """Return the layout for a `FormatInfo` of Python integers, or for a view of one in generated code."""
    group_count, chunk_count = ceil_div(out_features, info.group_rows), ceil_div(in_features, info.chunk_inputs)
    group_bytes, is_int8 = chunk_count * info.chunk_bytes, info.item_bytes & 1
    input_scales = group_count * group_bytes
    row_scales = input_scales + is_int8 * round_up(4 * in_features, 64)
    row_sums = row_scales + is_int8 * 4 * group_count * info.group_rows
    correction_starts = 2 * row_sums - row_scales
    corrections = correction_starts + is_int8 * 8 * (group_count + 1)
    sections = input_scales, row_scales, row_sums, correction_starts, corrections
    return WeightLayout(group_count, chunk_count, group_bytes, *sections)


def compute_max_packed_bytes(info: Any, out_features: Any, in_features: Any) -> Any:
    """Return the capacity that packing needs: the size with a correction for every pair of values."""
    pair_count = out_features * ceil_div(in_features, info.window) * (info.kept // 2)
    fixed_bytes = compute_weight_layout(info, out_features, in_features).corrections
    return fixed_bytes + info.has_corrections * pair_count * CORRECTION_BYTES
