"""Feature extraction by a model without a task head."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from torch import Tensor

from astra_fx.calibration.output_error import get_float_tensors
from astra_fx.integrations.data.columns import PASSAGE, QUERY, TEXT, Schema
from astra_fx.integrations.data.sources import Record
from astra_fx.integrations.metrics import Metric, compute_embedding_similarity
from astra_fx.integrations.tasks.base import Batch, Example, Task


class FeatureExtraction(Task):
    """The fallback for a model with no head or an unrecognized one. Subclasses embed images and audio."""

    name = "features"
    schemas: ClassVar[Sequence[Schema]] = ((QUERY, PASSAGE), (TEXT,))

    def parse_record(self, values: list[Any], label: Any, record: Record) -> Iterator[Example]:
        for value in values:  # A query and a passage are embedded separately.
            yield from super().parse_record([value], None, record)

    def extract_embeddings(self, output: Any, inputs: Batch) -> Tensor:
        """Return one row per example: the pooled ``output``, or else its first float tensor summed over tokens."""
        if self.modality and output.get("pooler_output") is not None:
            return output["pooler_output"]
        features, mask = get_float_tensors(list(output.values()))[0], inputs.get("attention_mask")
        if mask is not None and mask.shape == features.shape[:-1]:
            return (features * mask[..., None]).sum(1)
        return features

    def predict_batch(self, model: Any, examples: Sequence[Example]) -> list[Tensor]:
        batch = self.create_batch(model, examples)
        return list(self.extract_embeddings(model(**batch), batch).flatten(1).float().cpu().clone())

    def compute_fidelity_metrics(self, predictions: Sequence[Any], dense_predictions: Sequence[Any]) -> list[Metric]:
        return compute_embedding_similarity(predictions, dense_predictions)
