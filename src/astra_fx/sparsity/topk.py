"""Top-kappa selection in each scope without a full sort. Scores are non-negative and are ranked along dim 1."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_NETWORK_SIZE = 16
"""Scopes up to this size are ranked by a sorting network, and larger ones by a selection algorithm."""
_MIN_SAMPLED_SCOPE_SIZE = 1 << 15
_SAMPLING_STRIDE = 2_654_435_761
"""A large prime, so that the sample covers all columns of a matrix for any row length."""


class TopkPartition(NamedTuple):
    """The partition of each scope into the top kappa and the remainder."""

    upper: Tensor
    """The kappa-th largest score."""
    lower: Tensor
    """The (kappa+1)-th largest score."""
    is_pruned: list[Tensor]
    """For each index in the scope, whether its score is outside the top kappa."""


def apply_sorting_network(score: Tensor, kappa: int) -> TopkPartition:
    """Partition the small scopes of the float32 ``score`` at ``kappa`` with a fixed sequence of min and max.

    Non-negative floats order like their bit patterns, and integer min/max has no NaN branch. The lowest bits
    encode the index, so that exactly kappa scores are selected even with ties.
    """
    index_mask = (1 << (score.shape[1] - 1).bit_length()) - 1
    keys = [(column.view(torch.int32) | index_mask) - index for index, column in enumerate(score.split(1, dim=1))]
    top_keys: list[Tensor] = []
    for key in keys:
        for index, other in enumerate(top_keys):
            top_keys[index], key = torch.maximum(other, key), torch.minimum(other, key)
        top_keys = [*top_keys, key][: kappa + 1]
    upper, lower = ((key & ~index_mask).view(torch.float32) for key in top_keys[-2:])
    return TopkPartition(upper, lower, [key <= top_keys[-1] for key in keys])


def find_topk_boundary(score: Tensor, kappa: int) -> tuple[Tensor, Tensor]:
    """Return the kappa-th and (kappa+1)-th largest value in each scope of the float32 ``score``."""
    if score.shape[1] <= MAX_NETWORK_SIZE:
        upper, lower, _ = apply_sorting_network(score, kappa)
        return upper, lower
    pruned_count = score.shape[1] - kappa
    if score.device.type != "cpu":
        # kthvalue runs one thread block per scope, whereas topk distributes a long scope over the device.
        top_scores = score.topk(kappa + 1, dim=1, sorted=False).values
        boundary = top_scores.topk(2, dim=1, largest=False).values
        return boundary[:, 1:], boundary[:, :1]
    keys = score.view(torch.int32).numpy()
    if keys.shape[1] >= _MIN_SAMPLED_SCOPE_SIZE:
        pairs = np.apply_along_axis(_find_boundary_by_sampling, 1, keys, pruned_count)
        lower, upper = torch.from_numpy(pairs).view(torch.float32).split(1, 1)
        return upper, lower
    # NumPy's selection is vectorized, and several times faster than torch's.
    partitioned = torch.from_numpy(np.partition(keys, pruned_count - 1, axis=1)).view(torch.float32)
    return partitioned[:, pruned_count:].amin(1, keepdim=True), partitioned[:, pruned_count - 1 : pruned_count].clone()


def _find_boundary_by_sampling(keys: np.ndarray, pruned_count: int) -> np.ndarray:
    """Return the exact largest pruned and smallest kept key. A sample brackets them, so few ``keys`` are sorted."""
    sample_size = int(len(keys) ** (2 / 3))
    sample = np.sort(keys[np.arange(sample_size) * _SAMPLING_STRIDE % len(keys)])
    center, margin = pruned_count * sample_size // len(keys), 2 * math.isqrt(sample_size)
    lower_bound, upper_bound = sample[max(0, center - margin)], sample[min(sample_size - 1, center + margin)]
    is_above = keys > lower_bound
    candidates = np.sort(keys[np.flatnonzero(is_above & (keys < upper_bound))])
    first_rank = len(keys) - np.count_nonzero(is_above)

    def select_key(rank: int) -> np.integer:
        if first_rank <= rank < first_rank + len(candidates):
            return candidates[rank - first_rank]
        if np.count_nonzero(keys < lower_bound) <= rank < np.count_nonzero(keys <= upper_bound):
            return lower_bound if rank < first_rank else upper_bound  # The key ties with a bound, as zeros do.
        return np.partition(keys, rank)[rank]

    return np.array([select_key(pruned_count - 1), select_key(pruned_count)])


def compute_topk_mask(score: Tensor, kappa: int) -> Tensor:
    """Return a mask of exactly the ``kappa`` largest values in each scope of ``score``. Ties keep the lower index."""
    score = score.float()
    if score.shape[1] <= MAX_NETWORK_SIZE:
        return ~torch.cat(apply_sorting_network(score, kappa).is_pruned, dim=1)
    upper, lower = find_topk_boundary(score, kappa)
    mask = score > lower
    if (upper == lower).any():
        is_tied = score == lower
        mask |= is_tied & (is_tied.cumsum(1) <= kappa - mask.sum(1, keepdim=True))
    return mask
