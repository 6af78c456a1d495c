"""Lowering sparsekit specs to layouts. Only their geometry is read, so sparsekit is never imported."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from astra_fx.sparsity.layouts import Layout


@dataclass(frozen=True)
class Keep:
    """A sparsekit ``ScopeSpec`` or ``ScopeCoupling`` with the number of blocks that each scope keeps.

    A spec that is passed as a pattern without `Keep` keeps half of them.
    """

    spec: Any
    kappa: int | None = None

    def to_layouts(self, pool_name: str) -> list[tuple[Tensor, Layout]]:
        """Return each tensor that the spec covers, with its layout. Several tensors form the pool ``pool_name``."""
        is_coupled = hasattr(self.spec, "scopes")
        scopes = zip(self.spec.scopes, self.spec.orders, strict=True) if is_coupled else [(self.spec, None)]
        members = [
            (part, *member) for part, (scope, order) in enumerate(scopes) for member in _get_block_specs(scope, order)
        ]
        scope_size = sum({part: math.prod(scope_shape) for part, _, scope_shape, _ in members}.values())
        kappa = scope_size // 2 if self.kappa is None else self.kappa
        if not 0 < kappa < scope_size:
            raise ValueError(
                f"kappa: expected a value between 1 and {scope_size - 1} for scopes of {scope_size} blocks, got {kappa}"
            )
        if len({id(block_spec.view.param) for _, block_spec, _, _ in members}) < len(members):
            raise ValueError("spec covers one parameter twice: describe the parameter with a single view")
        pool = pool_name if len(members) > 1 else None
        layouts = []
        for part, block_spec, scope_shape, order in members:
            pool_dim_order = None if pool is None else order
            layout = _lower_block_spec(f"{kappa} of {scope_size}", block_spec, scope_shape, kappa, pool_dim_order)
            layouts.append((block_spec.view.param, dataclasses.replace(layout, pool=pool, part=part)))
        return layouts


def to_keep_spec(pattern: Any) -> Keep | None:
    """Return ``pattern`` as a `Keep`, or None if it is not a sparsekit spec."""
    if isinstance(pattern, Keep):
        return pattern
    return Keep(pattern) if hasattr(pattern, "numblk_per_scope") else None


def _get_block_specs(scope: Any, order: Sequence[int] | None) -> list[tuple[Any, list[int], list[int]]]:
    """Return each block spec of ``scope``, with the scope shape and the pool's ``order`` in that spec's dimensions."""
    block_counts = scope.block.grid_shape
    extents = [*scope.shape, *[-1] * (len(block_counts) - len(scope.shape))]
    extents = [size if extent == -1 else extent for extent, size in zip(extents, block_counts, strict=True)]
    dims = list(range(len(block_counts)))
    is_coupled = hasattr(scope.block, "orders")
    block_specs = zip(scope.block.specs, scope.block.orders, strict=True) if is_coupled else [(scope.block, dims)]
    members = []
    for block_spec, block_order in block_specs:
        block_order = list(block_order or dims)
        scope_shape = [extents[block_order.index(dim)] for dim in dims]
        members.append((block_spec, scope_shape, [block_order[dim] for dim in order or dims]))
    return members


def _lower_block_spec(
    name: str, block_spec: Any, scope_shape: list[int], kappa: int, pool_dim_order: list[int] | None
) -> Layout:
    view, tensor = block_spec.view, block_spec.view.param
    # A view that covers each element once is a reshape followed by a permutation.
    memory_order = sorted(range(len(view.shape)), key=lambda dim: -view.stride[dim])
    sizes = [view.shape[dim] for dim in memory_order]
    is_dense = all(
        sizes[index] == 1 or view.stride[dim] == math.prod(sizes[index + 1 :]) for index, dim in enumerate(memory_order)
    )
    if not (is_dense and math.prod(sizes) == tensor.numel()):
        raise ValueError(
            f"the view {tuple(view.shape)} must cover each element of its {tuple(tensor.shape)} parameter exactly once"
        )
    if not tensor.is_contiguous():
        raise ValueError(
            f"a spec's parameter must be contiguous, got stride={tensor.stride()}: change its memory format after "
            "sparsify"
        )
    order = None if pool_dim_order is None else [memory_order.index(dim) for dim in pool_dim_order]
    block_sizes = [block_spec.shape[dim] for dim in memory_order]
    scope_sizes = [scope_shape[dim] for dim in memory_order]
    return Layout.from_view(name, tensor.shape, sizes, block_sizes, scope_sizes, kappa, order)
