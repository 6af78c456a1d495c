"""Forward passes that run as coroutines, one per batch, and suspend at the entry of each sequential target.

A target thus receives exactly the arguments of a normal forward pass, whatever code runs between the targets, and
the model runs once per batch regardless of the number of targets.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import nn

from astra_fx._utils.model_calls import CallArgs, move_to_device


class SuspendedForward(greenlet):
    """One batch's forward pass. While it is suspended, ``path`` is the next target and ``call`` its arguments.

    It suspends at call ``call_index`` of each target, so a batch needs one instance for each call of a target.
    """

    def __init__(
        self, run: Callable[..., Any], call: CallArgs, batch: int | str, device: torch.device, call_index: int
    ) -> None:
        def run_forward() -> None:
            args, kwargs = move_to_device(call, device, copy=True)
            run(*args, **kwargs)

        super().__init__(run_forward)
        self.batch, self.call_index = batch, call_index
        self.call_counts: collections.Counter[str] = collections.Counter()
        self.path: str | None = None
        self.call: CallArgs = ((), {})
        self.outputs: list[Any] = []

    def set_output(self, output: Any) -> None:
        """Set the ``output`` that the suspended call returns after `resume_execution`."""
        self.outputs.append(output)

    def resume_execution(self) -> None:
        """Run until the next pending target, or to the end of the forward pass."""
        self.path, self.call = None, ((), {})
        with annotate_errors(self.batch):
            self.switch()


@contextlib.contextmanager
def annotate_errors(batch: int | str, path: str | None = None) -> Iterator[None]:
    """Add a note with ``batch`` and the module ``path`` to any exception raised inside the context."""
    try:
        yield
    except Exception as error:
        error.add_note(f"while calibrating {path or 'the model'} on batch {batch}")
        raise


@contextlib.contextmanager
def suspend_at_modules(
    modules: Mapping[str, nn.Module], forwards: Sequence[SuspendedForward], pending_paths: set[str]
) -> Iterator[None]:
    """Make ``forwards`` suspend at the ``modules`` in ``pending_paths``, and terminate them on exit."""

    def suspend_forward(path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        suspended = getcurrent()
        if path not in pending_paths or not isinstance(suspended, SuspendedForward):
            return forward(*args, **kwargs)
        suspended.call_counts[path] += 1
        if suspended.call_counts[path] != suspended.call_index + 1:
            return forward(*args, **kwargs)
        suspended.path, suspended.call = path, (args, kwargs)
        suspended.parent.switch()
        return suspended.outputs.pop()

    original_forwards = {path: module.__dict__.get("forward") for path, module in modules.items()}
    try:
        for path, module in modules.items():
            module.__dict__["forward"] = functools.wraps(module.forward)(
                functools.partial(suspend_forward, path, module.forward)
            )
        yield
    finally:
        for path, module in modules.items():
            module.__dict__.pop("forward", None)
            if original_forwards[path]:
                module.__dict__["forward"] = original_forwards[path]
        # In reverse order, so that context managers inside the forward passes restore their settings correctly.
        for suspended in reversed(forwards):
            suspended.throw()
