"""Integration with the Lightning Trainer."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor

from astra_fx._utils.introspection import find_calling_instance, iterate_callers
from astra_fx.training.frameworks.base import Controller, FrameworkCallback


class _LightningCallback(FrameworkCallback):
    """Resets the best checkpoint and early stopping while the model is dense. It runs before the other callbacks."""

    def __init__(self) -> None:
        super().__init__()
        self.saved_thresholds: dict[Any, float] = {}
        """The ``stopping_threshold`` of each ``EarlyStopping``, which is disabled while the model is dense."""

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if self.is_sparse():
            while self.saved_thresholds:
                callback, threshold = self.saved_thresholds.popitem()
                callback.stopping_threshold = threshold
            return
        for callback in trainer.early_stopping_callbacks:
            callback.wait_count, callback.best_score = 0, _get_worst_score(callback)
            if callback.stopping_threshold is not None:
                self.saved_thresholds[callback], callback.stopping_threshold = callback.stopping_threshold, None
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "monitor", None) and callback.best_k_models:
                # The paths stay in best_k_models, so that better checkpoints replace their files.
                callback.best_k_models = dict.fromkeys(callback.best_k_models, _get_worst_score(callback))
                callback.kth_value = _get_worst_score(callback)
                callback.best_model_score, callback.best_model_path = None, ""

    on_train_batch_end = on_validation_end = on_train_batch_start

    def on_train_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self.on_train_batch_start(trainer)
        super().on_train_end()


def _get_worst_score(callback: Any) -> Tensor:
    return torch.tensor(math.inf if callback.mode == "min" else -math.inf)


def is_trial() -> bool:
    """Return whether this step belongs to ``fast_dev_run`` or to a Tuner search."""
    trainer: Any = find_calling_instance("lightning", "Trainer", "fit")
    is_tuning = any(
        "lightning" in caller.module_name and ".tuner." in caller.module_name for caller in iterate_callers()
    )
    return trainer is not None and bool(is_tuning or trainer.fast_dev_run)


def register_controller(controller: Controller) -> float | None:
    """Register ``controller`` with the calling Trainer. Return its remaining steps, or None if there is no Trainer."""
    trainer: Any = find_calling_instance("lightning", "Trainer", "fit")
    if trainer is None:
        return None
    module_name = next(cls for cls in type(trainer).__mro__ if cls.__module__.endswith("trainer.trainer")).__module__
    base_class = sys.modules[module_name.removesuffix(".trainer.trainer")].Callback
    _LightningCallback.register_controller(trainer.callbacks, base_class, controller)
    return trainer.estimated_stepping_batches - trainer.global_step
