"""Single-label and multi-label classification of a text or a text pair."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from astra_fx.integrations.data.columns import LABEL, PASSAGE, QUERY, TEXT, Schema
from astra_fx.integrations.metrics import Metric, compute_match_rate
from astra_fx.integrations.tasks.base import Example, Task


class Classification(Task):
    """Text classification. Subclasses classify images and audio."""

    name = "text classification"
    schemas: ClassVar[Sequence[Schema]] = ((QUERY, PASSAGE), (TEXT,))
    label_columns = LABEL
    has_class_labels = True

    @property
    def _is_multi_label(self) -> bool:
        return getattr(self.config, "problem_type", None) == "multi_label_classification"

    def group_by_length(self, examples: Sequence[Example], batch_size: int | None = None) -> list[list[int]]:
        # A decoder needs config.pad_token_id to locate the last token of a padded sequence.
        can_batch = self.modality or getattr(self.config, "pad_token_id", None) is not None
        return super().group_by_length(examples, batch_size if can_batch else 1)

    def predict_batch(self, model: Any, examples: Sequence[Example]) -> list[Any]:
        logits = self.compute_logits(model, examples)
        if self._is_multi_label:
            return [set(row.nonzero().flatten().tolist()) for row in logits > 0]
        return logits.argmax(-1).tolist()

    def parse_target(self, example: Example) -> Any:
        if not self._is_multi_label:
            return self._label_encoder.encode_label(example.label)
        labels = example.label if isinstance(example.label, list) else [example.label]
        if len(labels) == len(self.config.id2label) > 2 and set(labels) <= {0, 1}:  # A multi-hot vector.
            return {index for index, flag in enumerate(labels) if flag}
        return set(map(self._label_encoder.encode_label, labels))

    def compute_task_metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> list[Metric]:
        return [compute_match_rate("accuracy", predictions, targets)]

    def compute_fidelity_metrics(self, predictions: Sequence[Any], dense_predictions: Sequence[Any]) -> list[Metric]:
        return [dataclasses.replace(compute_match_rate("agreement", predictions, dense_predictions), drop_threshold=30)]
