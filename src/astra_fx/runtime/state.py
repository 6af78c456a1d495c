"""The non-tensor state of a search, and its keys in the ``progress`` entry of a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from astra_fx._utils.key_table import KeyTable
from astra_fx.model.weight_stats import HistorySample, StartMode, WeightStats
from astra_fx.runtime.history import DeviceSample, read_samples

STATE_VERSION = 3
"""Version 3 stores a frozen search's mask as bits, without its other tensors."""
_FORMAT_NAME = "the search's progress in the optimizer's checkpoint"
_HEADER_KEYS = ("version", "method", "pattern", "steps")
"""The keys of ``progress`` that `Search` itself writes and validates."""
_COMMON_KEYS = {
    "step_count": "clock",
    "update_count": "updates",
    "idle_steps": "idle_steps",
    "schedule_offset": "delay",
    "initialization": "start",
    "frozen": "frozen",
    "stats": "results",
    "history": "history",
}
_ASTRA_KEYS = {"updates_since_threshold_update": "waited", "last_lr": "rate", "pending_shrink": "owed"}
_VERSION_1_DEFAULTS = {"start": StartMode.SEARCH.value, "delay": 0, "idle_steps": 0}
"""The values of the keys that version 2 added."""


@dataclass
class SearchState:
    """The state that all methods share."""

    key_table: ClassVar[KeyTable] = KeyTable(_FORMAT_NAME, _COMMON_KEYS)

    step_count: int = 0
    """The number of steps of the optimizers that update the weights."""
    update_count: int = 0
    """The number of those steps in which the weights had a gradient."""
    idle_steps: int = 0
    """The number of steps since the last gradient."""
    schedule_offset: int = 0
    """How far the schedule lags ``step_count``: it pauses for an idle weight, and restarts for a replaced one."""
    initialization: str | None = None
    """A `StartMode` value, or None until one is selected."""
    frozen: bool = False
    stats: WeightStats = field(default_factory=WeightStats)
    """The method's statistics at the freeze."""
    history: list[HistorySample | DeviceSample] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable data, under their stored keys."""
        return self.key_table.to_stored(self) | {"results": self.stats.to_dict(), "history": read_samples(self.history)}

    @classmethod
    def from_dict(cls, progress: Mapping[str, Any]) -> Self:
        """Return the state stored in ``progress``, which includes ``version``. A missing or unknown key raises."""
        stored = {key: value for key, value in progress.items() if key not in _HEADER_KEYS}
        if progress["version"] == 1:
            stored |= _VERSION_1_DEFAULTS
        fields = cls.key_table.from_stored(stored)
        fields["stats"] = WeightStats.from_dict(fields["stats"])
        fields["history"] = [HistorySample(*sample) for sample in fields["history"]]
        return cls(**fields)


@dataclass
class AstraState(SearchState):
    """The additional state of the ASTRA method."""

    key_table: ClassVar[KeyTable] = KeyTable(_FORMAT_NAME, _COMMON_KEYS | _ASTRA_KEYS)

    updates_since_threshold_update: int = 0
    last_lr: float = 0.0
    """The learning rate at the last threshold update, or 0 before the first."""
    pending_shrink: float = 0.0
    """The learning rate times the threshold scale, summed over the updates since the last shrink."""
