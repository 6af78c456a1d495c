"""Collectives over the ranks that train one model under DDP or FSDP2."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from astra_fx._utils.introspection import find_instances
from astra_fx._utils.model_calls import get_device
from astra_fx.model.dtensor_utils import all_reduce_sum, is_dtensor

_BUCKET_NUMEL = 1 << 23
"""Gradients are all-reduced in buckets of about this many elements."""


@dataclass(frozen=True)
class RankGroup:
    """The ranks that hold one model; a single process if ``group`` is None. All ranks must make the same calls."""

    group: Any = None
    device: torch.device | None = None
    is_sharded: bool = False
    """Whether FSDP2 shards the model, and therefore averages its gradients."""

    @classmethod
    def from_model(cls, model: nn.Module) -> RankGroup:
        """Return the ranks of ``model``, which must still include its DDP wrapper if it has one."""
        if any(map(is_dtensor, model.parameters())):
            return cls(dist.group.WORLD, get_device(model), is_sharded=True)
        wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        return cls(wrappers[0].process_group, get_device(model)) if wrappers else cls()

    @classmethod
    def find_replicas(cls, model: nn.Module) -> RankGroup | None:
        """Return the ranks that replicate the unwrapped ``model``.

        Return None if it is sharded, or if the run is distributed and no DDP wrapper contains its parameters.
        """
        parameters = list(model.parameters())
        if any(map(is_dtensor, parameters)) or hasattr(model, "unshard"):
            return None
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return cls(device=get_device(model))
        parameter_ids = set(map(id, parameters))
        for wrapper in find_instances(DistributedDataParallel):  # A module has no reference to its wrapper.
            if not parameter_ids.isdisjoint(map(id, wrapper.parameters())):
                return cls(wrapper.process_group, get_device(model))
        return None

    @property
    def rank(self) -> int:
        """The rank of this process in ``group``."""
        return 0 if self.group is None else self.group.rank()

    @property
    def is_rank_zero(self) -> bool:
        """Whether this process is the source of `broadcast_tensors`."""
        return self.rank == 0

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return the small picklable ``value`` of each rank."""
        if self.group is None:
            return [value]
        values = [None] * self.group.size()
        dist.all_gather_object(values, value, self.group)
        return values

    def all_reduce_flags(self, flags: Sequence[bool]) -> list[bool]:
        """Return the elementwise logical OR of ``flags`` over the ranks."""
        if self.group is None:
            return list(flags)
        return all_reduce_sum(torch.tensor(flags, dtype=torch.int32, device=self.device), self.group).bool().tolist()

    def is_set_on_any_rank(self, flag: bool) -> bool:
        """Return the logical OR of ``flag`` over the ranks."""
        return self.all_reduce_flags([flag])[0]

    def average_gradients(self, gradients: Sequence[Tensor]) -> None:
        """Replace the float32 ``gradients`` in place by their mean over the replicas."""
        if self.group is None or self.is_sharded:
            return
        end_offsets = itertools.accumulate(gradient.numel() for gradient in gradients)
        offset_pairs = zip(end_offsets, gradients, strict=True)
        for _, pairs in itertools.groupby(offset_pairs, key=lambda pair: pair[0] // _BUCKET_NUMEL):
            bucket = [gradient for _, gradient in pairs]
            means = all_reduce_sum(torch.cat([tensor.flatten() for tensor in bucket]), self.group) / self.group.size()
            for gradient, mean in zip(bucket, means.split([gradient.numel() for gradient in bucket]), strict=True):
                gradient.copy_(mean.view(gradient.shape))

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite ``tensors`` in place with their values on rank 0."""
        if self.group is None:
            return
        for tensor in tensors:
            values = tensor.detach().contiguous()
            dist.broadcast(values, dist.get_global_rank(self.group, 0), self.group)
            tensor.detach().copy_(values)


def reshard_model(model: nn.Module) -> None:
    """Reshard ``model``. After a forward without a backward, FSDP2 leaves the root module's weights unsharded."""
    for module in model.modules():
        if hasattr(module, "unshard"):
            module.reshard()  # type: ignore[operator]
