"""Running NumPy code, which releases the GIL, on as many threads as torch uses."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
_OMP_PAUSE_SOFT = 1


def map_in_threads(function: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> list[ResultT]:
    """Return ``function`` of each of ``items``, in order. The threads exit with the call, so a later fork is safe."""
    thread_count = min(torch.get_num_threads(), len(items))
    if thread_count <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))


@functools.cache
def register_fork_handler() -> None:
    """Register a handler that frees the forking thread's OpenMP pool before each ``os.fork``.

    A child inherits libgomp's pool without its threads, and deadlocks in its first parallel region. After the pause,
    parent and child each start a new pool on demand.
    """
    pause_resources = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    if pause_resources is not None and hasattr(os, "register_at_fork"):
        os.register_at_fork(before=functools.partial(pause_resources, _OMP_PAUSE_SOFT))
