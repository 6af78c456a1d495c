"""The layout of a CUDA weight's packed data.

The data is int32, so that inductor reads the float32 scales with a bit cast. An 8-bit weight starts with its row
scales and its input scales. One section for each layout in the schedule follows.
"""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from astra_fx._utils.math import round_up
from astra_fx.kernels.cuda.tuning import Schedule
from astra_fx.kernels.problem import MatmulSpec

_SECTION_ALIGNMENT_BYTES = 256


class MergedRows(NamedTuple):
    """A weight's position in a matrix that it shares with its siblings. Its variant ends with `suffix`."""

    key: str
    """A checksum of the shared data, so that a graph may read it through any of the siblings."""
    start: int
    total_count: int

    @property
    def suffix(self) -> str:
        """The position as text."""
        return f"@{self.key},{self.start},{self.total_count}"


def get_stored_spec(spec: MatmulSpec) -> tuple[MatmulSpec, MergedRows | None]:
    """Return the spec of the whole matrix in the data of the first weight and, if it is merged, its position."""
    packing_format, _, suffix = spec.packing_format.partition("@")
    if not suffix:
        return spec, None
    key, start, total_count = suffix.split(",")
    rows = MergedRows(key, int(start), int(total_count))
    return spec._replace(packing_format=packing_format, out_features=(rows.total_count,)), rows


@dataclass(frozen=True)
class CudaFormat:
    """Its `variant` is part of an exported program, so serving needs no timing."""

    dtype: torch.dtype
    schedule: Schedule
    sections: dict[str, tuple[int, int]]
    """The start and the end of each layout, in bytes."""

    @property
    def variant(self) -> str:
        """The format as text."""
        return json.dumps([str(self.dtype).removeprefix("torch."), self.schedule, self.sections])

    @staticmethod
    @functools.cache
    def parse(variant: str) -> CudaFormat:
        """The inverse of `variant`."""
        dtype_name, schedule, sections = json.loads(variant.partition("@")[0])
        bounds = {layout: (start, end) for layout, (start, end) in sections.items()}
        return CudaFormat(getattr(torch, dtype_name), tuple(map(tuple, schedule)), bounds)

    def select_layout(self, token_count: int) -> str:
        """Return the layout that serves ``token_count``."""
        return next(layout for minimum, layout in reversed(self.schedule) if token_count >= minimum)

    def get_section(self, data: Tensor, layout: str) -> Tensor:
        """Return a view of the bytes of one layout."""
        start, end = self.sections[layout]
        return data.view(torch.uint8)[start:end]


def join_sections(scales: list[Tensor], sections: dict[str, Tensor]) -> tuple[dict[str, tuple[int, int]], Tensor]:
    """Return `CudaFormat.sections` and the packed data, for float32 ``scales`` and the bytes of each layout."""
    bounds, end = {}, sum(vector.nbytes for vector in scales)
    for layout, section in sections.items():
        start = round_up(end, _SECTION_ALIGNMENT_BYTES)
        bounds[layout] = start, (end := start + len(section))
    data = next(iter(sections.values())).new_zeros(round_up(end, _SECTION_ALIGNMENT_BYTES))
    if scales:
        header = torch.cat([vector.to(data.device) for vector in scales]).view(torch.uint8)
        data[: len(header)] = header
    for layout, section in sections.items():
        data[slice(*bounds[layout])] = section
    return bounds, data.view(torch.int32)


def get_row_scales(data: Tensor, out_features: int) -> Tensor:
    """Return a view of an 8-bit weight's row scales."""
    return data[:out_features].view(torch.float32)


def get_input_scales(data: Tensor, out_features: int, in_features: int) -> Tensor:
    """Return a view of an 8-bit weight's input scales."""
    return data[out_features : out_features + in_features].view(torch.float32)
