"""All queries to the CUDA runtime. Without a GPU, the tests replace these functions."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from astra_fx._utils.timing import capture_cuda_graph, measure_seconds

_CALLS_PER_REPLAY, _REPLAY_COUNT = 8, 3


@functools.cache
def get_capability(device: torch.device) -> tuple[int, int]:
    """Return the compute capability, or ``(0, 0)`` for any device but an NVIDIA GPU."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Return whether Triton is installed, and can launch kernels on ``device``."""
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def select_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make ``device`` current inside the context. The libraries launch their kernels on the current device."""
    return torch.cuda.device(device)


def get_stream_handle(device: torch.device) -> int:
    """Return the current ``cudaStream_t`` of ``device``."""
    return torch.cuda.current_stream(device).cuda_stream


def is_capturing() -> bool:
    """Return whether the current stream is recording a CUDA graph, in which nothing may synchronize."""
    return torch.cuda.is_current_stream_capturing()


def has_spare_memory(device: torch.device) -> bool:
    """Return whether over half of the device's memory is free, or unused in torch's cache."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return free_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) > total_bytes / 2


def measure_device_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the time of one call in a replayed CUDA graph, which excludes the host's overhead."""

    def call_repeatedly() -> None:
        for _ in range(_CALLS_PER_REPLAY):
            function()

    function()
    replay = capture_cuda_graph(call_repeatedly, device)
    return min(measure_seconds(replay, device) for _ in range(_REPLAY_COUNT)) / _CALLS_PER_REPLAY
