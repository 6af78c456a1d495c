"""The sparsity metrics that are added to a framework's logs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from astra_fx.model.dtensor_utils import to_local
from astra_fx.runtime.search import Search

_SAMPLE_NUMEL = 1 << 16


def compute_log_metrics(searches: Sequence[Search]) -> dict[str, float]:
    """Return the sparsity (estimated from each weight's first rows), the mean lambda and the frozen fraction."""
    weights = [to_local(weight.parameter) for search in searches for weight in search.weights]
    weights = [weight for weight in weights if weight.numel()]
    if not weights:
        return {}
    samples = [weight[: max(16, _SAMPLE_NUMEL // weight[0].numel() // 16 * 16)] for weight in weights]
    zero_count = sum(
        float((sample == 0).float().mean()) * weight.numel() for sample, weight in zip(samples, weights, strict=True)
    )
    metrics = {
        "astra/sparsity": zero_count / sum(weight.numel() for weight in weights),
        "astra/lambda": sum(search.get_mean_lambda() for search in searches) / len(searches),
        "astra/frozen": sum(search.state.frozen for search in searches) / len(searches),
    }
    return {name: value for name, value in metrics.items() if not math.isnan(value)}
