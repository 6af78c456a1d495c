"""Reads the total step count from a learning-rate scheduler."""

from __future__ import annotations

from typing import NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from astra_fx._utils.introspection import find_instances


class SchedulerPosition(NamedTuple):
    """A scheduler's current step and its total number of steps."""

    step: int
    total_steps: int


def find_scheduler_position(optimizer: Optimizer) -> SchedulerPosition | None:
    """Return the position of the scheduler of ``optimizer``, or None if no scheduler declares its total steps.

    An optimizer has no reference to its scheduler, so this scans the heap.
    """
    for scheduler in find_instances(LRScheduler):
        scheduler_optimizer = getattr(scheduler, "optimizer", None)
        if optimizer is scheduler_optimizer or optimizer is getattr(scheduler_optimizer, "optimizer", None):
            keywords = getattr(getattr(scheduler, "lr_lambdas", [None])[0], "keywords", {})
            if total_steps := keywords.get("num_training_steps") or getattr(scheduler, "total_steps", None):
                return SchedulerPosition(scheduler.last_epoch, int(total_steps))
    return None


def compute_remaining_steps(previous: SchedulerPosition | None, current: SchedulerPosition | None) -> int | None:
    """Return the remaining optimizer steps, from the positions at two consecutive optimizer steps.

    A per-epoch scheduler does not advance between them, and gives None. Accelerate's advances once per process.
    """
    if previous is None or current is None or not previous.step < current.step < current.total_steps:
        return None
    return (current.total_steps - current.step) // (current.step - previous.step)
