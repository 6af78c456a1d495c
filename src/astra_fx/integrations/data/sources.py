"""Streaming records from a file, a directory or a dataset, so that memory depends only on the sample size.

A record is one raw row of a source. A task converts it to zero or more examples.
"""

from __future__ import annotations

import contextlib
import json
import operator
import random
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from astra_fx.integrations.data.csv_reader import read_table_rows
from astra_fx.integrations.data.media import Modality
from astra_fx.integrations.data.text_files import MAX_RECORD_CHARACTERS, open_text, read_lines

MAX_STREAMED_ROWS = 200_000
"""Limit on the rows read from a hub dataset, whose size may be unbounded."""
_JSON_SUFFIXES = (".json", ".jsonl", ".jsonlines", ".ndjson", ".ldjson", ".jl")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_FILE_SUFFIXES = (".txt", *_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".parquet", ".gz")
_METADATA_FILES = ("metadata.jsonl", "metadata.csv")
Item = TypeVar("Item")


class Record(NamedTuple):
    """One row of a source. Field names are lowercase, and those of a nested mapping are ``outer.inner``."""

    location: str
    fields: dict[str, Any]


class NamedClassIndex(int):
    """A dataset's class index, with the class name from its ``ClassLabel`` feature."""

    name: str


@dataclass
class DataSource:
    """The file, directory or dataset that ``--data`` names. ``notes`` collects messages about how it was read."""

    name: str
    split: str
    notes: list[str] = field(default_factory=list)

    @property
    def base_directory(self) -> Path:
        """The directory that paths in the records are relative to."""
        return Path(self.name) if Path(self.name).is_dir() else Path(self.name).parent

    def check_exists(self) -> None:
        """Raise FileNotFoundError if ``name`` is a missing path. Commands call this before they load a model."""
        path = Path(self.name)
        if not path.exists() and (path.suffix.lower() in _FILE_SUFFIXES or self.name.startswith((".", "/"))):
            raise FileNotFoundError(f"the data file {path} does not exist")

    def read_records(self, known_columns: Collection[str] = (), modality: Modality | None = None) -> Iterator[Record]:
        """Yield each record.

        Args:
            known_columns: A table's header must contain one of these names.
            modality: The type of the files to read if ``name`` is a directory.
        """
        self.check_exists()
        path = Path(self.name)
        if path.is_file() and path.suffix.lower() != ".parquet":
            rows = _read_file_rows(path, known_columns)
        elif modality and path.is_dir() and not _is_dataset(path):
            tables = [entry for entry in sorted(path.iterdir()) if entry.name.lower() in _METADATA_FILES]
            rows = _read_file_rows(tables[0], known_columns) if tables else modality.list_records(path, self.notes)
        else:
            rows = self._read_dataset_rows()
        is_empty = True
        for location, fields in rows:
            is_empty = False
            yield Record(location, _flatten_fields(fields))
        if is_empty:
            raise ValueError(f"{self.name} is empty")

    def _read_dataset_rows(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        dataset, is_local = _open_dataset(self.name, self.split), Path(self.name).exists()
        class_names = {
            column: getattr(getattr(feature, "feature", feature), "names", None)
            for column, feature in (dataset.features or {}).items()
        }
        for row_number, row in enumerate(dataset.decode(False) if dataset.features else dataset, 1):
            if row_number > MAX_STREAMED_ROWS and not is_local:
                self.notes.append(f"only the first {MAX_STREAMED_ROWS:,} rows of {self.name} were read")
                return
            fields = {column: _attach_class_names(value, class_names.get(column)) for column, value in row.items()}
            yield f"row {row_number}", fields


def reservoir_sample(items: Iterable[Item], max_count: int) -> tuple[list[Item], int]:
    """Return a seeded uniform sample of up to ``max_count`` items in their original order, and the total count."""
    generator, count = random.Random(0), 0
    reservoir: list[tuple[int, Item]] = []
    for count, item in enumerate(items, 1):
        if count <= max_count:
            reservoir.append((count, item))
        elif (index := generator.randrange(count)) < max_count:
            reservoir[index] = (count, item)
    return [item for _, item in sorted(reservoir, key=operator.itemgetter(0))], count


def _flatten_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    top_level = {str(key).strip().lower(): value for key, value in fields.items()}
    return top_level | {
        f"{outer_key}.{inner_key}": value
        for outer_key, mapping in top_level.items()
        if isinstance(mapping, Mapping)
        for inner_key, value in _flatten_fields(mapping).items()
    }


def _attach_class_names(value: Any, class_names: Sequence[str] | None) -> Any:
    if class_names and isinstance(value, list):
        return [_attach_class_names(element, class_names) for element in value]
    if class_names and isinstance(value, int) and 0 <= value < len(class_names):
        value = NamedClassIndex(value)
        value.name = class_names[value]
    return value


def _read_file_rows(path: Path, known_columns: Collection[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _TABLE_SUFFIXES:
        yield from read_table_rows(path, known_columns, is_tsv=suffix != ".csv")
    elif suffix == ".json" and (rows := _read_json_document(path)) is not None:
        yield from ((f"row {row_number}", _convert_to_fields(row)) for row_number, row in enumerate(rows, 1))
    else:
        if suffix not in (".txt", *_JSON_SUFFIXES):
            _check_not_json_lines(path)
        for line_number, line in enumerate(read_lines(path), 1):
            if line.strip():
                location = f"{path}, line {line_number}"
                row = _parse_json_line(line, location) if suffix in _JSON_SUFFIXES else line.rstrip()
                yield location, _convert_to_fields(row)


def _check_not_json_lines(path: Path) -> None:
    """Raise ValueError if an unrecognized suffix would cause JSON objects to be read as plain text."""
    with contextlib.suppress(json.JSONDecodeError):
        if isinstance(json.loads(next((line for line in read_lines(path) if line.strip()), "")), dict):
            raise ValueError(f"{path} starts with a JSON object: name it .jsonl to parse it, or .txt for plain text")


def _read_json_document(path: Path) -> list[Any] | None:
    """Return the list of rows at the top level or under one key, or None if ``path`` is in JSON Lines format."""
    with open_text(path) as file:
        text = file.read(MAX_RECORD_CHARACTERS)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        if len(text) == MAX_RECORD_CHARACTERS:
            raise ValueError(
                f"{path} is over the limit of {MAX_RECORD_CHARACTERS:,} characters for a JSON document: use .jsonl"
            ) from error
        raise ValueError(f"{path} is not JSON in UTF-8: {error}") from error
    if isinstance(document, dict):
        lists = [
            value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        return lists[0] if len(lists) == 1 and not {"role", "from"} & set(lists[0][0]) else [document]
    return document if isinstance(document, list) else [document]


def _parse_json_line(line: str, location: str) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        raise ValueError(f"{location} is not JSON: {error}") from error


def _convert_to_fields(row: Any) -> Mapping[str, Any]:
    return row if isinstance(row, dict) else {"text": row}


def _is_dataset(directory: Path) -> bool:
    return _is_saved_dataset(directory) or any(directory.glob("*.parquet")) or any(directory.glob("*/*.parquet"))


def _is_saved_dataset(directory: Path) -> bool:
    """Whether ``directory`` was written by ``datasets``' ``save_to_disk``."""
    return (directory / "state.json").is_file() or (directory / "dataset_dict.json").is_file()


def _open_dataset(name_or_path: str, split: str) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise ImportError(
            f"{name_or_path} is a Parquet file or a dataset, which requires: pip install datasets"
        ) from error
    path = Path(name_or_path)
    if path.is_file():
        return datasets.load_dataset("parquet", data_files=name_or_path, split="train", streaming=True)
    if _is_saved_dataset(path):
        dataset = datasets.load_from_disk(name_or_path)
        if isinstance(dataset, dict) and split not in dataset:
            raise ValueError(f"{name_or_path} has no split {split!r}: choose --split from {', '.join(dataset)}")
        return (dataset[split] if isinstance(dataset, dict) else dataset).to_iterable_dataset()
    name, _, subset = (name_or_path, "", "") if path.exists() else name_or_path.partition(":")
    return datasets.load_dataset(name, subset or None, split=split, streaming=True)
