"""What to do next, given the metrics of a pruned model."""

from __future__ import annotations

from collections.abc import Sequence

from astra_fx.integrations.metrics import MetricDelta
from astra_fx.integrations.report_format import PruneSettings
from astra_fx.integrations.retrieval_metrics import DENSE_INDEX_SUFFIX, NDCG_NAME

_LARGE_DROP_FRACTION = 0.2
"""Of a metric's ``drop_threshold``: 3 points of accuracy, nDCG or cosine, or 60% of perplexity."""


def has_large_drop(deltas: Sequence[MetricDelta]) -> bool:
    """Return whether any of ``deltas`` is statistically significant and large enough to act on."""
    return any(
        delta.drop > max(delta.ci_half_width, _LARGE_DROP_FRACTION * delta.after.drop_threshold) for delta in deltas
    )


def suggest_options(settings: PruneSettings | None = None) -> str:
    """Return the ``prune`` options that reduce the drop, except those that ``settings`` has already."""
    is_applicable = {
        "--method astra": settings and settings.method != "astra",
        "--distill-steps 300": not (settings and settings.distill_steps),
        "--rotate 64 (for linear layers)": not (
            settings and (settings.rotation_block_size or settings.pattern == "auto")
        ),
        "--pattern 4:8 (for a CPU)": not settings or settings.pattern == "2:4",
        "more --data like what you serve": True,
        "--max-drop X, which leaves sensitive layers dense": not settings or settings.max_drop is None,
    }
    return f"To lose less, prune with: {'; '.join(option for option in is_applicable if is_applicable[option])}."


def describe_index_reuse(deltas: Sequence[MetricDelta]) -> list[str]:
    """Return whether to rebuild an index of the dense model's embeddings. Empty without retrieval metrics."""
    metrics = {delta.after.name: delta.after for delta in deltas}
    if NDCG_NAME + DENSE_INDEX_SUFFIX not in metrics:
        return []
    delta = MetricDelta(metrics[NDCG_NAME], metrics[NDCG_NAME + DENSE_INDEX_SUFFIX])
    gain = f"{delta.drop:+.2f} ± {delta.ci_half_width:.2f} points of {NDCG_NAME}"
    if delta.drop > delta.ci_half_width:
        return [f"Embed the corpus again: against the dense model's index, a new one gives {gain}."]
    return [f"These queries show no significant gain from embedding the corpus again: a new index gives {gain}."]
