"""Masked language modeling, as in BERT's pretraining."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from astra_fx.integrations.data.columns import TEXT
from astra_fx.integrations.tasks.base import Batch, Example, LanguageModelingTask

_MASK_INTERVAL = 7
"""Every n-th non-special token is masked."""


class MaskedLM(LanguageModelingTask):
    """The metric is the perplexity of the masked tokens."""

    name = "masked text"
    schemas = ((TEXT,),)
    batch_size = 8

    def _mask_tokens(self, inputs: Batch) -> tuple[Batch, Tensor]:
        """Return ``inputs`` with mask tokens substituted, and a boolean tensor of their positions."""
        tokens = inputs["input_ids"]
        is_maskable = ~torch.isin(tokens, tokens.new_tensor(self.tokenizer.all_special_ids))
        is_masked = is_maskable & (is_maskable.cumsum(1) % _MASK_INTERVAL == 1)
        return {**inputs, "input_ids": tokens.masked_fill(is_masked, self.tokenizer.mask_token_id)}, is_masked

    def create_batch(self, model: Any, examples: Sequence[Example]) -> Batch:
        return self._mask_tokens(super().create_batch(model, examples))[0]

    def predict_batch(self, model: Any, examples: Sequence[Example]) -> list[tuple[float, int]]:
        inputs = super().create_batch(model, examples)
        masked_inputs, masks = self._mask_tokens(inputs)
        return [
            (float(F.cross_entropy(logits[mask].float(), tokens[mask], reduction="sum")), int(mask.sum()))
            for logits, tokens, mask in zip(model(**masked_inputs)["logits"], inputs["input_ids"], masks, strict=True)
        ]
