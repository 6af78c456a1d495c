"""Process-wide optimizer hooks, which call each search and each `StepCallback` before and after a step."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from astra_fx.runtime import search_registry, sentinels, state_dict_hooks
from astra_fx.runtime.multi_tensor import is_batchable, run_batched
from astra_fx.runtime.optimizer_state import ParamGroup, cache_scalar, create_reader, predict_step_counters
from astra_fx.runtime.search import Search
from astra_fx.runtime.search_registry import SearchHandle

OptimizerSearches = list[tuple[SearchHandle, list[ParamGroup]]]
"""The handles of the searches whose weights an optimizer updates, with each weight's parameter group."""


class StepCallback:
    """Receives the steps of every optimizer until it is garbage-collected or ``done`` is set."""

    def __init__(self) -> None:
        self.done = False
        install_hooks()
        _callbacks[next(_callback_ids)] = self

    def run_deferred_work(self) -> None:
        """Run the work that a compiled forward pass has deferred. Called before each step and before a report."""

    def complete_plan(self, captured: Any) -> None:
        """Called with ``captured``, a trace of the model that another caller has made."""

    def on_searches_changed(self) -> None:
        """Called when the model's searches have been replaced."""

    def pre_step(self, optimizer: Optimizer, optimizer_searches: OptimizerSearches) -> None:
        """Called when the gradients are ready, before the searches in ``optimizer_searches``."""

    def post_step(self, optimizer: Optimizer) -> None:
        """Called after the step of ``optimizer`` and after the searches."""


class HookedSearchHandle(SearchHandle):
    """A `SearchHandle` that installs the hooks, also when it is copied or unpickled in a new process."""

    def __init__(self, search: Search) -> None:
        install_hooks()
        super().__init__(search)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.search,)


@dataclass
class _StepRecord:
    """The state of an optimizer's latest step. It references the handles weakly."""

    handles: list[tuple[weakref.ref[SearchHandle], list[ParamGroup]]]
    step_counters: list[tuple[Tensor, float]]
    is_batched: bool
    ended: bool = False


_callbacks: weakref.WeakValueDictionary[int, StepCallback] = weakref.WeakValueDictionary()
_callback_ids = itertools.count()
_steps: weakref.WeakKeyDictionary[Optimizer, _StepRecord] = weakref.WeakKeyDictionary()
_thread_state = threading.local()


@functools.cache
def install_hooks() -> None:
    """Register the step hooks once. They are no-ops for optimizers without sparse weights."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_run_pre_step_hook))
    register_optimizer_step_post_hook(torch.compiler.disable(_run_post_step_hook))


def get_active_callbacks() -> list[StepCallback]:
    """Return the callbacks that are not ``done``, in creation order, which is the same on every rank."""
    return [callback for callback in _callbacks.values() if not callback.done]


@contextlib.contextmanager
def suspend_hooks() -> Iterator[None]:
    """Ignore this thread's optimizer steps inside the context. For the optimizers that astra_fx itself runs."""
    was_suspended, _thread_state.suspended = _is_suspended(), True
    try:
        yield
    finally:
        _thread_state.suspended = was_suspended


def _is_suspended() -> bool:
    return getattr(_thread_state, "suspended", False)


def call_after_backward(
    function: Callable[[Optimizer], None], optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """In a step pre-hook, call ``function(optimizer)`` now or, if the step has a closure, after its first call."""
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return function(optimizer)
    pending = [function]

    @functools.wraps(closure)
    def run_closure() -> Any:
        loss = closure()
        if pending:  # L-BFGS calls its closure several times per step.
            pending.pop()(optimizer)
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": run_closure}
    return (args[0], run_closure, *args[2:]), kwargs


def _run_pre_step_hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _is_suspended() or not (search_registry.active_handles or _callbacks):
        return None
    return call_after_backward(_begin_step, optimizer, args, kwargs)


def _is_inner_call(optimizer: Optimizer) -> bool:
    """Return whether ``optimizer`` is inside a step already: ``super().step()``, or a wrapper such as ZeRO."""
    for outer_optimizer, step in _steps.items():
        if not step.ended and (
            outer_optimizer is optimizer or any(attribute is optimizer for attribute in vars(outer_optimizer).values())
        ):
            return True
    return False


def _begin_step(optimizer: Optimizer) -> None:
    _check_not_capturing(optimizer)
    # A fused optimizer is called on a GradScaler overflow too, and skips the update itself.
    if _is_inner_call(optimizer) or getattr(optimizer, "found_inf", False):
        return
    for callback in get_active_callbacks():
        callback.run_deferred_work()
    optimizer_searches = list(search_registry.find_optimizer_searches(optimizer))
    if optimizer_searches:
        state_dict_hooks.load_pending_state(optimizer)
    with torch.no_grad():
        unread_sentinels = [
            (handle.search, sentinel)
            for handle, _ in optimizer_searches
            if (sentinel := handle.search.restart_if_modified(optimizer)) is not None
        ]
        if unread_sentinels:
            sentinels.gate_masks(unread_sentinels, unread_sentinels[0][0].state.step_count)
        for callback in get_active_callbacks():
            callback.pre_step(optimizer, optimizer_searches)
        optimizer_searches = [(handle, groups) for handle, groups in optimizer_searches if not handle.paused]
        parameters = [weight.parameter for handle, _ in optimizer_searches for weight in handle.search.weights]
        is_batched = is_batchable(parameters)
        due_searches = optimizer_searches
        if unread_sentinels and create_reader(optimizer, None).elementwise:
            # A frozen search's pre_step then only samples gradients, so skip its greenlet on the other steps.
            due_searches = [pair for pair in optimizer_searches if not pair[0].search.is_frozen_between_samples()]
        _apply_to_searches(due_searches, lambda search, groups: search.pre_step(optimizer, groups), is_batched)
    step_counters = predict_step_counters(optimizer, parameters)
    _steps[optimizer] = _StepRecord(
        [(weakref.ref(handle), groups) for handle, groups in optimizer_searches], step_counters, is_batched
    )


def _check_not_capturing(optimizer: Optimizer) -> None:
    if (
        torch.cuda.is_initialized()
        and torch.cuda.is_current_stream_capturing()
        and any(search_registry.find_optimizer_searches(optimizer))
    ):
        raise RuntimeError(
            "a replayed CUDA graph runs no Python, so astra_fx could not keep the weights sparse: capture the forward "
            "and backward passes, and call optimizer.step() outside the graph"
        )


def _apply_to_searches(
    optimizer_searches: OptimizerSearches, function: Callable[[Search, list[ParamGroup]], None], is_batched: bool
) -> None:
    if not is_batched:
        for handle, groups in optimizer_searches:
            function(handle.search, groups)
        return
    run_batched(
        (functools.partial(function, handle.search, groups), [weight.parameter for weight in handle.search.weights])
        for handle, groups in optimizer_searches
    )


def _run_post_step_hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    step = None if _is_suspended() else _steps.get(optimizer)
    if step is None:
        return
    is_first_end, step.ended = not step.ended, True
    for counter, value in step.step_counters:
        cache_scalar(counter, value)

    def finish_search(search: Search, groups: list[ParamGroup]) -> None:
        if is_first_end:
            search.post_step(optimizer, groups)
        elif search.state.frozen:
            search.apply_mask()  # A subclass may have modified the weights after super().step().

    with torch.no_grad():
        active_searches = [
            (handle, groups) for handle_ref, groups in step.handles if (handle := handle_ref()) and handle.is_active
        ]
        _apply_to_searches(active_searches, finish_search, step.is_batched)
    if is_first_end:
        for callback in get_active_callbacks():
            callback.post_step(optimizer)
