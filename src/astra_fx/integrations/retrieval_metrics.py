"""nDCG@10 and recall@10 for each query, from sentence-transformers' ``InformationRetrievalEvaluator``."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from astra_fx.integrations.metrics import Metric

NDCG_NAME, RECALL_NAME = "nDCG@10", "recall@10"
DENSE_INDEX_SUFFIX = " on the dense index"
_CUTOFF = 10
_MAX_SCORES_PER_CHUNK = 2**24


def compute_retrieval_metrics(
    queries: Mapping[str, Tensor],
    corpus: Mapping[str, Tensor],
    relevant_documents: Mapping[str, set[str]],
    compute_scores: Callable[[list[Tensor], list[Tensor]], Tensor],
    suffix: str = "",
) -> list[Metric]:
    """Rank the embeddings in ``corpus`` for those in ``queries``. ``suffix`` is appended to the metric names."""
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    rows = []

    class PerQueryEvaluator(InformationRetrievalEvaluator):
        """Takes embeddings in place of texts, and keeps each query's scores for the confidence intervals."""

        def embed_inputs(self, model: Any, embeddings: list[Tensor], **_: Any) -> list[Tensor]:
            return embeddings

        def compute_metrics(self, rankings: list[Any]) -> Any:
            single = copy.copy(self)
            for query_id, query, ranking in zip(self.queries_ids, self.queries, rankings, strict=True):
                single.queries_ids, single.queries = [query_id], [query]
                scores = InformationRetrievalEvaluator.compute_metrics(single, [ranking])
                rows.append((float(scores["ndcg@k"][_CUTOFF]), float(scores["recall@k"][_CUTOFF])))
            return super().compute_metrics(rankings)

    PerQueryEvaluator(
        queries,
        corpus,
        relevant_documents,
        corpus_chunk_size=max(_MAX_SCORES_PER_CHUNK // len(queries), _CUTOFF),
        score_functions={"similarity": compute_scores},
        **{f"{name}_at_k": [_CUTOFF] for name in ("mrr", "ndcg", "accuracy", "precision_recall", "map")},
    ).compute_all_metrics(None)
    ndcgs, recalls = zip(*rows, strict=True)
    return [Metric.from_rows(NDCG_NAME + suffix, ndcgs), Metric.from_rows(RECALL_NAME + suffix, recalls)]
