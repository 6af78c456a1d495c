"""Distinguishing a trained weight from a newly initialized one."""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch import Tensor

_MAX_VECTOR_COUNT = 128
_Z_THRESHOLD, _Z_THRESHOLD_AMONG_TRAINED = 6, 2
_MIN_EFFECT_SIZE = 0.05
_MAX_ORTHOGONAL_RATIO = 0.1


def is_likely_trained(weight: Tensor, *, among_trained: bool = False) -> bool:
    """Return whether the row correlations of ``weight`` differ from those of every common initialization.

    Independent random vectors of length ``n`` have a mean squared correlation of ``1 / n``, with a known standard
    error, and orthogonal vectors have 0. Training usually increases it, and occasionally decreases it.
    A small weight gives little evidence, so ``among_trained`` lowers the threshold when other weights are trained.
    """
    matrix = weight.detach().flatten(1) if weight.dim() > 1 else weight.detach()[None]
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    vectors = matrix[:: max(1, len(matrix) // _MAX_VECTOR_COUNT)][:_MAX_VECTOR_COUNT].float()
    vector_count, length = vectors.shape
    if vector_count < 2:
        return False
    vectors = F.normalize(vectors - vectors.mean(1, keepdim=True), dim=1)
    # The slices of a fused weight may be initialized with different variances, which reduces the effective length.
    variances = vectors.square().mean(0)
    squared_correlations = (vectors @ vectors.T).triu(1).square()
    expected = (variances.square().sum() * vector_count - vectors.pow(4).sum() / vector_count) / (vector_count - 1)
    pair_count = vector_count * (vector_count - 1) / 2
    ratio = float(squared_correlations.sum() / pair_count / expected.clamp_min(0.5 / length))
    z_threshold = _Z_THRESHOLD_AMONG_TRAINED if among_trained else _Z_THRESHOLD
    margin = max(_MIN_EFFECT_SIZE, z_threshold * math.sqrt(2 / pair_count))
    return ratio > 1 + margin or _MAX_ORTHOGONAL_RATIO < ratio < 1 - margin
