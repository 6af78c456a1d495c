"""Estimation of the number of calibration examples, from the input rows that one example gives each layer."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection

from astra_fx.passes.capture import CapturedGraph
from astra_fx.passes.matmuls import find_matmuls
from astra_fx.sparsity.layouts import Axes

ROWS_PER_INPUT_FEATURE = 6
"""Rows per input feature that give an accurate estimate of a layer's Hessian."""
_COVERED_WEIGHT_FRACTION = 0.9
"""Fraction of the weights that must get enough rows. A pooler gets one row per example, and would need thousands."""
_MIN_EXAMPLE_COUNT = 32
_MAX_ACTIVATION_NUMEL = 2**28
"""Limit on the largest activation, summed over all examples, since several such activations are in memory at once."""


def estimate_example_count(captured: CapturedGraph, names: Collection[str], traced_example_count: float) -> int:
    """Return the number of examples that calibrate the weights in ``names``.

    ``captured`` is the graph of a batch of ``traced_example_count`` typical examples.
    """
    row_counts: collections.Counter[str] = collections.Counter()
    axes_by_name, max_output_numel = {}, 1
    for matmul in find_matmuls(captured):
        if matmul.name in names:
            output_numel = matmul.node.meta["val"].numel()
            row_counts[matmul.name] += output_numel // matmul.axes.shape[matmul.axes.output_dim]
            axes_by_name[matmul.name], max_output_numel = matmul.axes, max(max_output_numel, output_numel)
    requirements = sorted(
        (
            ROWS_PER_INPUT_FEATURE * _count_input_features(axes) * traced_example_count / max(1, row_counts[name]),
            math.prod(axes.shape),
        )
        for name, axes in axes_by_name.items()
    )
    cumulative_numels = list(itertools.accumulate(numel for _, numel in requirements))
    required_count = next(
        (
            example_count
            for (example_count, _), numel in zip(requirements, cumulative_numels, strict=True)
            if numel >= _COVERED_WEIGHT_FRACTION * cumulative_numels[-1]
        ),
        0,
    )
    return max(
        _MIN_EXAMPLE_COUNT,
        min(math.ceil(required_count), int(_MAX_ACTIVATION_NUMEL * traced_example_count / max_output_numel)),
    )


def _count_input_features(axes: Axes) -> int:
    """Return the input feature count summed over a weight's matrices, since stacked experts split the rows."""
    return math.prod(axes.shape) // axes.shape[axes.output_dim]
