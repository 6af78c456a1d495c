"""Integration with the transformers Trainer."""

from __future__ import annotations

import sys
from typing import Any

from astra_fx._utils.introspection import find_calling_instance
from astra_fx.training.frameworks.base import Controller, FrameworkCallback
from astra_fx.training.frameworks.metrics import compute_log_metrics


class _TransformersCallback(FrameworkCallback):
    """Adds the sparsity metrics to the logs, and prevents a dense checkpoint from being selected as the best.

    It runs before the other callbacks. ``EarlyStoppingCallback`` resets its counter whenever ``best_metric`` is None.
    """

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self.is_sparse():
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

    on_evaluate = on_step_end = on_step_begin

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        searches = [search for controller in self.get_active_controllers() for search in controller.searches]
        metrics = compute_log_metrics(searches)
        logs.update(metrics)
        if state.log_history:
            state.log_history[-1].update(metrics)


def register_controller(controller: Controller) -> float | None:
    """Register ``controller`` with the calling Trainer. Return its remaining steps, or None if there is no Trainer."""
    trainer: Any = find_calling_instance("transformers", "Trainer", "train")
    if trainer is None:
        return None
    base_class = sys.modules["transformers"].TrainerCallback
    _TransformersCallback.register_controller(trainer.callback_handler.callbacks, base_class, controller)
    return trainer.state.max_steps - trainer.state.global_step
