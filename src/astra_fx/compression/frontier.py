"""The allocations that have the least total error for their total time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Allocation:
    """A choice for some layers, with its time and estimated error. A layer that is not listed is unchanged."""

    seconds: float
    error: float
    patterns: Mapping[str, str] = field(default_factory=dict)
    """By weight name."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """By the weight name of the sublayer's output projection."""


def merge_allocations(allocations: Sequence[Allocation]) -> Allocation:
    """Return the union of ``allocations`` for disjoint layers. Times and errors add."""
    return Allocation(
        sum(allocation.seconds for allocation in allocations),
        sum(allocation.error for allocation in allocations),
        {name: pattern for allocation in allocations for name, pattern in allocation.patterns.items()},
        {name: width for allocation in allocations for name, width in allocation.widths.items()},
    )


def compute_frontier(candidate_lists: Sequence[Sequence[Allocation]]) -> list[Allocation]:
    """Return the lower convex hull of all combinations of one candidate from each list, slowest first.

    The first candidate of each list is the unchanged one, so the first result is the dense model.
    """
    steps = []
    for index, candidates in enumerate(candidate_lists):
        current, slope = candidates[0], 0.0
        while faster := [candidate for candidate in candidates if candidate.seconds < current.seconds]:
            slopes = [(other.error - current.error) / (current.seconds - other.seconds) for other in faster]
            # The maximum keeps one list's steps in order despite rounding.
            current, slope = faster[slopes.index(min(slopes))], max(slope, min(slopes))
            steps.append((slope, index, current))
    choices = [candidates[0] for candidates in candidate_lists]
    frontier = [merge_allocations(choices)]
    for _, index, candidate in sorted(steps, key=lambda step: step[0]):
        choices[index] = candidate
        frontier.append(merge_allocations(choices))
    return frontier
