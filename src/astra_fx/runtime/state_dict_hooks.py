"""Hooks that store the searches' state in the optimizer's state dict."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from astra_fx.runtime import search_registry
from astra_fx.runtime.search import Search

STATE_KEY = "astra_fx"
"""The key of the search state in each saved parameter group.

``load_state_dict`` preserves unknown keys of a group. The state therefore reaches an optimizer that has no hooks
yet, and is not cast to the parameter's dtype as per-parameter entries are.
"""


_hooked_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def register_state_dict_hooks(optimizer: Optimizer) -> None:
    """Make ``optimizer`` save and load the search state in its state dict."""
    if optimizer not in _hooked_optimizers:
        _hooked_optimizers.add(optimizer)
        optimizer.register_state_dict_post_hook(_save_search_state)
        optimizer.register_load_state_dict_post_hook(_load_search_state)
        _load_search_state(optimizer)


def _locate_searches(optimizer: Optimizer) -> Iterator[tuple[Search, int, str]]:
    """Yield each search of ``optimizer``, the index of the group that stores its state, and its key there."""
    locations = {
        id(parameter): (group_index, str(parameter_index))
        for group_index, group in enumerate(optimizer.param_groups)
        for parameter_index, parameter in enumerate(group["params"])
    }
    for handle, _ in search_registry.find_optimizer_searches(optimizer):
        yield handle.search, *locations[id(handle.search.weights[0].parameter)]


def _save_search_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    for search, group_index, key in _locate_searches(optimizer):
        group = state["param_groups"][group_index]
        group[STATE_KEY] = {**group.get(STATE_KEY, {}), key: search.state_dict()}


def _load_search_state(optimizer: Optimizer) -> None:
    for search, group_index, key in _locate_searches(optimizer):
        pending_state = optimizer.param_groups[group_index].get(STATE_KEY, {})
        if key in pending_state:
            search.load_state_dict(pending_state[key])
            del pending_state[key]


def load_pending_state(optimizer: Optimizer) -> None:
    """Load the search state that a checkpoint has left in the parameter groups of ``optimizer``."""
    register_state_dict_hooks(optimizer)
    if any(STATE_KEY in group for group in optimizer.param_groups):
        _load_search_state(optimizer)
        for group in optimizer.param_groups:
            group.pop(STATE_KEY, None)
