"""Token classification, such as named-entity recognition."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from astra_fx.integrations.data.columns import TEXT, require_text
from astra_fx.integrations.data.labels import LabelError
from astra_fx.integrations.data.sources import Record
from astra_fx.integrations.metrics import Metric, compute_ratio
from astra_fx.integrations.tasks.base import Example, Task, prepare_model_inputs


class TokenClassification(Task):
    """The metric is entity-level F1, since the ``O`` tag would dominate word-level agreement."""

    name = "token classification"
    schemas = ((("tokens", "words"),), (TEXT,))
    label_columns = ("ner_tags", "tags", "labels", "ner", "pos_tags", "upos")
    has_class_labels = True

    def parse_record(self, values: list[Any], label: Any, record: Record) -> Iterator[Example]:
        [words] = values
        if not isinstance(words, list):
            text = require_text(words)
            words = text.split() if label is not None else re.findall(r"\w+|\S", self.truncate_text(text))
        tags = label.split() if isinstance(label, str) else label
        yield Example((tuple(map(require_text, words)),), tags, record.location)

    def preprocess_examples(self, examples: Sequence[Example], **tokenizer_kwargs: Any) -> Any:
        rows = [list(map(self.truncate_text, example.inputs[0][: self.max_length])) for example in examples]
        return super().preprocess_examples([Example((words,)) for words in rows], is_split_into_words=True)

    def predict_batch(self, model: Any, examples: Sequence[Example]) -> list[list[int | None]]:
        """Return the class of each word's first token, or None for a word beyond ``max_length``."""
        encoding, predictions = self.preprocess_examples(examples), []
        logits = model(**prepare_model_inputs(encoding, model))["logits"]
        for row, token_classes in enumerate(logits.argmax(-1).tolist()):
            classes_by_word = dict(reversed(list(zip(encoding.word_ids(row), token_classes, strict=True))))
            predictions.append([classes_by_word.get(index) for index in range(len(examples[row].inputs[0]))])
        return predictions

    def parse_target(self, example: Example) -> list[int]:
        if len(example.label) != len(example.inputs[0]):
            raise LabelError(f"has {len(example.label)} tags for {len(example.inputs[0])} words")
        return list(map(self._label_encoder.encode_label, example.label))

    def _decode_entities(self, class_indices: Sequence[int | None]) -> set[tuple[int, int, str]]:
        """Return each entity's first index, last index and type. A tag with no ``B-``-style prefix spans one word."""
        entities: list[tuple[int, int, str]] = []
        for index, class_index in enumerate(class_indices):
            tag = "O" if class_index is None else self.config.id2label[class_index]
            prefix, entity_type = tag.split("-", 1) if re.match("[BIESLU]-", tag) else ("B", tag)
            if prefix in "IEL" and entities and entities[-1][1:] == (index - 1, entity_type):
                entities[-1] = (entities[-1][0], index, entity_type)
            elif tag != "O":
                entities.append((index, index, entity_type))
        return set(entities)

    def _compute_entity_f1(self, name: str, predictions: Sequence[Any], references: Sequence[Any]) -> Metric:
        pairs = zip(map(self._decode_entities, predictions), map(self._decode_entities, references), strict=True)
        rows = ((2 * len(actual & expected), len(actual) + len(expected)) for actual, expected in pairs)
        return Metric.from_rows(name, rows, compute_ratio)

    def compute_task_metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> list[Metric]:
        return [self._compute_entity_f1("entity F1", predictions, targets)]

    def compute_fidelity_metrics(self, predictions: Sequence[Any], dense_predictions: Sequence[Any]) -> list[Metric]:
        metric = self._compute_entity_f1("entities kept", predictions, dense_predictions)
        return [dataclasses.replace(metric, drop_threshold=30)]
