"""Registry of active searches. Entries are weak references, so deleting a model unregisters its searches."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator

from torch.optim import Optimizer

from astra_fx.runtime.optimizer_state import ParamGroup, get_groups_by_param_id
from astra_fx.runtime.search import Search

active_handles: weakref.WeakValueDictionary[int, SearchHandle] = weakref.WeakValueDictionary()
"""In creation order, which is the same on every rank."""
_handle_ids = itertools.count()


class SearchHandle:
    """A search's entry in `active_handles`. The module that owns the weight references it."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.paused = False
        """Whether optimizer steps skip the search, as in a trainer's trial run."""
        self._handle_id = next(_handle_ids)
        active_handles[self._handle_id] = self

    @property
    def is_active(self) -> bool:
        """False after `unregister`."""
        return self._handle_id in active_handles

    def unregister(self) -> None:
        """Remove the handle from the registry, so that optimizer steps no longer call its search."""
        active_handles.pop(self._handle_id, None)


def find_optimizer_searches(optimizer: Optimizer) -> Iterator[tuple[SearchHandle, list[ParamGroup]]]:
    """Yield each handle whose weights ``optimizer`` updates, with the parameter group of each weight."""
    groups_by_param_id = get_groups_by_param_id(optimizer)
    for handle in list(active_handles.values()):
        weights = handle.search.weights
        groups = [groups_by_param_id.get(id(weight.parameters.get(weight.key))) for weight in weights]
        if all(groups):
            yield handle, groups  # type: ignore[misc]
        elif any(groups):
            missing_name = weights[groups.index(None)].name
            raise RuntimeError(f"weights that share a budget need one optimizer, but this one lacks {missing_name}")
