import pytest

from astra_fx.integrations.advice import describe_index_reuse, has_large_drop, suggest_options
from astra_fx.integrations.metrics import Metric, MetricDelta
from astra_fx.integrations.report_format import PruneSettings


def create_delta(name, after):
    return MetricDelta(Metric.from_rows(name, [0.9] * 50), Metric.from_rows(name, after))


@pytest.mark.parametrize(("after", "expected"), [([0.89] * 50, False), ([0.8] * 50, True), ([0.3, 1.3] * 25, False)])
def test_large_drop_must_be_large_and_significant(after, expected):
    assert has_large_drop([create_delta("cosine", after)]) == expected


def test_suggestions_omit_options_in_use():
    settings = PruneSettings(**dict.fromkeys(PruneSettings._fields))._replace(method="wanda", distill_steps=10)
    assert "--method astra; --rotate 64" in suggest_options(settings)
    assert "--distill-steps" not in suggest_options(settings)


@pytest.mark.parametrize(("score", "expected"), [(0.7, "Embed the corpus again"), (0.85, "These queries show no")])
def test_index_advice_compares_new_index_with_dense_one(score, expected):
    deltas = [create_delta("nDCG@10", [0.8] * 50), create_delta("nDCG@10 on the dense index", [score] * 50)]
    assert describe_index_reuse(deltas)[0].startswith(expected)
    assert describe_index_reuse(deltas[:1]) == []
