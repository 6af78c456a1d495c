"""Atomic file writes: a failure leaves the existing files unchanged."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the file name of ``path``. On success, move it and its siblings next to ``path``."""
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {target}: expected a file path, got a directory")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = tempfile.TemporaryDirectory(dir=target.parent, prefix=".astra-fx-")
    except OSError as error:
        raise OSError(f"cannot write {target}: {error.strerror}") from error
    with temporary_directory as directory, _add_filename_to_errors(target):
        temporary_path = Path(directory, target.name)
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode  # safetensors would create its file with mode 0600.
        yield temporary_path
        # The target moves last, because it may reference its siblings.
        for file in sorted(Path(directory).iterdir(), key=lambda file: file.name == target.name):
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
            file.chmod(target.stat().st_mode if target.exists() else default_mode)
            file.replace(target.with_name(file.name))


@contextlib.contextmanager
def _add_filename_to_errors(target: Path) -> Iterator[None]:
    """Set ``target`` as the filename of an OSError that has none, such as ENOSPC from a write."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(target)
        raise
