"""The rows of a CSV or TSV file whose first non-blank row is its header."""

from __future__ import annotations

import contextlib
import csv
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from astra_fx.integrations.data.text_files import MAX_RECORD_CHARACTERS, read_lines

_UNIT_CELL = re.compile(r"|-|\([^()]{1,20}\)|\[[^][]{1,20}\]")
_TOTAL_CELL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_NUMERIC_CELL = re.compile(r"[-+\d.,% ]*")


def read_table_rows(
    path: Path, known_columns: Collection[str], *, is_tsv: bool
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's location and cells. The header must contain one of the ``known_columns``."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    first_line, delimiter = next((line for line in read_lines(path) if line.strip()), ""), "\t" if is_tsv else ","
    if not is_tsv:
        with contextlib.suppress(csv.Error):  # A single column has no delimiter.
            delimiter = csv.Sniffer().sniff(first_line[:4096], ",;\t|").delimiter
    if delimiter == "\t" and not _is_quoted_tsv(path, first_line.count("\t")):
        rows = csv.reader(read_lines(path), delimiter=delimiter, quoting=csv.QUOTE_NONE)
    else:
        rows = csv.reader(read_lines(path), delimiter=delimiter, strict=True)
    header: list[str] = []
    last_row: tuple[str, list[str]] | None = None
    try:
        for cells in ([cell.strip() for cell in row] for row in rows):
            location, names = f"{path}, line {rows.line_num}", [cell.lower() for cell in cells]
            if not any(cells) or names == header:
                continue
            if not header:
                _check_header(header := names, known_columns, location)
            elif any(cells[len(header) :]):
                raise ValueError(f"{location} has {len(cells)} cells, expected {len(header)}: quote its {delimiter!r}")
            else:
                if last_row is None and len(header) > 1 and all(map(_UNIT_CELL.fullmatch, cells)):
                    raise ValueError(f"{location} looks like a row of units: remove it, or move it if it is an example")
                last_row = location, cells
                yield location, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise ValueError(f"{path}, line {rows.line_num} has an unmatched quotation mark ({error})") from error
    if last_row and _is_totals_row(last_row[1]):
        raise ValueError(f"{last_row[0]} looks like a row of totals: remove it, or move it if it is an example")


def _is_totals_row(cells: list[str]) -> bool:
    text_cells = [cell for cell in cells if not _NUMERIC_CELL.fullmatch(cell)]
    return len(cells) > 1 and len(text_cells) == 1 and bool(_TOTAL_CELL.fullmatch(text_cells[0]))


def _check_header(header: list[str], known_columns: Collection[str], location: str) -> None:
    if not any(name in known_columns for name in header):
        raise ValueError(
            f"{location} must be the header, but has no recognized column: choose --field from "
            f"{', '.join(header)[:200]}, or remove the lines above the header"
        )
    if repeated := [name for name in header if name in known_columns and header.count(name) > 1]:
        raise ValueError(f"{location} has more than one column named {repeated[0]!r}")


def _is_quoted_tsv(path: Path, header_tab_count: int) -> bool:
    """Whether quotation marks are CSV quoting, as pandas writes, and not text, as in an IANA TSV.

    They are text if they do not parse as quoting, or if quoting would merge lines that are each a complete row.
    """
    tab_counts: list[int] = []

    def count_tabs() -> Iterator[str]:
        for line in read_lines(path):
            if line.strip():
                tab_counts.append(line.count("\t"))
            yield line

    rows, ambiguous_line = csv.reader(count_tabs(), delimiter="\t", strict=True), 0
    try:
        for _ in rows:
            if len(tab_counts) > 1 and set(tab_counts) == {header_tab_count}:
                if header_tab_count:
                    return False
                ambiguous_line = ambiguous_line or rows.line_num
            tab_counts.clear()
    except csv.Error:
        return False
    if ambiguous_line:
        raise ValueError(
            f"{path}, line {ambiguous_line} closes a quotation from an earlier line, which is ambiguous in a TSV of "
            "one column: name the file .csv if quoted cells span lines, or .txt for one example per line"
        )
    return True
