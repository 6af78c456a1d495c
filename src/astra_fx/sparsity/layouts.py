"""The meaning of a weight's dimensions, and the general representation that every pattern lowers to.

A *block* is a set of weights that are kept or pruned together, a *scope* is a set of blocks that are ranked against
each other, and *kappa* is the number of blocks that each scope keeps.

A scope may span several weight tensors, which form a *pool*. The blocks of a pool's different *parts* are ranked
against each other, and the tensors of one part share their blocks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from astra_fx._utils.key_table import KeyTable

ROLES = ("outer", "size", "inner", "block")
PatternType = Literal["n:m", "ratio", "spec"]

AXES_KEYS = KeyTable(
    "axes",
    {"shape": "shape", "reduce_dim": "reduce", "is_conv": "conv", "groups": "groups", "is_per_head": "by_heads"},
    optional=("is_per_head",),
)
LAYOUT_KEYS = KeyTable(
    "layout",
    {
        "name": "name",
        "shape": "shape",
        "split": "split",
        "roles": "roles",
        "order": "order",
        "kappa": "kappa",
        "pool": "pool",
        "part": "part",
    },
)
"""``pattern_type`` is not stored, because ``name`` determines it."""


class IncompatibleShapeError(ValueError):
    """The pattern cannot tile a weight of this shape."""


@dataclass(frozen=True)
class Axes:
    """The meaning of a weight's dimensions.

    A convolution weight is ``[out, in, *kernel]``. Any other weight is a stack of matrices in its last two
    dimensions, of which the matmul sums over ``reduce_dim``.
    """

    shape: tuple[int, ...]
    reduce_dim: int
    is_conv: bool = False
    groups: int = 1
    is_per_head: bool = False
    """Whether the weight is one matrix of shape ``[hidden_size, head_count, head_size]``, as in XLNet."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(AXES_KEYS.rename_keys(state))

    @property
    def is_stack(self) -> bool:
        """Whether the weight is several matrices with separate inputs, such as the experts of an MoE layer."""
        return len(self.shape) > 2 and not (self.is_conv or self.is_per_head)

    @property
    def output_dim(self) -> int:
        """The dimension that indexes output features."""
        if self.is_conv or (self.is_per_head and self.reduce_dim):
            return 0
        last_dim = len(self.shape) - 1
        return last_dim - 1 if self.reduce_dim == last_dim else last_dim

    @property
    def is_matrix(self) -> bool:
        """Whether the weight is one matrix, as in a linear layer or an ungrouped 1x1 convolution."""
        return len(self.shape) == 2 or (self.is_conv and self.groups == 1 and set(self.shape[2:]) == {1})

    def to_matrices(self, weight: Tensor) -> Tensor:
        """Return ``weight`` as ``[matrix_count, out, in]``. For a convolution, ``in`` is ``(*kernel, channel)``."""
        if self.is_per_head:
            return (weight.flatten(1) if self.reduce_dim else weight.flatten(1).T)[None]
        matrix_count = self.groups if self.is_conv else math.prod(self.shape[:-2])
        return weight.movedim(self.reduce_dim, -1).reshape(matrix_count, self.shape[self.output_dim] // self.groups, -1)

    def from_matrices(self, matrices: Tensor) -> Tensor:
        """Return ``matrices`` in the weight's shape. This is the inverse of `to_matrices`."""
        if self.is_per_head:
            matrix = matrices.reshape(self.shape[0], -1) if self.reduce_dim else matrices.reshape(-1, self.shape[0]).T
            return matrix.reshape(self.shape)
        other_sizes = [size for dim, size in enumerate(self.shape) if dim != self.reduce_dim]
        return matrices.reshape(*other_sizes, -1).movedim(-1, self.reduce_dim)


@dataclass(frozen=True)
class Layout:
    """A pattern lowered onto one shape.

    Reshaping the weight to ``split`` and permuting by ``order`` gives ``[outer, size, inner, block]``:
    ``outer * inner`` scopes, each of ``size`` blocks. Scopes are indexed on both sides of ``size`` so that N:M along
    any axis of a contiguous weight is a view, not a copy.
    """

    name: str
    shape: tuple[int, ...]
    split: tuple[int, ...]
    roles: tuple[str, ...]
    order: tuple[int, ...]
    kappa: int
    """The number of blocks that each scope keeps. In a pool, it counts the blocks of all parts."""
    pool: str | None = None
    part: int = 0
    pattern_type: PatternType = "spec"
    """The source of the layout: a name such as ``"2:4"``, a name such as ``"90%"``, or a sparsekit spec."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Older pickles store pattern_type as "kind", with "share" for "ratio", and cache tile_shape as "tiles".
        vars(self).update({key: value for key, value in state.items() if key not in ("kind", "tiles")})
        if "kind" in state:
            vars(self)["pattern_type"] = "ratio" if state["kind"] == "share" else state["kind"]

    @classmethod
    def from_view(
        cls,
        name: str,
        shape: Sequence[int],
        view_shape: Sequence[int],
        block_shape: Sequence[int],
        scope_shape: Sequence[int],
        kappa: int,
        pool_dim_order: Sequence[int] | None = None,
    ) -> Layout:
        """Create the layout of a weight of ``shape`` that is reshaped to ``view_shape``.

        ``block_shape`` is in weights and ``scope_shape`` in blocks, for each dimension of the view.
        ``pool_dim_order`` lists the view's dimensions in the order that the other weights of a pool use.
        """
        factors: list[tuple[int, str, int]] = []
        for dim, (size, block_size, scope_size) in enumerate(zip(view_shape, block_shape, scope_shape, strict=True)):
            scope_extent = block_size * scope_size
            if size % scope_extent:
                raise IncompatibleShapeError(
                    f"cannot be {name}: size {size} of view dimension {dim} is not a multiple of {scope_extent}"
                )
            is_inner = pool_dim_order is None and any(role == "size" for _, role, _ in factors)
            extents = (size // scope_extent, scope_size, block_size)
            rank = dim if pool_dim_order is None else pool_dim_order.index(dim)
            roles = ("inner" if is_inner else "outer", "size", "block")
            factors += [(extent, role, rank) for extent, role in zip(extents, roles, strict=True) if extent != 1]
        sort_keys = [(ROLES.index(role), rank) for _, role, rank in factors]
        order = sorted(range(len(factors)), key=sort_keys.__getitem__)
        split = tuple(extent for extent, _, _ in factors)
        return cls(name, tuple(shape), split, tuple(role for _, role, _ in factors), tuple(order), kappa)

    @property
    def group_size(self) -> int | None:
        """M for an N:M pattern, and None for any other."""
        return self.tile_shape[1] if self.pattern_type == "n:m" else None

    @functools.cached_property
    def tile_shape(self) -> tuple[int, ...]:
        """``(outer, size, inner, block)``"""
        factors = list(zip(self.split, self.roles, strict=True))
        return tuple(math.prod(extent for extent, factor_role in factors if factor_role == role) for role in ROLES)

    def is_valid(self) -> bool:
        """Return whether the fields are consistent, which those read from a file may not be."""
        sizes = (*self.shape, *self.split, self.kappa, self.part)
        has_valid_sizes = all(type(size) is int and size >= 0 for size in sizes)
        has_valid_order = sorted(self.order) == list(range(len(self.split))) and len(self.roles) == len(self.split)
        has_valid_names = isinstance(self.name, str) and isinstance(self.pool, str | None)
        if not (has_valid_sizes and has_valid_order and has_valid_names and self.kappa < 2**62):
            return False
        return math.prod(self.tile_shape) == math.prod(self.split) == math.prod(self.shape)

    def to_tiles(self, weight: Tensor) -> Tensor:
        """Return ``weight`` as ``[outer, size, inner, block]``."""
        return weight.reshape(self.split).permute(self.order).reshape(self.tile_shape)

    def to_flat_indices(self, tile_indices: Tensor) -> Tensor:
        """Convert ``tile_indices``, which index the flattened tiles, to indices into the flattened weight."""
        indices = torch.unravel_index(tile_indices, [self.split[dim] for dim in self.order])
        strides = (math.prod(self.split[dim + 1 :]) for dim in self.order)
        return torch.stack([index * stride for index, stride in zip(indices, strides, strict=True)]).sum(0)

    def from_tiles(self, tiles: Tensor) -> Tensor:
        """Return ``tiles`` in the weight's shape, broadcasting any per-block or per-scope values."""
        permuted = tiles.expand(self.tile_shape).reshape([self.split[dim] for dim in self.order])
        return permuted.movedim(tuple(range(len(self.order))), self.order).reshape(self.shape)
