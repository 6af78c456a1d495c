"""Conditional text generation, from a prompt, an image or audio."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from astra_fx.integrations.data.columns import PROMPT, TARGET, TEXT, Schema, require_text
from astra_fx.integrations.metrics import Metric, compute_chrf
from astra_fx.integrations.tasks.base import Batch, Example, Task, prepare_model_inputs

_MAX_NEW_TOKENS = 128


class TextToText(Task):
    """The metric is the chrF of greedy decoding. Without a target, the dense model's output is the reference."""

    name = "text to text"
    schemas: ClassVar[Sequence[Schema]] = ((PROMPT + TEXT,),)
    label_columns: ClassVar[Sequence[str]] = TARGET
    batch_size = 16
    max_eval_examples = 200

    def generate_tokens(self, model: Any, inputs: Batch) -> Tensor:
        """Return the greedily decoded sequences for ``inputs``, including the decoder's prompt."""
        max_new_tokens = min(_MAX_NEW_TOKENS, getattr(self.config, "max_target_positions", 10**6) // 2)
        options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
        return model.generate(**inputs, max_new_tokens=max_new_tokens, **options)["sequences"].clone()

    def create_batch(self, model: Any, examples: Sequence[Example]) -> Batch:
        inputs = super().create_batch(model, examples)
        if all(isinstance(example.label, str) for example in examples):
            options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_tensors": "pt"}
            target_ids = self.tokenizer(text_target=[example.label for example in examples], **options).input_ids
        else:
            target_ids = self.generate_tokens(model, inputs)[:, 1:]
        is_padding = target_ids == self.tokenizer.pad_token_id
        is_padding[:, 0] = False
        return {**inputs, "labels": target_ids.masked_fill(is_padding, -100).to(model.device)}

    def predict_batch(self, model: Any, examples: Sequence[Example]) -> list[str]:
        inputs = prepare_model_inputs(self.preprocess_examples(examples), model)
        start = 0 if self.config.is_encoder_decoder or "input_ids" not in inputs else inputs["input_ids"].shape[1]
        return self.tokenizer.batch_decode(self.generate_tokens(model, inputs)[:, start:], skip_special_tokens=True)

    def parse_target(self, example: Example) -> str:
        return require_text(example.label)

    def compute_task_metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> list[Metric]:
        return [Metric.from_rows("chrF", map(compute_chrf, predictions, targets))]

    def compute_fidelity_metrics(self, predictions: Sequence[Any], dense_predictions: Sequence[Any]) -> list[Metric]:
        scores = map(compute_chrf, predictions, dense_predictions)
        return [Metric.from_rows("chrF to the dense model", scores, drop_threshold=50)]


class MediaToText(TextToText):
    """Calibrates on the dense model's generations, since the decoder's prompt tokens are specific to each model."""

    batch_size = 1

    def create_batch(self, model: Any, examples: Sequence[Example]) -> Batch:
        inputs = prepare_model_inputs(self.preprocess_examples(examples), model)
        if not model.can_generate():
            return inputs
        generated_ids = self.generate_tokens(model, inputs)[:, :-1]
        if self.config.is_encoder_decoder:
            return {**inputs, "decoder_input_ids": generated_ids}
        prompt_ids = inputs.get("input_ids", generated_ids)
        new_token_count = generated_ids.shape[1] - prompt_ids.shape[1]
        padded_inputs = {
            key: F.pad(tensor, (0, new_token_count), value=int(key == "attention_mask"))
            for key, tensor in inputs.items()
            if tensor.shape == prompt_ids.shape
        }
        return {**inputs, **padded_inputs, "input_ids": generated_ids}
