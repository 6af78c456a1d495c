"""Periodic checkpoints from which an interrupted distillation resumes."""

from __future__ import annotations

import time

from torch import Tensor

from astra_fx.model.process_group import RankGroup
from astra_fx.oneshot.masked_adam import MaskedAdam
from astra_fx.oneshot.resume_cache import ResumeCache

CHECKPOINT_INTERVAL_SECONDS = 120.0
_WRITE_SECONDS_PER_INTERVAL = 6.0
"""Each multiple of this write duration adds one interval, so that writing takes at most 5% of the run."""


class CheckpointManager:
    """Keeps each rank's last two checkpoints, because an interruption may leave one rank a checkpoint ahead."""

    def __init__(self, cache: ResumeCache, ranks: RankGroup) -> None:
        self.cache, self.ranks = cache, ranks
        self.last_write_time, self.last_write_seconds = time.monotonic(), 0.0
        self.next_slot = 0

    def _get_entry_name(self, slot: int) -> str:
        return f"rank {self.ranks.rank} of {len(self.ranks.all_gather_object(None))}, slot {slot}"

    def load_latest_checkpoint(self) -> tuple[int, dict[str, Tensor]] | None:
        """Return the attempt index and optimizer state of the latest checkpoint that is intact on every rank."""
        entries = [self.cache.read_entry(self._get_entry_name(slot)) for slot in (0, 1)]
        slots_by_position = {tuple(entry.metadata): slot for slot, entry in enumerate(entries) if entry}
        if not (common_positions := set.intersection(*self.ranks.all_gather_object(set(slots_by_position)))):
            return None
        slot = slots_by_position[max(common_positions)]
        entry, self.next_slot = entries[slot], 1 - slot
        assert entry is not None
        return entry.metadata[0], entry.tensors

    def save_checkpoint_if_due(self, attempt: int, optimizer: MaskedAdam) -> None:
        """Write the state of ``optimizer`` if the checkpoint interval has elapsed on any rank."""
        start_time = time.monotonic()
        interval = CHECKPOINT_INTERVAL_SECONDS * (1 + self.last_write_seconds / _WRITE_SECONDS_PER_INTERVAL)
        if self.ranks.is_set_on_any_rank(start_time - self.last_write_time >= interval):
            entry_name = self._get_entry_name(self.next_slot)
            self.cache.write_entry(entry_name, optimizer.state_dict(), [attempt, optimizer.step_count])
            self.next_slot, self.last_write_time = 1 - self.next_slot, time.monotonic()
            self.last_write_seconds = self.last_write_time - start_time

    def remove_checkpoints(self) -> None:
        """Delete this rank's checkpoint files."""
        for slot in (0, 1):
            self.cache.remove_entry(self._get_entry_name(slot))
