"""Dense, sparse and multi-vector sentence-transformers models, for similarity and for retrieval."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from astra_fx._utils.model_calls import ProgressCallback
from astra_fx.integrations.data.beir import is_beir_directory, read_beir_texts
from astra_fx.integrations.data.columns import NEGATIVE, PASSAGE, POSITIVES, QUERY, TEXT, ensure_list, require_text
from astra_fx.integrations.data.labels import parse_score
from astra_fx.integrations.data.sources import DataSource, Record
from astra_fx.integrations.metrics import Metric, compute_embedding_similarity, compute_rank_correlation
from astra_fx.integrations.retrieval_metrics import DENSE_INDEX_SUFFIX, compute_retrieval_metrics
from astra_fx.integrations.tasks.base import Batch, Example
from astra_fx.integrations.tasks.pipeline import PipelineTask

_ROLES = ("query", "document")
_SYMMETRIC_COLUMNS = frozenset(QUERY) - {"query", "question", "anchor"}
"""A pair with one of these columns is no query with its relevant document."""


class Prediction(NamedTuple):
    """An example with the embedding of each of its texts."""

    example: Example
    embeddings: tuple[Tensor, ...]


def _get_roles(example: Example) -> tuple[str | None, ...]:
    """The label of a retrieval example is the tuple of its texts' roles."""
    return example.label if isinstance(example.label, tuple) else (None,) * len(example.inputs)


def _create_retrieval_example(texts: tuple[str, ...], location: str) -> Example:
    return Example(texts, _ROLES[-len(texts) :], location)


class SentenceEmbedding(PipelineTask):
    """An example is a text, a pair with a similarity score, a query with a relevant document, or another document."""

    name = "embeddings"
    schemas = ((QUERY, (*PASSAGE, *POSITIVES)), (TEXT,))
    label_columns = ("score", "similarity", "label")

    @property
    def _pipeline_class_name(self) -> str:
        return type(self.pipeline).__name__

    def _read_examples(self, source: DataSource) -> Iterator[Example]:
        if is_beir_directory(source):
            return (_create_retrieval_example(texts, location) for location, texts in read_beir_texts(source))
        return super()._read_examples(source)

    def parse_record(self, values: list[Any], label: Any, record: Record) -> Iterator[Example]:
        if len(values) == 2 and label is not None:
            yield Example(tuple(map(require_text, values)), label, record.location)
        elif len(values) == 1 or not _SYMMETRIC_COLUMNS.isdisjoint(record.fields):
            yield from (Example((require_text(value),), None, record.location) for value in values)
        else:
            negatives = [text for name in NEGATIVE for text in ensure_list(record.fields.get(name) or [])]
            for texts in [(values[0], text) for text in ensure_list(values[1])] + [(text,) for text in negatives]:
                yield _create_retrieval_example(tuple(map(require_text, texts)), record.location)

    def preprocess_examples(self, examples: Sequence[Example], **tokenizer_kwargs: Any) -> Any:
        """Preprocess the last text of each example, since a batch can have only one role."""
        return self.preprocess_inputs([example.inputs[-1] for example in examples], _get_roles(examples[0])[-1])

    def create_batches(
        self, model: Any, examples: Sequence[Example], progress: ProgressCallback | None = None
    ) -> list[Batch]:
        batches = []
        for texts in _split_by_role(examples):
            batches += super().create_batches(model, texts, progress)
        return batches

    def distillation_forward(self, model: Any, features: Mapping[str, Any]) -> Tensor:  # type: ignore[override]
        """Return the sentence embeddings, or the token embeddings of a multi-vector model."""
        is_multi_vector = self._pipeline_class_name == "MultiVectorEncoder"
        return self.run_pipeline(model, features)["token_embeddings" if is_multi_vector else "sentence_embedding"]

    def predict_batch(self, model: Any, examples: Sequence[Example]) -> list[Tensor]:
        """Return the embedding of each of ``examples``, which have one text each and the same role."""
        features = self.run_pipeline(model, self.preprocess_examples(examples), _get_roles(examples[0])[0])
        if self._pipeline_class_name == "MultiVectorEncoder":
            masks = features["attention_mask"].bool()
            return [tokens[mask].cpu() for tokens, mask in zip(features["token_embeddings"], masks, strict=True)]
        embeddings = features["sentence_embedding"][:, : getattr(self.pipeline, "truncate_dim", None)].cpu()
        is_sparse = self._pipeline_class_name == "SparseEncoder"
        return [embedding.to_sparse() if is_sparse else embedding.clone() for embedding in embeddings]

    def predict_examples(
        self, model: Any, examples: Sequence[Example], progress: ProgressCallback | None = None
    ) -> list[Prediction]:
        embeddings: dict[tuple[str, str | None], Tensor] = {}
        for texts in _split_by_role(examples):
            keys = [(text.inputs[0], text.label[0]) for text in texts]
            embeddings.update(zip(keys, super().predict_examples(model, texts, progress), strict=True))
        return [
            Prediction(example, tuple(embeddings[key] for key in zip(example.inputs, _get_roles(example), strict=True)))
            for example in examples
        ]

    def is_retrieval(self, examples: Sequence[Example]) -> bool:
        """Return whether ``examples`` have a query."""
        return any(example.label == _ROLES for example in examples)

    def parse_targets(self, examples: Sequence[Example]) -> list[Any] | None:
        """For retrieval, the target of a query is its relevant document."""
        if self.is_retrieval(examples):
            return [example.inputs[-1] for example in examples]
        return super().parse_targets([example for example in examples if not isinstance(example.label, tuple)])

    def parse_target(self, example: Example) -> float:
        return parse_score(example.label)

    def _compute_scores(self, queries: Sequence[Tensor], documents: Sequence[Tensor]) -> Tensor:
        if self._pipeline_class_name == "MultiVectorEncoder":
            return self.pipeline.similarity(list(queries), list(documents))
        return self.pipeline.similarity(torch.stack(list(queries)), torch.stack(list(documents)))

    def compute_task_metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> list[Metric]:
        if self.is_retrieval([example for example, _ in predictions]):
            return self._compute_retrieval_metrics(predictions, predictions, targets)
        scores = [float(self._compute_scores([first], [second])) for _, (first, second) in predictions]
        return [compute_rank_correlation("rank correlation with the labels", scores, targets)]

    def _compute_retrieval_metrics(
        self, predictions: Sequence[Prediction], index: Sequence[Prediction], targets: Sequence[str], suffix: str = ""
    ) -> list[Metric]:
        """Search the documents of ``index`` with the queries of ``predictions``. Each text is its own id."""
        queries: dict[str, Tensor] = {}
        relevant_documents: dict[str, set[str]] = {}
        for (example, embeddings), target in zip(predictions, targets, strict=True):
            if example.label == _ROLES:
                queries[example.inputs[0]] = embeddings[0]
                relevant_documents.setdefault(example.inputs[0], set()).add(target)
        corpus = {example.inputs[-1]: embeddings[-1] for example, embeddings in index}
        return compute_retrieval_metrics(queries, corpus, relevant_documents, self._compute_scores, suffix)

    def compute_fidelity_metrics(self, predictions: Sequence[Any], dense_predictions: Sequence[Any]) -> list[Metric]:
        examples, metrics = [example for example, _ in predictions], []
        if is_retrieval := self.is_retrieval(examples):
            targets = [example.inputs[-1] for example in examples]
            metrics = self._compute_retrieval_metrics(predictions, dense_predictions, targets, DENSE_INDEX_SUFFIX)
        actual, expected = (
            [embeddings[-1 if is_retrieval else 0] for _, embeddings in rows]
            for rows in (predictions, dense_predictions)
        )
        if self._pipeline_class_name == "MultiVectorEncoder":
            return [*metrics, Metric.from_rows("cosine", map(_compute_token_cosine, actual, expected))]
        return metrics + compute_embedding_similarity(actual, expected)


def _split_by_role(examples: Sequence[Example]) -> Iterator[list[Example]]:
    """Yield the distinct texts of each role, as examples of one text."""
    keys = dict.fromkeys(
        itertools.chain.from_iterable(zip(example.inputs, _get_roles(example), strict=True) for example in examples)
    )
    for role in (None, *reversed(_ROLES)):
        if texts := [Example((text,), (role,)) for text, text_role in keys if text_role == role]:
            yield texts


def _compute_token_cosine(tokens: Tensor, dense_tokens: Tensor) -> float:
    """Return the mean cosine of each token to its nearest dense one. Token pooling may change their order."""
    return float((F.normalize(tokens, dim=1) @ F.normalize(dense_tokens, dim=1).T).amax(1).mean())
