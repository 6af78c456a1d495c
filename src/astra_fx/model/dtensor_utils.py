"""Helpers for weights that FSDP2 shards by rows. The optimizer step runs on each rank's local rows."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from astra_fx.sparsity.layouts import Layout


def is_dtensor(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is a DTensor."""
    return hasattr(tensor, "_local_tensor")


def to_local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of ``tensor``, detached and sharing its storage."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return all values of ``tensor`` as a detached regular tensor. For a DTensor, this is a collective."""
    return tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()  # type: ignore[attr-defined]


def get_shard_group(tensor: Any) -> Any:
    """Return the process group over which the rows of ``tensor`` are sharded, or None if they are not."""
    if not is_dtensor(tensor):
        return None
    sharded_dims = [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if len(sharded_dims) > 1 or any(not tensor.placements[dim].is_shard(0) for dim in sharded_dims):
        raise ValueError(f"expected a weight sharded by rows, as FSDP2 does, got placements={tensor.placements}")
    return tensor.device_mesh.get_group(sharded_dims[0]) if sharded_dims else None


def get_local_layout(layout: Layout, tensor: Tensor) -> Layout:
    """Return ``layout`` for this rank's rows of ``tensor``. If its first role is ``size``, scopes span the ranks."""
    group = get_shard_group(tensor)
    if group is None:
        return layout
    slice_numel, world_size = math.prod(layout.split[1:]), group.size()
    rows_per_rank = math.ceil(layout.shape[0] / world_size)
    if (rows_per_rank * math.prod(layout.shape[1:])) % slice_numel or layout.roles[0] == "block":
        raise ValueError(
            f"a {list(layout.shape)} weight in {world_size} shards of {rows_per_rank} rows would split the scopes of "
            f"{layout.name}: shard it over a different number of ranks, or exclude it"
        )
    shard = to_local(tensor)
    local_split = (shard.numel() // slice_numel, *layout.split[1:])
    return dataclasses.replace(layout, shape=tuple(shard.shape), split=local_split)


def all_reduce_sum(tensor: Tensor, group: Any) -> Tensor:
    """Sum ``tensor`` in place over the ranks of ``group``, unless that is None, and return it."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
    return tensor


def find_distributed_topk_boundary(score: Tensor, kappa: int, group: Any) -> tuple[Tensor, Tensor]:
    """Return the kappa-th and (kappa+1)-th largest ``score`` over ``group``. A radix select exchanges only counts."""
    keys = score.view(torch.int32)
    boundary = keys.new_zeros(2, keys.shape[0], 1, *keys.shape[2:])
    required_counts = torch.tensor([kappa, kappa + 1], device=keys.device).view(2, 1, 1, 1, 1)
    for bit in reversed(range(31)):
        candidate = boundary | (1 << bit)
        counts = all_reduce_sum((keys >= candidate).sum(2, keepdim=True), group)
        boundary = torch.where(counts >= required_counts, candidate, boundary)
    upper, lower = boundary.view(torch.float32)
    return upper, lower


def from_local_like(values: Tensor, weight: Any, shape: tuple[int, ...]) -> Tensor:
    """Return the local ``values`` as the shard of a tensor of global ``shape`` that is sharded like ``weight``."""
    if not is_dtensor(weight):
        return values
    stride = torch.empty(shape, device="meta").stride()
    mesh, placements = weight.device_mesh, weight.placements
    return type(weight).from_local(values.contiguous(), mesh, placements, shape=torch.Size(shape), stride=stride)


def copy_local_shard(values: Tensor, weight: Tensor) -> Tensor:
    """Copy this rank's rows of ``values``, a sharded or full tensor, to the device of ``weight``."""
    group = get_shard_group(weight)
    if group is not None and not is_dtensor(values):
        rows_per_rank = math.ceil(len(values) / group.size())
        values = values[group.rank() * rows_per_rank :][:rows_per_rank]
    return to_local(values).to(weight.device, copy=True)
