"""Creates the searches for a plan and attaches them to the model's modules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from astra_fx.model.module_swap import register_swap_hooks
from astra_fx.model.plan import SEARCH_HANDLES_ATTRIBUTE, Plan, get_parameter_refs, group_by_pool, set_plan
from astra_fx.runtime.optimizer_hooks import HookedSearchHandle
from astra_fx.runtime.parameter_handle import ParameterHandle
from astra_fx.runtime.schedule import Settings
from astra_fx.runtime.search import Search
from astra_fx.runtime.search_registry import SearchHandle
from astra_fx.runtime.sparse_module import get_handles_by_name, get_step_callbacks, swap_layer_classes


@dataclass(frozen=True)
class SearchConfig:
    """The class of a model's searches and their constructor arguments."""

    search_class: type[Search]
    settings: Settings
    total_steps: int | None


def attach_searches(model: nn.Module, plan: Plan, config: SearchConfig, *, swap_classes: bool = True) -> None:
    """Attach a search to each sparse weight in ``plan``. An existing search that matches ``config`` keeps its state.

    With ``swap_classes=False`` the modules keep their classes, as a compiled graph requires.
    """
    refs_by_name, old_handles = get_parameter_refs(model), get_handles_by_name(model)
    new_handles: dict[str, SearchHandle] = {}
    for pool in group_by_pool(plan):
        handle = old_handles.get(next(iter(pool)))
        if handle is None or not _is_reusable(handle.search, list(pool.values()), config):
            refs = {name: refs_by_name[name][0] for name in pool}
            weights = [ParameterHandle(name, ref.module._parameters, ref.key, pool[name]) for name, ref in refs.items()]
            search = config.search_class(weights, config.settings, config.total_steps)
            search.weights.check_layouts()
            handle = HookedSearchHandle(search)
        new_handles |= dict.fromkeys(pool, handle)
    for handle in set(old_handles.values()) - set(new_handles.values()):
        handle.unregister()
    for name in old_handles.keys() | new_handles.keys():
        for _, module, key in refs_by_name[name]:
            module_handles = module.__dict__.setdefault(SEARCH_HANDLES_ATTRIBUTE, {})
            module_handles.pop(key, None)
            if name in new_handles:
                module_handles[key] = new_handles[name]
    Search.share_step_cost({handle.search for handle in new_handles.values()})
    set_plan(model, plan)
    for callback in get_step_callbacks(model):
        callback.on_searches_changed()
    if swap_classes:
        swap_layer_classes(model, plan)
        register_swap_hooks(model)


def _is_reusable(search: Search, layouts: list[Any], config: SearchConfig) -> bool:
    return (
        (search.settings is config.settings or repr(search.settings) == repr(config.settings))
        and type(search) is config.search_class
        and config.total_steps in (None, search.steps)
        and [weight.global_layout for weight in search.weights] == layouts
    )
