"""Unpickles the weights of a model that release 0.2.0 accelerated."""

from __future__ import annotations

import functools
import json
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx.kernels.cpu.int8_embedding import Int8EmbeddingKernel
from astra_fx.kernels.cpu.packing import pack_matrix, unpack_values
from astra_fx.kernels.cpu.packing_format import PackingFormat, compute_weight_layout
from astra_fx.kernels.packed_tensor import PackedTensor, WeightDescriptor, repack_weight
from astra_fx.kernels.problem import GemmProblem, MatmulSpec

_ISA_NAMES = {"8": "avx_vnni", "16": "avx512_bf16"}
"""By lane count, an instruction set whose groups have the stored layout, and that has no corrections."""


def parse_legacy_format(name: str) -> PackingFormat:
    """Return the format whose groups have the layout of a stored ``{dtype}_{kept}_{window}_{lane count}``."""
    prefix, _, lane_count = name.rpartition("_")
    return PackingFormat.parse(f"{prefix}_{_ISA_NAMES[lane_count]}")


class _LegacyEmbeddingTensor(PackedTensor):
    """Computes on first use the ``packed_*`` attributes that an exported program indexes for an embedding lookup."""

    stored_format: PackingFormat

    @property
    def _qparams(self) -> Any:
        return self.descriptor.problem.qparams

    @functools.cached_property
    def packed_row_scales(self) -> Tensor:
        return self._qparams.row_scales

    @functools.cached_property
    def packed_input_scales(self) -> Tensor:
        return self._qparams.input_scales

    @property
    def packed_values(self) -> Tensor:
        spec = self.descriptor.spec
        if self.descriptor.kernel is Int8EmbeddingKernel:
            return Int8EmbeddingKernel.split_data(self.packed_data, spec)[0]
        return unpack_values(
            self.packed_data, PackingFormat.parse(spec.variant), spec.out_features[0], spec.in_features
        )

    @property
    def packed_tiles(self) -> Tensor:
        return self._stored_sections[0]

    @property
    def packed_row_constants(self) -> Tensor:
        return self._stored_sections[1]

    @functools.cached_property
    def _stored_sections(self) -> tuple[Tensor, Tensor]:
        values = self.packed_values
        data = pack_matrix(values, self.stored_format, self.packed_row_scales, self.packed_input_scales)
        layout = compute_weight_layout(self.stored_format.info, *values.shape)
        tiles = data[: layout.input_scales].view(layout.group_count, layout.chunk_count, -1)
        scales_and_sums = data[layout.row_scales : layout.correction_starts].view(torch.int32)
        return tiles, scales_and_sums.view(2, layout.group_count, -1).transpose(0, 1).contiguous()


def restore_legacy_weight(
    values: Any, dtype: torch.dtype, device: torch.device, packing: Any, was_trainable: bool
) -> nn.Parameter:
    """Return the weight, packed for this machine if its kernel supports that, and otherwise dense.

    ``values`` is a NumPy array of the dense weight's bytes. ``packing`` is a namespace with the pickled attributes.
    """
    weight = nn.Parameter(torch.from_numpy(values).view(dtype).to(device), was_trainable)
    stored = packing.operation
    problem = GemmProblem(
        stored.axes, stored.stride, stored.dilation, stored.padding, stored.pads_with_zeros, stored.grid
    )
    spec = MatmulSpec("", problem.in_features, (problem.out_features,))  # Packing computes the actual one.
    weight = repack_weight(weight, WeightDescriptor(packing.kernel, problem, spec, dtype))
    if not (isinstance(weight, PackedTensor) and packing.kernel.supports_embedding):
        return weight
    embedding = _LegacyEmbeddingTensor(weight.packed_data, weight.descriptor).to_parameter(was_trainable)
    if packing.form:  # The JSON program of a matmul kernel, with one stage.
        embedding.stored_format = parse_legacy_format(json.loads(packing.form)[0]["form"])
    return embedding
