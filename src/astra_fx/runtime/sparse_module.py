"""Sparse modules: subclasses of the plain layers, created at run time, that keep the same Parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from astra_fx._utils.dynamic_subclass import DynamicSubclassMixin
from astra_fx.model.architectures import is_standard_layer
from astra_fx.model.plan import SEARCH_HANDLES_ATTRIBUTE, Plan, get_parameter_refs, get_weight_plan
from astra_fx.runtime.optimizer_hooks import StepCallback
from astra_fx.runtime.search import Search
from astra_fx.runtime.search_registry import SearchHandle

_CALLBACKS_ATTRIBUTE = "_astra_step_callbacks"


class ForwardHook:
    """The base class of astra_fx's forward pre-hooks, which receive keyword arguments."""

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise NotImplementedError

    @staticmethod
    def is_real_call(args: tuple[Any, ...]) -> bool:
        """Return False during export or tracing, and True in eager mode and under ``torch.compile``."""
        if torch.compiler._is_exporting_flag:  # In torch 2.11, is_exporting() is true under torch.compile too.
            return False
        if torch.compiler.is_compiling():
            return True
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        return not (get_proxy_mode() or any(isinstance(arg, fx.Proxy) for arg in args))


class SparseModule(DynamicSubclassMixin):
    """A Linear, Conv or Conv1D under search. Its forward is unchanged, since the weight contains the zeros."""

    class_name_prefix = "Sparse"

    @property
    def search(self) -> Search | None:
        """The search for this layer's support."""
        handle = self.__dict__.get(SEARCH_HANDLES_ATTRIBUTE, {}).get("weight")
        return handle and handle.search

    @property
    def pattern(self) -> str | None:
        """The name of this layer's pattern."""
        weight_plan = get_weight_plan(self, "weight")
        return weight_plan.layout.name if weight_plan and weight_plan.layout else None

    def extra_repr(self) -> str:
        state = f"pattern={self.pattern}, {self.search.phase}" if self.search else None
        return ", ".join(filter(None, [super().extra_repr(), state]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if self.search:
            self.search.move_state_to_device()
        return self


def get_handles_by_name(model: nn.Module) -> dict[str, SearchHandle]:
    """Return the search handle of each weight of ``model`` that has one, keyed by parameter name."""
    handles = {}
    for name, parameter_refs in get_parameter_refs(model).items():
        for _, module, key in parameter_refs:
            if handle := module.__dict__.get(SEARCH_HANDLES_ATTRIBUTE, {}).get(key):
                handles[name] = handle
    return handles


def get_searches(model: nn.Module) -> list[Search]:
    """Return the distinct searches of the weights of ``model``."""
    return list(dict.fromkeys(get_searches_by_name(model).values()))


def get_searches_by_name(model: nn.Module) -> dict[str, Search]:
    """Return the search of each weight of ``model`` that has one, keyed by parameter name."""
    return {name: handle.search for name, handle in get_handles_by_name(model).items()}


def swap_layer_classes(model: nn.Module, plan: Plan) -> None:
    """Make each plain layer a `SparseModule` if and only if ``plan`` prunes it. User subclasses are unchanged."""
    for name, parameter_refs in get_parameter_refs(model).items():
        is_sparse = name in plan and plan[name].layout is not None
        for _, module, key in parameter_refs:
            if key != "weight":
                continue
            if isinstance(module, SparseModule) and not is_sparse:
                module.restore_class()
            elif is_sparse and is_standard_layer(module):
                SparseModule.swap_class(module)


def get_step_callbacks(model: nn.Module) -> list[StepCallback]:
    """Return the step callbacks of ``model`` and its submodules."""
    return [callback for module in model.modules() for callback in vars(module).get(_CALLBACKS_ATTRIBUTE, ())]


def add_step_callback(model: nn.Module, callback: StepCallback) -> None:
    """Make ``model`` keep ``callback`` alive until `remove_hooks`."""
    vars(model).setdefault(_CALLBACKS_ATTRIBUTE, []).append(callback)


def prepend_hook(module: nn.Module, hook: Any) -> None:
    """Register ``hook``, a `ForwardHook`, to run before the other pre-hooks of ``module``."""
    module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    # torch 2.11's compiler guards hooks in the order of their insertion, so that has to be their real order.
    hooks = list(module._forward_pre_hooks.items())
    module._forward_pre_hooks.clear()
    module._forward_pre_hooks.update(hooks)


def remove_hooks(model: nn.Module) -> None:
    """Remove astra_fx's step callbacks and forward hooks from ``model`` and its submodules."""
    for module in model.modules():
        for callback in vars(module).pop(_CALLBACKS_ATTRIBUTE, ()):
            callback.done = True
        for key, hook in list(module._forward_pre_hooks.items()):
            if isinstance(hook, ForwardHook):
                del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


def detach_searches(model: nn.Module) -> None:
    """End all searches of ``model``: restore the layer classes, and remove hooks and search state. The plan stays."""
    remove_hooks(model)
    for module in model.modules():
        for handle in module.__dict__.pop(SEARCH_HANDLES_ATTRIBUTE, {}).values():
            handle.unregister()
        if isinstance(module, SparseModule):
            module.restore_class()
