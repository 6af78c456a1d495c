"""Timing a call, including the work that it queues on a GPU."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch


def measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the wall time of one call of ``function``, synchronizing ``device`` before and after it."""
    _synchronize_device(device)
    start_time = time.perf_counter()
    function()
    _synchronize_device(device)
    return time.perf_counter() - start_time


def _synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def capture_cuda_graph(function: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """Capture ``function``, which must have run once already, as a CUDA graph on ``device``. Return its ``replay``."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        function()
    return graph.replay
