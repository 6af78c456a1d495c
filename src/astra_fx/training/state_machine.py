"""The states of a search during training, and the transitions that the controller makes.

Transition            From                          To
freeze_existing_mask  UNINITIALIZED                 FROZEN
start_search          UNINITIALIZED                 SEARCHING
schedule_one_shot     UNINITIALIZED                 AWAITING_ONE_SHOT
fall_back_to_search   AWAITING_ONE_SHOT             SEARCHING
freeze_one_shot_mask  AWAITING_ONE_SHOT, SEARCHING  FROZEN

A search makes two transitions itself: it freezes when it converges, and restarts if dense weights are loaded. The
state is therefore derived from the search's fields, which also keeps it correct after a checkpoint is loaded.
"""

from __future__ import annotations

import enum

from astra_fx.model.weight_stats import StartMode
from astra_fx.runtime.search import Search


class TrainingState(enum.Enum):
    """The state of one search."""

    UNINITIALIZED = enum.auto()
    """No start mode has been selected."""
    AWAITING_ONE_SHOT = enum.auto()
    """The weights train dense while calibration batches are recorded."""
    SEARCHING = enum.auto()
    """The search runs at each optimizer step."""
    FROZEN = enum.auto()
    """The mask is fixed."""


def get_training_state(search: Search) -> TrainingState:
    """Return the current state of ``search``."""
    if search.state.frozen:
        return TrainingState.FROZEN
    if search.awaits_one_shot:
        return TrainingState.AWAITING_ONE_SHOT
    return TrainingState.UNINITIALIZED if search.state.initialization is None else TrainingState.SEARCHING


def freeze_existing_mask(search: Search) -> None:
    """Keep the zeros of weights that already satisfy their pattern."""
    search.freeze_current_mask(StartMode.SPARSE)


def start_search(search: Search) -> None:
    """Start the search on its normal schedule."""
    search.set_initialization(StartMode.SEARCH)


def schedule_one_shot(search: Search) -> None:
    """Train dense until enough batches are recorded for one-shot pruning."""
    search.awaits_one_shot = True


def fall_back_to_search(search: Search) -> None:
    """Start the search with no dense warmup, because one-shot pruning is unavailable."""
    search.set_initialization(StartMode.EARLY_SEARCH)
    search.state.schedule_offset = search.state.step_count


def freeze_one_shot_mask(search: Search) -> None:
    """Keep the zeros that one-shot pruning has just written."""
    search.freeze_current_mask(StartMode.ONE_SHOT)
