"""A progress bar on standard error."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from tqdm import tqdm

from astra_fx._utils.model_calls import ProgressCallback


@contextlib.contextmanager
def show_progress(title: str, *, delay: float = 0.0, disable: bool = False) -> Iterator[ProgressCallback]:
    """Yield the callback of a progress bar that appears after ``delay`` seconds, unless ``disable`` is set."""
    with tqdm(
        desc=title,
        total=1,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining",
        delay=delay,
        disable=disable,
        mininterval=0.2 if sys.stderr.isatty() else 20,
    ) as progress_bar:

        def update_progress(completed_count: int, total_count: int) -> None:
            progress_bar.total = total_count
            progress_bar.update(completed_count - progress_bar.n)

        yield update_progress
