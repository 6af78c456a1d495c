"""Decides when to record calibration batches during training, and when to prune from them."""

from __future__ import annotations

import math

from torch import nn
from torch.optim import Optimizer

from astra_fx.model.process_group import RankGroup
from astra_fx.runtime.schedule import DEFAULT_STEPS
from astra_fx.runtime.search import Search
from astra_fx.runtime.sparse_module import get_searches_by_name
from astra_fx.training.in_loop_pruning import estimate_recording_steps, prune_in_loop
from astra_fx.training.input_recorder import RecorderTree
from astra_fx.training.state_machine import TrainingState, get_training_state

STALL_STEPS = 16
"""A search that no optimizer has stepped for this many steps uses the run's step count for its deadline."""
_DEFAULT_RECORDING_STEPS = 32
"""Batches are recorded for this many steps, up to a quarter of the run."""
_RECORDING_STEPS_PER_SQRT = 1.5
"""A long run records for this factor times ``sqrt(total_steps)`` steps, if that is more."""


class OneShotScheduler:
    """Prunes the searches that await a one-shot start, and those that reach their deadline without converging."""

    def __init__(self, recorders: RecorderTree) -> None:
        self.recorders = recorders
        self.step_count = 0
        """The run's optimizer steps. No search has a higher step count."""
        self.replicas: RankGroup | None = None
        """None if the model is sharded or its replicas are unknown, in which case it cannot be pruned in the loop."""
        self._last_active_step: dict[Search, int] = {}
        self._disabled_searches: set[Search] = set()
        self._useful_steps: int | None = None

    def mark_search_active(self, search: Search) -> None:
        """Record that the current optimizer step updates ``search``."""
        self._last_active_step[search] = self.step_count

    def disable_search_deadline(self, search: Search) -> None:
        """Let ``search`` continue past its deadline, because no calibration batches are available for it."""
        self._disabled_searches.add(search)

    def select_due_searches(self, searches: list[Search], total_steps: int | None) -> list[Search]:
        """Return the ``searches`` that need calibration batches at this step."""
        max_recording_steps = _compute_max_recording_steps(total_steps)
        due_searches = [search for search in searches if self._is_due(search, max_recording_steps)]
        if not due_searches:
            self._useful_steps = None
        return due_searches

    def prune_ready_searches(
        self, model: nn.Module, optimizer: Optimizer, due_searches: list[Search], total_steps: int | None
    ) -> list[Search]:
        """Prune the ready ``due_searches`` once enough batches are recorded. Return those that cannot be pruned."""
        input_buffer, replicas = self.recorders.input_buffer, self.replicas
        if replicas is None:
            return due_searches
        # All ranks take the same branch, because they call the same modules.
        if self.recorders.install_child_recorders(model) or not input_buffer.is_recording:
            return []
        ready_searches = [
            search
            for search in due_searches
            if _is_awaiting_one_shot(search) or self._get_search_step(search) >= search.schedule.deadline_step
        ]
        if not ready_searches:
            return []
        [is_any_buffer_empty] = replicas.all_reduce_flags([not input_buffer.calls])
        if is_any_buffer_empty:
            return ready_searches
        [is_any_rank_ready] = replicas.all_reduce_flags([self._has_enough_batches(model, ready_searches, total_steps)])
        if not is_any_rank_ready:
            return []
        unpruned_searches = prune_in_loop(model, input_buffer, ready_searches, optimizer, replicas)
        self._useful_steps = None
        return unpruned_searches

    def _get_search_step(self, search: Search) -> int:
        is_stalled = self.step_count - self._last_active_step.get(search, -STALL_STEPS) >= STALL_STEPS
        return self.step_count if is_stalled else search.state.step_count

    def _is_due(self, search: Search, max_recording_steps: int) -> bool:
        first_step = search.schedule.deadline_step - max_recording_steps
        is_near_deadline = self.step_count >= first_step and self._get_search_step(search) >= first_step
        return _is_awaiting_one_shot(search) or (is_near_deadline and search not in self._disabled_searches)

    def _has_enough_batches(self, model: nn.Module, searches: list[Search], total_steps: int | None) -> bool:
        input_buffer, required_steps = self.recorders.input_buffer, _compute_max_recording_steps(total_steps)
        if total_steps:
            remaining_steps = total_steps - self.step_count + input_buffer.step_count
            required_steps = min(required_steps, max(1, remaining_steps // 4))
        if input_buffer.is_full or input_buffer.step_count >= required_steps:
            return True
        if self._useful_steps is None:
            names = [name for name, search in get_searches_by_name(model).items() if search in searches]
            try:
                self._useful_steps = estimate_recording_steps(model, input_buffer, names)
            except Exception:
                return True  # prune_in_loop gets the same exception and reports it.
        return input_buffer.step_count >= self._useful_steps


def _is_awaiting_one_shot(search: Search) -> bool:
    return get_training_state(search) is TrainingState.AWAITING_ONE_SHOT


def _compute_max_recording_steps(total_steps: int | None) -> int:
    """Return the limit on recorded steps. Pruning costs about four training steps per recorded step."""
    total_steps = total_steps or DEFAULT_STEPS
    long_run_steps = round(_RECORDING_STEPS_PER_SQRT * math.sqrt(total_steps))
    return max(1, min(total_steps // 4, max(_DEFAULT_RECORDING_STEPS, long_run_steps)))
