"""Reading UTF-8 files, optionally gzipped, within size limits."""

from __future__ import annotations

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

MAX_RECORD_CHARACTERS = 2**28
"""Limit on one line, one table cell, or one JSON document."""
MAX_GZIP_RATIO = 100
"""Limit on decompressed over compressed size. Natural text is below 10."""
GZIP_EXEMPT_BYTES = 2**26
"""Decompressed size up to which `MAX_GZIP_RATIO` does not apply."""


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open ``path`` for reading. Raises ValueError for invalid UTF-8, and for a corrupt or oversized gzip stream."""
    is_gzip = path.suffix.lower() == ".gz"
    try:
        if is_gzip:
            _check_gzip_ratio(path)
        with gzip.open(path, "rt", encoding="utf-8-sig") if is_gzip else path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is truncated or not a gzip file ({error})") from error


def read_lines(path: Path) -> Iterator[str]:
    """Yield each line of ``path``, with its newline."""
    with open_text(path) as file:
        while line := file.readline(MAX_RECORD_CHARACTERS + 1):
            if "\0" in line:
                raise ValueError(f"{path} contains NUL bytes, so it is not UTF-8 text: save it as UTF-8")
            if len(line) > MAX_RECORD_CHARACTERS:
                raise ValueError(f"{path} has a line over the limit of {MAX_RECORD_CHARACTERS:,} characters: split it")
            yield line


def _check_gzip_ratio(path: Path) -> None:
    """Decompress in constant memory before parsing, which would take far longer to reach the limit."""
    with path.open("rb") as compressed, gzip.open(compressed) as file:
        while file.read(2**20):
            if file.tell() > max(GZIP_EXEMPT_BYTES, MAX_GZIP_RATIO * compressed.tell()):
                raise ValueError(
                    f"{path} exceeds the gzip limit: it expands past {GZIP_EXEMPT_BYTES >> 20} MiB at more than "
                    f"{MAX_GZIP_RATIO} times its compressed size. If that is intended, decompress it first"
                )
