"""Selecting the input and label columns that a task reads from a source."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from astra_fx.integrations.data.sources import Record

Schema = tuple[tuple[str, ...], ...]
"""For each input of a task, the conventional names of its column, with the canonical name first."""

TEXT = ("text", "content", "sentence", "document", "review", "body")
QUERY = ("query", "question", "anchor", "sentence1", "text1", "premise", "question1", "sentence_a", "text_a")
_SECOND_TEXT = ("sentence2", "text2", "hypothesis", "question2", "sentence_b", "text_b", "text_pair")
PASSAGE = ("passage", "document", "positive", "context", "answer", *_SECOND_TEXT, "sentence", "text")
POSITIVES = ("passages", "documents", "positives", "pos")
NEGATIVE = ("negative", "negatives", "neg")
PROMPT = ("prompt", "instruction", "input", "inputs", "source", "question", "article")
TARGET = ("target", "targets", "completion", "output", "response", "answer", "summary", "highlights", "reference")
LABEL = ("label", "labels", "class", "category", "target", "sentiment", "score", "relevance")
IMAGE = ("image", "img", "file_name", "image_path", "path", "file")
AUDIO = ("audio", "file_name", "audio_filepath", "path", "file")


class Columns(NamedTuple):
    """The columns that a task reads from every record of one source."""

    inputs: tuple[str, ...]
    label: str | None

    def __str__(self) -> str:
        return f"--field {','.join(self.inputs)} " + (f"--label {self.label}" if self.label else "(no label column)")


def select_columns(
    records: Sequence[Record], schemas: Sequence[Schema], label_names: Sequence[str], requested: Columns
) -> Columns:
    """Complete ``requested`` from the first ``records`` of a source. Raises ValueError if the choice is ambiguous."""
    values: dict[str, Any] = {}
    for record in records:
        values |= {name: value for name, value in record.fields.items() if values.get(name) is None}
    for option, names in (("--field", requested.inputs), ("--label", [requested.label] if requested.label else [])):
        if missing := [name for name in names if name not in values]:
            raise ValueError(f"{option}: expected one of the columns {', '.join(values)}, got {missing[0]}")
    if requested.inputs and len(requested.inputs) not in (input_counts := sorted(set(map(len, schemas)))):
        expected = " or ".join(map(str, input_counts))
        raise ValueError(f"--field: expected {expected} columns for this task, got {len(requested.inputs)}")
    values.pop(requested.label or "", None)
    inputs = requested.inputs or _select_inputs(values, schemas, label_names)
    candidates = [name for name in label_names if name in values and name not in inputs]
    label = requested.label or (_select_candidate(candidates, label_names, "--label") if candidates else None)
    return Columns(inputs, label)


def _select_candidate(candidates: Sequence[str], conventional_names: Sequence[str], option: str) -> str:
    """Return the canonical name, ``conventional_names[0]``, or else the only candidate."""
    if len(candidates) > 1 and candidates[0] != conventional_names[0]:
        raise ValueError(f"the columns are ambiguous: choose {option} from {', '.join(candidates)}")
    return candidates[0]


def _select_inputs(
    values: Mapping[str, Any], schemas: Sequence[Schema], label_names: Collection[str]
) -> tuple[str, ...]:
    """Return the columns of the first schema that matches, or else the only text column."""
    non_null_columns = [name for name, value in values.items() if value is not None]
    for index, schema in enumerate(schemas):
        if not all(set(names) & set(non_null_columns) for names in schema):
            continue
        inputs: list[str] = []
        for names in schema:
            if candidates := [name for name in names if name in non_null_columns and name not in inputs]:
                inputs.append(_select_candidate(candidates, names, "--field"))
        if len(inputs) < len(schema):
            continue
        single_texts = [name for name in TEXT if name in non_null_columns and name not in ("sentence", "document")]
        if len(inputs) > 1 and single_texts and (TEXT,) in schemas[index + 1 :]:
            raise ValueError(
                f"the columns are ambiguous: pass --field {single_texts[0]} for single texts, or --field "
                f"{','.join(inputs)} for pairs"
            )
        return tuple(inputs)
    candidates = [
        name
        for name in non_null_columns
        if not (name in label_names or _is_id_column(name) or isinstance(values[name], int | float))
    ]
    accepts_single_text = any(TEXT[0] in schema[0] for schema in schemas if len(schema) == 1)
    if accepts_single_text and len(candidates) == 1 and isinstance(values[candidates[0]], str):
        return (candidates[0],)
    expected = "; or ".join(" and ".join(names[0] for names in schema) for schema in schemas)
    raise ValueError(
        f"no input column was recognized: choose --field from {', '.join(values)}. "
        f"The default columns for this task are {expected}"
    )


def _is_id_column(name: str) -> bool:
    return name in ("id", "idx", "index", "uid", "uuid", "url") or name.endswith("_id")


def ensure_list(value: Any) -> list[Any]:
    """Return ``value`` if it is a list, or else a list of it."""
    return value if isinstance(value, list) else [value]


def require_text(value: Any) -> str:
    """Return ``value``. Raises TypeError unless it is a string."""
    if not isinstance(value, str):
        raise TypeError(f"expected a string, got {type(value).__name__}")
    return value
