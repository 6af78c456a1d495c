"""Evaluation metrics with 95% confidence intervals."""

from __future__ import annotations

import collections
import math
import operator
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

_Z_SCORE_95 = 1.96
_NEIGHBOR_COUNT = 10
_MAX_SPARSE_EMBEDDINGS = 2000
"""Limit for the nearest-neighbor search, which makes vocabulary-sized embeddings dense."""


@dataclass(frozen=True)
class Metric:
    """A differentiable function, ``reduction``, of the column means of ``example_stats``."""

    name: str
    """Also a key of ``eval --json`` and a value in the report file, so it cannot change."""
    example_stats: Tensor
    """One row per example."""
    reduction: Callable[[Tensor], Tensor] = operator.itemgetter(0)
    metric_type: Literal["score", "error_rate", "perplexity"] = "score"
    """Higher is better for a score, and lower is better for the other types."""
    drop_threshold: float = 15.0
    """The drop above which ``prune`` reports failure, unless ``--max-drop`` is set."""

    @classmethod
    def from_rows(
        cls, name: str, rows: Iterable[Any], reduction: Any = operator.itemgetter(0), **kwargs: Any
    ) -> Metric:
        """Create a metric from ``rows``, which has one number or tuple of numbers per example."""
        row_list = list(rows)
        return cls(name, torch.tensor(row_list, dtype=torch.float64).view(len(row_list), -1), reduction, **kwargs)

    @property
    def value(self) -> float:
        """The point estimate."""
        return float(self.reduction(self.example_stats.mean(0)))

    @property
    def example_count(self) -> int:
        """The sample size."""
        return len(self.example_stats)

    def compute_influences(self) -> Tensor:
        """Return each example's first-order influence on `value`, for the delta method's standard error."""
        with torch.inference_mode(False), torch.enable_grad():
            mean = self.example_stats.mean(0).clone().requires_grad_()
            [gradient] = torch.autograd.grad(self.reduction(mean), mean)
        return (self.example_stats @ gradient).nan_to_num(0.0)

    @property
    def ci_half_width(self) -> float:
        """Half the 95% confidence interval. For counts it is at least ``3 / example_count`` (the rule of three)."""
        min_half_width = 3 / self.example_count if self.is_count_based else 0.0
        return max(_Z_SCORE_95 * _compute_standard_error(self.compute_influences()), min_half_width)

    @property
    def is_count_based(self) -> bool:
        """Whether the metric is a proportion of integer counts."""
        return self.metric_type != "perplexity" and bool((self.example_stats == self.example_stats.round()).all())

    def format_value(self, value: float) -> str:
        """Format ``value`` in this metric's unit."""
        return f"{value:.2f}" if self.metric_type == "perplexity" else f"{value:.1%}"

    def format_interval(self) -> str:
        """Format the point estimate with its 95% confidence interval."""
        return f"{self.format_value(self.value)} ± {self.format_value(self.ci_half_width)}"


def _compute_standard_error(values: Tensor) -> float:
    return float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else math.inf


@dataclass(frozen=True)
class MetricDelta:
    """One metric of two models on the same examples. Drops are in percentage points, or in percent of perplexity."""

    before: Metric
    after: Metric

    @property
    def _scale(self) -> float:
        return 100 / self.before.value if self.before.metric_type == "perplexity" else 100

    @property
    def drop(self) -> float:
        """Positive if ``after`` is worse than ``before``, and infinite if either is NaN."""
        increase = (self.after.value - self.before.value) * self._scale
        return math.inf if math.isnan(increase) else -increase if self.before.metric_type == "score" else increase

    @property
    def standard_error(self) -> float:
        """The paired standard error of `drop`."""
        return _compute_standard_error(self.after.compute_influences() - self.before.compute_influences()) * self._scale

    @property
    def ci_half_width(self) -> float:
        """Half the 95% confidence interval of `drop`."""
        min_half_width = 300 / self.after.example_count if self.after.is_count_based else 0.0
        return max(_Z_SCORE_95 * self.standard_error, min_half_width)

    @property
    def exceeds_drop_threshold(self) -> bool:
        """Whether `drop` is statistically significant and above the metric's ``drop_threshold``."""
        return self.drop > self.after.drop_threshold and self.drop > self.ci_half_width

    def __str__(self) -> str:
        metric, unit = self.after, "%" if self.after.metric_type == "perplexity" else " points"
        return (
            f"{metric.name}: {metric.format_value(self.before.value)} dense, {metric.format_value(metric.value)} now; "
            f"{'worse' if self.drop >= 0 else 'better'} by {abs(self.drop):.2f} ± {self.ci_half_width:.2f}{unit}"
        )


def compute_ratio(means: Tensor) -> Tensor:
    """Return ``means[0] / means[1]``, or 0 if both are 0."""
    return means[0] / means[1].clamp_min(1e-12)


def compute_match_rate(name: str, predictions: Sequence[Any], references: Sequence[Any]) -> Metric:
    """Return the fraction of ``predictions`` that equal their ``references``."""
    return Metric.from_rows(name, map(operator.eq, predictions, references))


def compute_perplexity(losses: Iterable[tuple[float, int]]) -> Metric:
    """Return the perplexity of ``losses``, which holds each example's summed loss and token count."""
    return Metric.from_rows(
        "perplexity",
        losses,
        lambda means: compute_ratio(means).clamp_max(700).exp(),
        metric_type="perplexity",
        drop_threshold=300,
    )


def compute_rank_correlation(name: str, predictions: Sequence[float], references: Sequence[float]) -> Metric:
    """Return Spearman's correlation of ``predictions`` and ``references``. Ties get their average rank."""
    x, y = _compute_centered_ranks(predictions), _compute_centered_ranks(references)
    example_stats = torch.stack([x * y, x * x, y * y], 1)
    return Metric(name, example_stats, lambda means: means[0] / (means[1] * means[2]).clamp_min(1e-30).sqrt())


def _compute_centered_ranks(values: Sequence[float]) -> Tensor:
    _, indices, counts = torch.tensor(values, dtype=torch.float64).unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts + len(values)).double() / 2)[indices] / len(values)


def compute_embedding_similarity(embeddings: Sequence[Tensor], references: Sequence[Tensor]) -> list[Metric]:
    """Return the mean cosine similarity to ``references`` and, given enough examples, the nearest-neighbor recall."""
    pairs = zip(embeddings, references, strict=True)
    cosines = (float(F.cosine_similarity(first.to_dense(), second.to_dense(), dim=0)) for first, second in pairs)
    cosine = Metric.from_rows("cosine", cosines)
    if len(references) <= 2 * _NEIGHBOR_COUNT or len(set(map(len, references))) > 1:
        return [cosine]
    neighbors, reference_neighbors = _find_nearest_neighbors(embeddings), _find_nearest_neighbors(references)
    recalls = (neighbors[:, :, None] == reference_neighbors[:, None]).sum((1, 2)) / _NEIGHBOR_COUNT
    return [cosine, Metric.from_rows("neighbours kept", recalls.tolist(), drop_threshold=50)]


def _find_nearest_neighbors(embeddings: Sequence[Tensor]) -> Tensor:
    if embeddings[0].is_sparse:
        embeddings = [embedding.to_dense() for embedding in embeddings[:_MAX_SPARSE_EMBEDDINGS]]
    normalized = F.normalize(torch.stack(list(embeddings)), dim=1)
    return torch.cat(
        [(chunk @ normalized.T).topk(_NEIGHBOR_COUNT + 1).indices[:, 1:] for chunk in normalized.split(1024)]
    )


def split_words(text: str) -> list[str]:
    """Return the case-folded words of ``text``, without punctuation."""
    return re.findall(r"\w+(?:'\w+)*", text.casefold())


def compute_word_error_rate(name: str, predictions: Sequence[str], references: Sequence[str]) -> Metric:
    """Return the word substitutions, insertions and deletions, divided by the word count of ``references``."""
    pairs = zip(map(split_words, predictions), map(split_words, references), strict=True)
    rows = ((_compute_edit_distance(words, reference), len(reference)) for words, reference in pairs)
    return Metric.from_rows(name, rows, compute_ratio, metric_type="error_rate", drop_threshold=25)


def _compute_edit_distance(words: list[str], reference: list[str]) -> int:
    row = list(range(len(reference) + 1))
    for word_count, word in enumerate(words, 1):
        previous_row, row = row, [word_count]
        for index, reference_word in enumerate(reference):
            row.append(min(previous_row[index] + (word != reference_word), previous_row[index + 1] + 1, row[index] + 1))
    return row[-1]


def compute_f_score(prediction: Iterable[Any], reference: Iterable[Any], recall_weight: float = 1.0) -> float:
    """Return the weighted harmonic mean of precision and recall of the multisets ``prediction`` and ``reference``."""
    predicted_counts, reference_counts = collections.Counter(prediction), collections.Counter(reference)
    total = predicted_counts.total() + recall_weight * reference_counts.total()
    return (1 + recall_weight) * (predicted_counts & reference_counts).total() / total if total else 1.0


def compute_chrf(prediction: str, reference: str) -> float:
    """Return the sentence-level chrF (Popović 2015): the mean F2 score over character n-grams of order 1 to 6."""
    texts = ["".join(text.split()) for text in (prediction, reference)]
    orders = range(1, min(6, max(1, *map(len, texts))) + 1)
    ngrams = ([[text[start : start + n] for start in range(len(text) - n + 1)] for text in texts] for n in orders)
    return statistics.mean(compute_f_score(actual, expected, recall_weight=4) for actual, expected in ngrams)
