"""A retrieval dataset in BEIR's layout: ``queries.jsonl``, ``corpus.jsonl`` and ``qrels/SPLIT.tsv``."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from astra_fx.integrations.data.sources import DataSource

_QRELS_COLUMNS = ("query-id", "corpus-id", "score")


def is_beir_directory(source: DataSource) -> bool:
    """Return whether ``source`` has queries and a corpus in separate files."""
    return all((Path(source.name) / name).is_file() for name in ("queries.jsonl", "corpus.jsonl"))


def read_beir_texts(source: DataSource) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield a location with each relevant ``(query, document)``, and with each other ``(document,)``."""
    directory = Path(source.name)
    if not (qrels_path := directory / "qrels" / f"{source.split}.tsv").is_file():
        splits = ", ".join(sorted(file.stem for file in directory.glob("qrels/*.tsv"))) or "none"
        raise FileNotFoundError(f"{qrels_path} does not exist: choose --split from {splits}")
    queries = {text_id: text for _, text_id, text in _read_texts(directory / "queries.jsonl")}
    queries_by_document: dict[str, list[str]] = {}
    for location, fields in DataSource(str(qrels_path), source.split).read_records(_QRELS_COLUMNS):
        try:
            if float(fields["score"]) > 0:
                queries_by_document.setdefault(fields["corpus-id"], []).append(queries[fields["query-id"]])
        except (KeyError, ValueError) as error:
            raise ValueError(
                f"{location}: expected a query-id of queries.jsonl, a corpus-id and a numeric score, got {fields}"
            ) from error
    for location, text_id, document in _read_texts(directory / "corpus.jsonl"):
        inputs: list[tuple[str, ...]] = [(query, document) for query in queries_by_document.pop(text_id, ())]
        yield from ((location, texts) for texts in inputs or [(document,)])
    if queries_by_document:
        source.notes.append(f"ignored {len(queries_by_document):,} relevant documents that corpus.jsonl lacks")


def _read_texts(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield each record's location, id and text. A title precedes the text, as in BEIR's evaluation."""
    for location, fields in DataSource(str(path), "").read_records():
        if "_id" not in fields or not isinstance(fields.get("text"), str):
            raise ValueError(f"{location}: expected the columns _id and text, got {', '.join(fields)}")
        yield location, str(fields["_id"]), f"{fields.get('title') or ''} {fields['text']}".strip()
