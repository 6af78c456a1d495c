"""A sentence-transformers ``CrossEncoder``, whose scores come from a classifier, a causal LM or separate modules."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from astra_fx.integrations.data.labels import LabelEncoder
from astra_fx.integrations.tasks.base import Example
from astra_fx.integrations.tasks.pipeline import PipelineTask
from astra_fx.integrations.tasks.reranking import Reranking
from astra_fx.integrations.tasks.text_classification import Classification


class _CrossEncoderTask(PipelineTask):
    def preprocess_examples(self, examples: Sequence[Example], **tokenizer_kwargs: Any) -> Any:
        return self.preprocess_inputs([inputs if len(inputs) > 1 else inputs[0] for inputs, *_ in examples])

    def distillation_forward(self, model: Any, features: Mapping[str, Any]) -> Tensor:  # type: ignore[override]
        """Return the scores before the activation, with one row per example."""
        scores = self.run_pipeline(model, features)["scores"]
        return scores.reshape(len(scores), -1)

    def compute_logits(self, model: Any, examples: Sequence[Example]) -> Tensor:
        return self.distillation_forward(model, self.preprocess_examples(examples))


class CrossEncoderReranking(_CrossEncoderTask, Reranking):
    """A pipeline with one score per pair."""


class CrossEncoderClassification(_CrossEncoderTask, Classification):
    """A pipeline with one score per class."""

    @functools.cached_property
    def _label_encoder(self) -> LabelEncoder:
        class_count = self.pipeline.num_labels
        if len(self.config.id2label) == class_count:
            return LabelEncoder(self.config.id2label)
        return LabelEncoder({index: f"LABEL_{index}" for index in range(class_count)})
