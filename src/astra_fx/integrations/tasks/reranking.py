"""Reranking and text regression: one score per query-passage pair or per text."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from astra_fx.integrations.data.columns import (
    LABEL,
    NEGATIVE,
    PASSAGE,
    POSITIVES,
    QUERY,
    TEXT,
    ensure_list,
    require_text,
)
from astra_fx.integrations.data.labels import parse_score
from astra_fx.integrations.data.sources import Record
from astra_fx.integrations.metrics import Metric, compute_rank_correlation
from astra_fx.integrations.tasks.base import Example, Task


class Reranking(Task):
    """A record has one passage or a list. If it also has negatives, passages are labeled 1 and negatives 0."""

    name = "reranking"
    schemas = ((QUERY, (*PASSAGE, *POSITIVES)), (TEXT,))
    label_columns = (*LABEL, "scores")

    def parse_record(self, values: list[Any], label: Any, record: Record) -> Iterator[Example]:
        *query, passages = values
        passages, labels = ensure_list(passages), ensure_list(label)
        if column := next((name for name in NEGATIVE if record.fields.get(name)), None):
            negatives = ensure_list(record.fields[column])
            passages, labels = passages + negatives, [1] * len(passages) + [0] * len(negatives)
        if label is not None and len(labels) != len(passages):
            raise TypeError(f"expected one label per passage, got {len(labels)} labels for {len(passages)} passages")
        for passage, passage_label in itertools.zip_longest(passages, labels[: len(passages)]):
            yield Example(tuple(map(require_text, [*query, passage])), passage_label, record.location)

    def predict_batch(self, model: Any, examples: Sequence[Example]) -> list[float]:
        return self.compute_logits(model, examples)[:, 0].tolist()

    def parse_target(self, example: Example) -> float:
        return parse_score(example.label)

    def compute_task_metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> list[Metric]:
        return [compute_rank_correlation("rank correlation with the labels", predictions, targets)]

    def compute_fidelity_metrics(self, predictions: Sequence[Any], dense_predictions: Sequence[Any]) -> list[Metric]:
        return [compute_rank_correlation("rank correlation", predictions, dense_predictions)]
