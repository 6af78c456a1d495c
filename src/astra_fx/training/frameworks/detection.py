"""Detects the framework or scheduler that drives the training loop, and reads the total step count from it."""

from __future__ import annotations

import math
import weakref

from torch.optim import Optimizer

from astra_fx.training.frameworks import accelerate, huggingface, lightning
from astra_fx.training.frameworks.base import Controller
from astra_fx.training.frameworks.schedulers import SchedulerPosition, compute_remaining_steps, find_scheduler_position


class FrameworkDetector:
    """Detects the frameworks for one controller, during each optimizer's first two steps that are not trials."""

    def __init__(self) -> None:
        self.is_trial = False
        """Whether the current step's weights will be discarded, as in a learning-rate search."""
        self._positions: weakref.WeakKeyDictionary[Optimizer, list[SchedulerPosition | None]]
        self._positions = weakref.WeakKeyDictionary()

    def observe_step(self, optimizer: Optimizer, controller: Controller) -> bool:
        """Run the detection before a step of ``optimizer``, and return `is_trial`."""
        positions = self._positions.setdefault(optimizer, [])
        self.is_trial = not positions and lightning.is_trial()
        if self.is_trial or len(positions) >= 2:
            return self.is_trial
        remaining_steps = None
        if not positions:
            remaining_steps = huggingface.register_controller(controller) or lightning.register_controller(controller)
            if remaining_steps is None:
                accelerate.register_searches(optimizer, controller.searches)
        unscheduled_searches = [
            search
            for search in controller.searches
            if search.steps is None and search.state.step_count <= max(1, search.schedule.start_step)
        ]
        positions.append(find_scheduler_position(optimizer) if unscheduled_searches and not remaining_steps else None)
        if len(positions) == 2:
            remaining_steps = compute_remaining_steps(*positions)
        if remaining_steps and 0 < remaining_steps < math.inf:
            for search in unscheduled_searches:
                search.set_steps(search.state.step_count + int(remaining_steps))
        return False
