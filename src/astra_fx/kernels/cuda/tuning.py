"""Selects, by timing, the layouts that a weight is stored in, and the token counts that each one serves."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from astra_fx.kernels.cuda import runtime
from astra_fx.kernels.cuda.backend import GemmEpilogue, GemmShape
from astra_fx.kernels.cuda.dense import DenseBackend
from astra_fx.kernels.cuda.probe import create_test_matrix, is_close
from astra_fx.kernels.cuda.verification import LAYOUTS, MISMATCH_REASON, describe_exception, drop_backend, find_backend

Schedule = tuple[tuple[int, str], ...]
"""Pairs of a minimum token count and the layout that serves from there on, in ascending order from 0."""

TOKEN_COUNTS = (16, 128, 512, 2048, 8192)
MIN_TUNED_NUMEL = 1 << 18
"""For a smaller weight, the times are those of the kernel launches."""
_MAX_OPERAND_NUMEL = 1 << 28
_SECOND_LAYOUT_PENALTY = 1.05
"""A second layout costs memory, so it has to gain this factor at some token count."""


def select_schedule(shape: GemmShape) -> Schedule:
    """Return a schedule of at most two layouts. It is empty unless a sparse backend passes its checks.

    Two 8-bit layouts are smaller than the 16-bit weight. A dense 16-bit copy is not, so it needs spare memory.
    """
    is_8_bit = shape.dtype.itemsize == 1
    is_tuned = (
        shape.out_features * shape.in_features >= MIN_TUNED_NUMEL
        and not torch.are_deterministic_algorithms_enabled()
        and (is_8_bit or runtime.has_spare_memory(shape.device))
    )
    with runtime.select_device(shape.device):
        seconds = _measure_layouts(shape) if is_tuned else {}
    sparse_layouts = [layout for layout in LAYOUTS if layout != DenseBackend.layout and find_backend(layout, shape)]
    if not sparse_layouts:
        return ()
    return compute_schedule(seconds, must_end_sparse=not is_8_bit) if is_tuned else ((0, sparse_layouts[0]),)


def compute_schedule(seconds: dict[str, Sequence[float]], *, must_end_sparse: bool) -> Schedule:
    """Return the best schedule for the times of each layout at the first `TOKEN_COUNTS`."""
    if must_end_sparse and DenseBackend.layout in seconds:
        seconds = seconds | {DenseBackend.layout: [*seconds[DenseBackend.layout][:-1], math.inf]}
    best_times = list(map(min, zip(*seconds.values(), strict=True)))

    def compute_cost(layouts: tuple[str, ...]) -> float:
        """The largest slowdown against the fastest layout, at any token count."""
        times = map(min, zip(*(seconds[layout] for layout in layouts), strict=True))
        slowdown = max(time / best_time for time, best_time in zip(times, best_times, strict=True))
        return slowdown * _SECOND_LAYOUT_PENALTY ** (len(layouts) - 1)

    layouts = min((subset for size in (1, 2) for subset in itertools.combinations(seconds, size)), key=compute_cost)
    schedule: list[tuple[int, str]] = []
    for index, token_count in enumerate(TOKEN_COUNTS[: len(best_times)]):
        _, layout = min((seconds[layout][index], layout) for layout in layouts)
        if not schedule or schedule[-1][1] != layout:
            schedule.append((token_count if schedule else 0, layout))
    return tuple(schedule)


@functools.cache
@torch.no_grad()
def _measure_layouts(shape: GemmShape) -> dict[str, Sequence[float]]:
    """Return the time of each layout at each token count. A backend that fails at one of them is dropped."""
    max_token_count = max(TOKEN_COUNTS[0], _MAX_OPERAND_NUMEL // max(shape.out_features, shape.in_features))
    inputs = [create_test_matrix(count, shape.in_features, shape) for count in TOKEN_COUNTS if count <= max_token_count]
    matrix = create_test_matrix(shape.out_features, shape.in_features, shape, is_sparse=True)
    with torch.autocast(shape.device.type, enabled=False):
        # The last tokens, whose tiles depend most on the token count.
        expected = [x[-TOKEN_COUNTS[0] :].bfloat16() @ matrix.bfloat16().T for x in inputs]
    seconds: dict[str, Sequence[float]] = {}
    for layout in LAYOUTS:
        while layout not in seconds and (backend := find_backend(layout, shape)):
            try:
                weight = backend.compress_weight(matrix)
                runs = [functools.partial(backend.run_padded, x, weight, shape, GemmEpilogue()) for x in inputs]
                if all(is_close(run()[-len(y) :], y) for run, y in zip(runs, expected, strict=True)):
                    seconds[layout] = [runtime.measure_device_seconds(run, shape.device) for run in runs]
                else:
                    drop_backend(backend, shape, MISMATCH_REASON)
            except Exception as error:
                drop_backend(backend, shape, describe_exception(error))
    return seconds
