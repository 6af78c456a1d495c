"""Per-scope operations: block norms, the top-kappa support, and the pattern and convergence checks.

A scope may span all weights of a pool, so each function takes parallel sequences of layouts and tensors, usually of
length 1.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from astra_fx.sparsity.counting import count_nonzeros, count_true, is_finite
from astra_fx.sparsity.layouts import Layout
from astra_fx.sparsity.topk import compute_topk_mask

NON_FINITE_MESSAGE = "holds a NaN or an infinity"
MAX_PRUNED_NORM_RATIO = 0.01
"""A weight has converged if masking it removes at most this fraction of its L2 norm."""


def concatenate_tensors(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Concatenate ``tensors`` along ``dim``. A single tensor is returned without a copy."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def tile_parts(layouts: Sequence[Layout], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tiles of each part, with its ``tensors`` concatenated along the block dimension."""
    tiles_by_part: dict[int, list[Tensor]] = {}
    for layout, tensor in zip(layouts, tensors, strict=True):
        tiles_by_part.setdefault(layout.part, []).append(layout.to_tiles(tensor))
    return [concatenate_tensors(tiles, 3) for tiles in tiles_by_part.values()]


def compute_block_norms(layouts: Sequence[Layout], magnitudes: Sequence[Tensor]) -> Tensor:
    """Return the L2 norm of each block of the non-negative ``magnitudes``, as ``[outer, size, inner, 1]``."""
    norms = [
        tiles if tiles.shape[3] == 1 else torch.linalg.vector_norm(tiles, dim=3, keepdim=True)
        for tiles in tile_parts(layouts, magnitudes)
    ]
    return concatenate_tensors(norms, 1)


def broadcast_to_weights(layouts: Sequence[Layout], block_values: Tensor) -> list[Tensor]:
    """Broadcast ``block_values``, shaped like the result of `compute_block_norms`, to the shape of each weight."""
    sizes_by_part = {layout.part: layout.tile_shape[1] for layout in layouts}
    values_by_part = dict(zip(sizes_by_part, block_values.split(list(sizes_by_part.values()), dim=1), strict=True))
    return [layout.from_tiles(values_by_part[layout.part]) for layout in layouts]


def compute_support(layouts: Sequence[Layout], magnitudes: Sequence[Tensor]) -> list[Tensor]:
    """Return masks of the kappa largest blocks of ``magnitudes`` in each scope: exactly kappa, even with ties."""
    norms = compute_block_norms(layouts, [magnitude.float() for magnitude in magnitudes])
    return broadcast_to_weights(layouts, compute_topk_mask(norms, layouts[0].kappa))


def _find_nonzero_blocks(layout: Layout, weight: Tensor) -> Tensor:
    """Return whether each block of ``weight`` contains a nonzero, as ``[outer, size, inner, 1]``."""
    is_nonzero = weight.detach().bool().reshape(layout.split)
    for dim, role in enumerate(layout.roles):
        if role == "block":
            is_nonzero = count_true(is_nonzero, dim).bool()
    return is_nonzero.permute(layout.order).reshape(*layout.tile_shape[:3], 1)


def _count_nonzero_blocks(layouts: Sequence[Layout], weights: Iterable[Tensor]) -> Tensor:
    """Return the number of nonzero blocks of ``weights`` in each scope."""
    remaining_by_part = Counter(layout.part for layout in layouts)
    partial_masks: dict[int, Tensor] = {}
    part_counts = []
    for layout, weight in zip(layouts, weights, strict=True):
        is_nonzero = _find_nonzero_blocks(layout, weight)
        if layout.part in partial_masks:
            is_nonzero = is_nonzero | partial_masks.pop(layout.part)
        remaining_by_part[layout.part] -= 1
        if remaining_by_part[layout.part]:
            partial_masks[layout.part] = is_nonzero
        else:
            part_counts.append(count_true(is_nonzero, 1))
    return part_counts[0] if len(part_counts) == 1 else torch.stack([counts.long() for counts in part_counts]).sum(0)


def is_within_kappa(layouts: Sequence[Layout], weights: Iterable[Tensor]) -> bool:
    """Return whether every scope of ``weights`` has at most kappa nonzero blocks. A NaN counts as nonzero."""
    return int(_count_nonzero_blocks(layouts, weights).amax()) <= layouts[0].kappa


def find_pattern_violation(layouts: Sequence[Layout], weights: Sequence[Tensor]) -> str | None:
    """Return a description of the first violation of ``layouts`` by ``weights``, or None if there is none."""
    for weight in weights:
        if not is_finite(weight):
            return f"{NON_FINITE_MESSAGE} at {(~weight.isfinite()).nonzero()[0].tolist()}"
    counts, first = _count_nonzero_blocks(layouts, weights), layouts[0]
    if int(counts.amax()) <= first.kappa:
        return None
    exceeds_kappa = counts > first.kappa
    scope_size = sum({layout.part: layout.tile_shape[1] for layout in layouts}.values())
    flat_index = first.from_tiles(exceeds_kappa).byte().argmax()
    position = [int(index) for index in torch.unravel_index(flat_index, first.shape)]
    block_count = int(first.from_tiles(counts)[tuple(position)])
    return (
        f"is not {first.name}: the scope at {position} keeps {block_count} of {scope_size} "
        f"({count_nonzeros(exceeds_kappa)} of {exceeds_kappa.numel()} scopes keep over {first.kappa})"
    )


def find_converged_scopes(layouts: Sequence[Layout], weights: Sequence[Tensor], masks: Sequence[Tensor]) -> Tensor:
    """Return whether each scope's norm outside ``masks`` is within `MAX_PRUNED_NORM_RATIO` of the RMS scope norm."""
    magnitudes = [weight.float().abs() for weight in weights]
    pruned_magnitudes = [magnitude * ~mask for magnitude, mask in zip(magnitudes, masks, strict=True)]
    pruned_squares = compute_block_norms(layouts, pruned_magnitudes).square().sum(1)
    total_square = sum(magnitude.square().sum() for magnitude in magnitudes)
    return pruned_squares <= MAX_PRUNED_NORM_RATIO**2 * total_square / pruned_squares.numel()
