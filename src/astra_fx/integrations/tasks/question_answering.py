"""Extractive question answering, where the answer is a span of the context."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from astra_fx.integrations.data.columns import require_text
from astra_fx.integrations.metrics import Metric, compute_f_score, split_words
from astra_fx.integrations.tasks.base import Example, Task, prepare_model_inputs

_MAX_ANSWER_TOKENS = 30
_ARTICLES = {"a", "an", "the"}


class QuestionAnswering(Task):
    """The metric is SQuAD's word-level F1. A context is truncated to ``max_length``."""

    name = "question answering"
    schemas = ((("question", "query"), ("context", "passage", "document", "text")),)
    label_columns = ("answers.text", "answers", "answer")
    batch_size = 8

    def predict_batch(self, model: Any, examples: Sequence[Example]) -> list[str]:
        encoding, answers = self.preprocess_examples(examples), []
        output = model(**prepare_model_inputs(encoding, model))
        for row, example in enumerate(examples):
            positions = [index for index, sequence_id in enumerate(encoding.sequence_ids(row)) if sequence_id == 1]
            if not positions:
                answers.append("")
                continue
            span_logits = output["start_logits"][row, positions, None].float() + output["end_logits"][row, positions]
            is_valid_span = torch.ones_like(span_logits, dtype=torch.bool).triu().tril(_MAX_ANSWER_TOKENS - 1)
            best_span = divmod(int(span_logits.where(is_valid_span, -math.inf).argmax()), len(positions))
            first_token, last_token = (encoding.token_to_chars(row, positions[index]) for index in best_span)
            answers.append(example.inputs[1][first_token.start : last_token.end])
        return answers

    def parse_target(self, example: Example) -> list[str]:
        answers = example.label if isinstance(example.label, list) else [example.label]
        return [require_text(answer["text"] if isinstance(answer, Mapping) else answer) for answer in answers] or [""]

    def compute_task_metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> list[Metric]:
        return [Metric.from_rows("answer F1", map(_compute_max_f1, predictions, targets))]

    def compute_fidelity_metrics(self, predictions: Sequence[Any], dense_predictions: Sequence[Any]) -> list[Metric]:
        references = ([answer] for answer in dense_predictions)
        return [Metric.from_rows("answers kept", map(_compute_max_f1, predictions, references), drop_threshold=35)]


def _compute_max_f1(answer: str, references: Sequence[str]) -> float:
    answer_words, *reference_words = (
        [word for word in split_words(text) if word not in _ARTICLES] for text in (answer, *references)
    )
    return max(compute_f_score(answer_words, words) for words in reference_words)
