"""Detects an optimizer that updates master copies of the weights, which the searches cannot attach to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from astra_fx.runtime.history import sample_indices
from astra_fx.runtime.parameter_handle import ParameterHandle
from astra_fx.runtime.search import Search

_MAX_EXTERNAL_UPDATES = 2
_SAMPLE_SIZE = 64


class MasterWeightDetector:
    """Monitors one trainable weight until an optimizer steps one of the model's searches. Copies start reset."""

    def __init__(self) -> None:
        self._is_enabled = True
        self._previous_values: Tensor | None = None
        self._gradient_flag: list[bool] = []
        self._hook_handle: Any = None
        self._external_update_count = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def check_step(self, model_searches: Sequence[Search], stepped_searches: set[Search]) -> None:
        """Raise RuntimeError if the model keeps being trained while ``stepped_searches`` has none of its searches."""
        if not self._is_enabled:
            return
        if not stepped_searches.isdisjoint(model_searches):
            self._remove_hook()
            self._is_enabled, self._previous_values = False, None
        elif stepped_searches:
            # The optimizer belongs to another sparse model, of which this one may be a target network or an EMA.
            self._external_update_count, self._previous_values = 0, None
        else:
            weights = (weight for search in model_searches for weight in search.weights)
            if trainable_weight := next((weight for weight in weights if weight.parameter.requires_grad), None):
                self._check_weight(trainable_weight)

    def _check_weight(self, weight: ParameterHandle) -> None:
        if self._hook_handle is None:
            flag = self._gradient_flag  # The hook must not reference self.
            hook = torch.utils.hooks.unserializable_hook(lambda _: _set_flag(flag))
            self._hook_handle = weight.parameter.register_hook(hook)
        values = weight.values.take(sample_indices(weight.values.numel(), _SAMPLE_SIZE, weight.values.device))
        if self._previous_values is not None and self._gradient_flag and not values.equal(self._previous_values):
            self._external_update_count += 1
        self._previous_values = values
        self._gradient_flag.clear()
        if self._external_update_count >= _MAX_EXTERNAL_UPDATES:
            self._remove_hook()
            raise RuntimeError(
                f"{weight.name} is trained by an optimizer that updates a master copy of it, as DeepSpeed's does, so "
                "astra_fx cannot make it sparse. Pass model.parameters() to the optimizer, with autocast, DDP or "
                "FSDP2; or train dense and call astra_fx.prune afterward"
            )

    def _remove_hook(self) -> None:
        if self._hook_handle is not None:
            self._hook_handle.remove()


def _set_flag(flag: list[bool]) -> None:
    flag[:] = [True]
