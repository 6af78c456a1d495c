import itertools
import random

import pytest

from astra_fx.compression.frontier import Allocation, compute_frontier, merge_allocations


@pytest.mark.parametrize("seed", range(10))
def test_compute_frontier_returns_optimal_allocations_from_dense_to_fastest(seed):
    generator = random.Random(seed)
    candidate_lists = [
        [Allocation(1.0, 0.0)]
        + [Allocation(generator.uniform(0.1, 1.2), generator.random(), {name: str(index)}) for index in range(4)]
        for name in "abc"
    ]
    combinations = list(map(merge_allocations, itertools.product(*candidate_lists)))
    frontier = compute_frontier(candidate_lists)
    assert frontier[0] == Allocation(3.0, 0.0)
    assert frontier[-1].seconds == min(other.seconds for other in combinations)
    assert all(slow.seconds > fast.seconds for slow, fast in itertools.pairwise(frontier))
    for point in frontier:
        assert point.error == min(other.error for other in combinations if other.seconds <= point.seconds)
