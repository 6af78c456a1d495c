"""Adds the sparsity metrics to the logs of Accelerate's ``Accelerator``, which has no callback API."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from astra_fx._utils.introspection import find_instances, iterate_callers
from astra_fx.runtime import search_registry
from astra_fx.runtime.search import Search
from astra_fx.training.frameworks.metrics import compute_log_metrics


def register_searches(optimizer: Optimizer, searches: Sequence[Search]) -> None:
    """Log the metrics of ``searches`` through the Accelerator that prepared ``optimizer``, if it runs this step."""
    if not any(caller.module_name == "accelerate.optimizer" for caller in iterate_callers()):
        return
    # The optimizer wrapper has no reference to its Accelerator.
    for accelerator in find_instances(sys.modules["accelerate"].Accelerator):
        if any(wrapper.optimizer is optimizer for wrapper in accelerator._optimizers):
            if not isinstance(accelerator.log, _LogWrapper):
                accelerator.log = _LogWrapper(accelerator.log)
            accelerator.log.searches.update(searches)


class _LogWrapper:
    """Replaces ``Accelerator.log``, and adds the result of `compute_log_metrics` to the logged values."""

    def __init__(self, log: Any) -> None:
        self.log = log
        self.searches: weakref.WeakSet[Search] = weakref.WeakSet()

    def __call__(self, values: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        handles = search_registry.active_handles.values()
        active_searches = [handle.search for handle in handles if handle.search in self.searches]
        return self.log({**values, **compute_log_metrics(active_searches)}, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.log,)
