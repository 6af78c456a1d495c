import math
import random

import pytest
import scipy.stats
import torch

from astra_fx.integrations import metrics


def test_rank_correlation_matches_scipy_with_ties():
    first, second = (torch.randint(9, (50,)).tolist() for _ in range(2))
    assert metrics.compute_rank_correlation("", first, second).value == pytest.approx(
        scipy.stats.spearmanr(first, second)[0]
    )


def test_word_error_rate_ignores_case_and_punctuation():
    assert metrics.compute_word_error_rate("", ["The cat, sat down!", "a"], ["the dog sat", "a b"]).value == 3 / 5


def test_drop_confidence_interval_has_95_percent_coverage():
    generator, covered_count = random.Random(0), 0
    for _ in range(300):
        draws = [generator.random() for _ in range(400)]
        delta = metrics.MetricDelta(
            *(metrics.Metric.from_rows("", [draw < accuracy for draw in draws]) for accuracy in (0.9, 0.8))
        )
        covered_count += abs(delta.drop - 10) <= delta.ci_half_width
    assert 0.91 < covered_count / 300 < 0.985


def test_perplexity_drop_is_in_percent_and_nan_exceeds_threshold():
    dense, worse, non_finite = (
        metrics.compute_perplexity([(loss, 1)] * 2) for loss in (2, 2 + math.log(1.5), math.nan)
    )
    assert metrics.MetricDelta(dense, worse).drop == pytest.approx(50)
    assert metrics.MetricDelta(dense, non_finite).exceeds_drop_threshold


def test_neighbor_recall_is_rotation_invariant_unlike_cosine():
    vectors = torch.randn(60, 16)
    cosine, neighbor_recall = metrics.compute_embedding_similarity(list(vectors.roll(1, 1)), list(vectors))
    assert abs(cosine.value) < 0.2
    assert neighbor_recall.value == 1
