"""The search's settings and its schedule: warm-up, search with an increasing threshold scale, and freeze."""

from __future__ import annotations

import dataclasses
import math
import weakref
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

DEFAULT_STEPS = 200
"""With ``steps=None``, the search uses the schedule of a run of this length, but has no deadline."""
INITIAL_ALPHA_SCALE, FINAL_ALPHA_SCALE = 0.02, 0.25
"""The default alpha is ``alpha_scale * D / lr``.

While the scale is low, a large gradient can restore a pruned weight. As it increases, the support stabilizes.
"""
INITIAL_DECAY = 1.0
"""At the initial threshold scale, pruned weights would shrink by ``exp(INITIAL_DECAY)`` over the whole search."""
FINAL_THRESHOLD_SCALE = 1.0
MAX_DEFERRED_SHRINK = 0.1
"""Shrinks are deferred until their sum would remove this fraction of a pruned weight."""
MIN_LONG_SEARCH_STEPS = 3200
"""A search of at least this length updates its thresholds every 32 updates, which is at least 100 times."""
LONG_SHRINK_INTERVAL = 8
"""The minimum number of updates whose shrinks a long search sums."""


@dataclass(frozen=True)
class Settings:
    """Options of the search. The defaults need no tuning."""

    warmup: float = 0.35
    """The fraction of the run that stays dense."""
    freeze: float | None = 0.75
    """The fraction of the run after which a converged support is frozen. None never freezes."""
    alpha: float | Tensor | None = None
    """The coefficient of ``w`` in the score. Setting it also disables the threshold scale ramp, as published."""
    beta: float | Literal["published"] | None = None
    """Lambda's tracking rate: a constant, the published ``1 / (t + 100)``, or by default derived from ``steps``."""
    position: float = 0.0
    """The gauge's interpolation weight, from the (kappa+1)-th largest score at 0 to the kappa-th at 1."""
    spare: bool = True
    """Leave the top kappa of each scope unshrunk. False is the plain proximal step."""
    rho: float | None = None
    """Keep a gradient average with this decay, instead of reading the optimizer's momentum."""
    every: int | None = None
    """Updates between threshold updates: by default 8; 16 or 32 in a long run, and fewer in a short one."""
    decay: float = 2e-4
    """For ``method="srste"``, the decay on pruned weights."""
    compile: bool | None = None
    """Compile the step with inductor. By default, only if the run is long enough to amortize the compilation."""

    def __post_init__(self) -> None:
        beta = 1.0 if self.beta is None or self.beta == "published" else self.beta
        checks = {
            "0 <= warmup < freeze < 1": 0 <= self.warmup < self.end < 1,
            "alpha >= 0": self.alpha is None or bool((torch.as_tensor(self.alpha) >= 0).all()),
            "0 < beta <= 1, or 'published'": not isinstance(beta, str) and 0 < beta <= 1,
            "0 <= position <= 1": 0 <= self.position <= 1,
            "0 <= rho < 1": self.rho is None or 0 <= self.rho < 1,
            "every >= 1": self.every is None or self.every >= 1,
            "decay >= 0": self.decay >= 0,
        }
        for rule, is_satisfied in checks.items():
            if not is_satisfied:
                raise ValueError(f"the settings need {rule}: got {self}")

    @property
    def is_tuned(self) -> bool:
        """Whether any setting other than ``compile`` differs from its default."""
        return self.alpha is not None or dataclasses.replace(self, compile=None) != Settings()

    @property
    def end(self) -> float:
        """The fraction of the run at which the threshold scale ramp ends."""
        return (1 + 2 * self.warmup) / 3 if self.freeze is None else self.freeze


class SearchSchedule:
    """The search's hyperparameters as functions of the step count."""

    is_long = False
    _last_shrink_parameters: tuple[int, float, int] | None = None

    def __init__(self, settings: Settings, steps: int | None) -> None:
        self.settings = settings
        total_steps = steps or DEFAULT_STEPS
        self.start_step = int(settings.warmup * total_steps)
        self.search_steps = max(1, int(settings.end * total_steps) - self.start_step)
        self.is_long = self.search_steps >= MIN_LONG_SEARCH_STEPS and settings.every is None and settings.alpha is None
        default_interval = (
            32 if self.is_long else 16 if self.search_steps >= 1600 else max(1, min(8, self.search_steps // 12))
        )
        self.threshold_interval = settings.every or default_interval
        freezes = settings.freeze is not None
        self.freeze_step = self.start_step + self.search_steps if freezes else math.inf
        """From this step, a converged support is frozen."""
        self.deadline_step = max(1, int((0.6 + 0.4 * settings.end) * total_steps)) if freezes and steps else math.inf
        """At this step, an unconverged search falls back to one-shot pruning on recent batches."""

    def get_progress(self, step_count: int) -> float:
        """Return the progress at ``step_count``: 0 at the start of the search, and 1 at its planned end."""
        return (step_count - self.start_step) / self.search_steps

    def get_beta(self, step_count: int, update_count: int) -> float:
        """Return lambda's tracking rate at ``step_count``, compounded over the last ``update_count`` updates."""
        beta = self.settings.beta
        if beta == "published":
            return min(1.0, update_count / (step_count - self.start_step - 1 + 100))  # The product telescopes.
        return 1 - (1 - (beta or min(0.5, 20 / self.search_steps))) ** update_count

    def get_threshold_scale(self, step_count: int) -> float:
        """Return the threshold multiplier. After ``freeze_step`` it doubles repeatedly until the search converges."""
        overdue_scale = 2 ** min(20.0, max(0.0, step_count - self.freeze_step) * 30 / self.search_steps)
        if self.settings.alpha is not None:
            return overdue_scale
        initial = min(1.0, INITIAL_DECAY / (INITIAL_ALPHA_SCALE * self.search_steps))
        return overdue_scale * self._interpolate_geometric(initial, FINAL_THRESHOLD_SCALE, step_count)

    def get_alpha_scale(self, step_count: int) -> float:
        """Return the default alpha divided by ``D / lr``.

        At a threshold scale of 1, a pruned weight shrinks by this fraction per update.
        """
        return self._interpolate_geometric(INITIAL_ALPHA_SCALE, FINAL_ALPHA_SCALE, step_count)

    def get_shrink_interval(self, step_count: int) -> int:
        """Return the number of updates between shrinks. Small shrinks are summed, which saves passes over memory."""
        if self.settings.alpha is not None or self.threshold_interval < 8:
            return 1
        return max(
            1,
            min(
                self.threshold_interval,
                int(MAX_DEFERRED_SHRINK / (self.get_threshold_scale(step_count) * self.get_alpha_scale(step_count))),
            ),
        )

    def plan_shrink(self, step_count: int, updates_since_threshold_update: int) -> tuple[float, bool]:
        """Return the threshold scale and whether a shrink is due. Both are computed once per step for all layers."""
        cached = self._last_shrink_parameters
        if cached is None or cached[0] != step_count:
            cached = self._last_shrink_parameters = (
                step_count,
                self.get_threshold_scale(step_count),
                self.get_shrink_interval(step_count),
            )
        _, threshold_scale, interval = cached
        if self.is_long and interval < LONG_SHRINK_INTERVAL:
            # Lambda depends on the pruned weights' drift at the threshold update, so a shrink directly precedes it.
            return (
                threshold_scale,
                updates_since_threshold_update % LONG_SHRINK_INTERVAL == 0
                or updates_since_threshold_update == self.threshold_interval - 1,
            )
        return threshold_scale, updates_since_threshold_update % interval == 0

    def _interpolate_geometric(self, initial: float, final: float, step_count: int) -> float:
        return initial * (final / initial) ** min(1.0, self.get_progress(step_count))


_shared_schedules: weakref.WeakValueDictionary[tuple[int, int | None], SearchSchedule] = weakref.WeakValueDictionary()
"""Keyed by the id of the settings, which each schedule keeps alive, and by the run's length."""


def get_shared_schedule(settings: Settings, steps: int | None) -> SearchSchedule:
    """Return the `SearchSchedule` shared by all searches with this ``settings`` object and ``steps``."""
    return _shared_schedules.setdefault((id(settings), steps), SearchSchedule(settings, steps))
