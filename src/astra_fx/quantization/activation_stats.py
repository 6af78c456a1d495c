"""The statistics of a layer's input that quantization needs."""

from __future__ import annotations

import torch
from torch import Tensor

from astra_fx.calibration.compute_dtype import get_fast_dtype, matmul_in_dtype
from astra_fx.calibration.hessian import accumulate_gram
from astra_fx.calibration.observer import Observation
from astra_fx.sparsity.counting import is_finite
from astra_fx.sparsity.layouts import Axes

_MAX_HESSIAN_ROWS_PER_CALL = 1024
"""The Hessian uses at most this many rows of each call. The ranges use all rows."""
_SAMPLE_ROW_COUNT = 256


class ActivationStats:
    """The range, Hessian and a row sample of one input, which several layers may share.

    For a convolution, ``conv_weight`` is the weight matrix, from which the output range is computed.
    """

    def __init__(self, axes: Axes, device: torch.device, conv_weight: Tensor | None) -> None:
        self.axes, self.conv_weight = axes, conv_weight
        in_features = axes.to_matrices(torch.empty(axes.shape, device="meta")).shape[2]
        self._gram = torch.zeros(1, in_features, in_features, device=device)
        self.input_min = self.input_max = torch.zeros(in_features, device=device)
        self.output_min = self.output_max = torch.zeros(axes.shape[axes.output_dim], device=device)
        self.sample = torch.zeros(0, in_features, device=device)
        """A uniform reservoir sample of the observed rows."""
        self._sample_keys = torch.zeros(0)
        self._generator = torch.Generator().manual_seed(0)

    def add_observation(self, observation: Observation) -> None:
        """Update the statistics with the input of one matmul."""
        for [rows] in observation.iter_rows(self.axes):
            if not len(rows):
                continue
            self.input_min, self.input_max = self.input_min.minimum(rows.amin(0)), self.input_max.maximum(rows.amax(0))
            if not is_finite(self.input_max - self.input_min):
                raise ValueError(f"the input of {observation.name} holds a NaN or an infinity")
            keys = torch.rand(len(rows), generator=self._generator)
            keys, row_indices = keys.topk(min(len(rows), _MAX_HESSIAN_ROWS_PER_CALL))
            selected_rows = rows[row_indices.to(rows.device)]
            accumulate_gram(self._gram, selected_rows[None])
            keys = torch.cat([self._sample_keys, keys])
            self._sample_keys, sample_indices = keys.topk(min(_SAMPLE_ROW_COUNT, len(keys)))
            self.sample = torch.cat([self.sample, selected_rows])[sample_indices.to(rows.device)]
            if self.conv_weight is not None:
                outputs = matmul_in_dtype(rows, self.conv_weight.T, get_fast_dtype(rows.device))
                self.output_min = self.output_min.minimum(outputs.amin(0))
                self.output_max = self.output_max.maximum(outputs.amax(0))

    def compute_hessian(self) -> Tensor:
        """Return the symmetric Hessian, up to a constant factor."""
        return self._gram[0].triu() + self._gram[0].triu(1).T

    def broadcast_channel_max(self, values: Tensor) -> Tensor:
        """Replace the per-feature ``values`` of a convolution by each channel's maximum over the kernel positions."""
        if not self.axes.is_conv:
            return values
        return values.view(-1, self.axes.shape[1]).amax(0).repeat(len(values) // self.axes.shape[1])
