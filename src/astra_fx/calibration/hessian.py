"""Accumulation of a layer's Hessian, and of the error correction terms, from observed inputs."""

from __future__ import annotations

import torch
from torch import Tensor

from astra_fx.calibration.compute_dtype import get_fast_dtype, matmul_in_dtype
from astra_fx.calibration.observer import Observation
from astra_fx.sparsity.layouts import Axes

DAMPING_ROWS = 4.0
GATED_FLOOR = 0.03
_MIN_ACTIVATION = -0.3
"""Lower bound on the outputs of ReLU, GELU and SiLU."""
_PANEL_WIDTH = 384


def accumulate_gram(gram: Tensor, rows: Tensor) -> None:
    """Add the upper block triangle of ``rows^T rows`` to ``gram``. The lower triangle follows by symmetry."""
    for start in range(0, rows.shape[2], _PANEL_WIDTH):
        gram[:, start : start + _PANEL_WIDTH, start:].baddbmm_(
            rows[:, :, start : start + _PANEL_WIDTH].mT, rows[:, :, start:]
        )


class HessianAccumulator:
    """Running sums over the input rows of one weight, or of several weights that share an input."""

    def __init__(self, axes: Axes, device: torch.device) -> None:
        self.axes = axes
        matrix_count, _, in_features = axes.to_matrices(torch.empty(axes.shape, device="meta")).shape
        self.gram = torch.zeros(matrix_count, in_features, in_features, device=device)
        self.row_counts = torch.zeros(matrix_count, device=device)
        self.is_gated = True
        """Whether a feature can be zero on all samples, as in a convolution or after an activation."""
        self.unobserved_indices: list[int] = []
        """Indices of the matrices that received no non-zero input. Set by `finalize_statistics`."""
        self.drift: Tensor | None = None
        """``(X_dense - X)^T X``"""
        self.cross: Tensor | None = None
        """``(stream_dense - stream)^T X``"""

    def add_observation(self, observation: Observation, dense_inputs: Tensor | None = None) -> None:
        """Accumulate ``observation``. ``dense_inputs`` is the dense model's input to the same matmul, if known."""
        drifts = None
        if dense_inputs is not None and dense_inputs.shape == observation.inputs.shape:
            drifts = observation._replace(inputs=dense_inputs - observation.inputs).iter_rows(self.axes)
        for rows in observation.iter_rows(self.axes):
            self._accumulate_rows(observation, rows)
            if drifts:
                drift = matmul_in_dtype(next(drifts).mT, rows, get_fast_dtype(rows.device))
                self.drift = drift if self.drift is None else self.drift.add_(drift)

    def add_residual(self, observation: Observation, stream: Tensor, dense_stream: Tensor) -> None:
        """Accumulate an ``observation`` whose output is added to the residual stream.

        ``stream`` and ``dense_stream`` are the sums in the pruned and the dense model. Consumers of the stream
        normalize it, so each row is weighted by the inverse of its norm in ``dense_stream``.
        """
        [rows] = observation.iter_rows(self.axes)
        dense_stream = dense_stream.reshape(1, rows.shape[1], -1).float()
        row_norms = torch.linalg.vector_norm(dense_stream, dim=2, keepdim=True)
        row_weights = (row_norms.median() / row_norms).nan_to_num(1.0).clamp_max(2)
        rows = rows * row_weights
        self._accumulate_rows(observation, rows)
        cross = matmul_in_dtype(
            ((dense_stream - stream.reshape_as(dense_stream)) * row_weights).mT, rows, get_fast_dtype(rows.device)
        )
        self.cross = cross if self.cross is None else self.cross.add_(cross)

    def _accumulate_rows(self, observation: Observation, rows: Tensor) -> None:
        matrix_slice = slice(observation.matrix_index, observation.matrix_index + len(rows))
        accumulate_gram(self.gram[matrix_slice], rows)
        self.is_gated = self.is_gated and (
            self.axes.is_conv or not rows.numel() or float(observation.inputs.amin()) >= _MIN_ACTIVATION
        )
        self.row_counts[matrix_slice] += rows.shape[1]
        if not self.gram.diagonal(dim1=1, dim2=2).sum().isfinite():
            raise ValueError(f"the input of {observation.name} holds a NaN or an infinity")

    def finalize_statistics(self) -> None:
        """Convert the sums to means. A matrix without inputs gets the identity, which gives magnitude pruning."""
        counts = self.row_counts.clamp_min(1)[:, None, None]
        self.gram = self.gram.triu_().add_(self.gram.triu(1).mT).div_(counts)
        diagonal = self.gram.diagonal(dim1=1, dim2=2)
        self.unobserved_indices = (diagonal.amax(1) == 0).nonzero().flatten().tolist()
        diagonal[self.unobserved_indices] = 1
        for correction_term in (self.drift, self.cross):
            if correction_term is not None:
                correction_term.div_(counts)

    def compute_damping(self) -> float:
        """Return the damping. It increases as the rows per input feature decrease, since a noisy Hessian overfits."""
        return min(1.0, max(0.01, DAMPING_ROWS * self.gram.shape[1] / max(1.0, float(self.row_counts.mean()))))

    def get_damping_floor(self) -> float:
        """Return the additional damping for features that are almost always zero in the calibration data."""
        return GATED_FLOOR if self.is_gated else 0.0

    def get_fallback_reason(self) -> str | None:
        """Return the report's note about missing or insufficient calibration data, or None."""
        if self.unobserved_indices:
            subject = (
                "it" if len(self.unobserved_indices) == len(self.row_counts) else f"matrices {self.unobserved_indices}"
            )
            return f"no data reached {subject}: pruned by magnitude"
        row_count, in_features = int(self.row_counts.min()), self.gram.shape[1]
        return (
            f"only {row_count} rows for {in_features} inputs: the Hessian is damped heavily"
            if row_count < in_features
            else None
        )
