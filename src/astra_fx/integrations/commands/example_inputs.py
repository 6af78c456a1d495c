"""Example inputs for tracing, exporting and timing a model, from the user's data or synthetic."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from astra_fx.integrations.hub import load_processor
from astra_fx.integrations.tasks.base import Batch, Example, Task, prepare_model_inputs


def create_synthetic_batch(model: Any, model_directory: Path, batch_size: int, token_count: int) -> Batch:
    """Return seeded random keyword inputs, with the shapes that the config and processor of ``model`` specify."""
    config, input_name, generator = model.config, model.main_input_name, torch.Generator().manual_seed(0)
    vocab_size = getattr(config.get_text_config(), "vocab_size", 2)

    def sample_token_ids(length: int) -> Tensor:
        return torch.randint(vocab_size, (batch_size, length), generator=generator)

    if input_name == "input_ids":
        attention_mask = torch.ones(batch_size, token_count, dtype=torch.long)
        inputs = {input_name: sample_token_ids(token_count), "attention_mask": attention_mask}
        if "token_type_ids" in getattr(find_processor(model_directory, is_text=True), "model_input_names", ()):
            type_count = getattr(config, "type_vocab_size", 1)
            inputs["token_type_ids"] = sample_token_ids(token_count).sort().values.mul_(type_count) // vocab_size
    else:
        processed_size = _infer_image_size(model_directory) if input_name == "pixel_values" else None
        size: Any = processed_size or getattr(config, "image_size", 224)
        shapes = {
            "pixel_values": (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)),
            "input_features": (getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 1500)),
            "input_values": (16_000,),
        }
        if input_name not in shapes:
            raise ValueError(f"cannot create synthetic inputs for main_input_name={input_name!r}: pass --data")
        inputs = {input_name: torch.randn(batch_size, *shapes[input_name], generator=generator).to(model.dtype)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = sample_token_ids(token_count - 1 or 1)
    return prepare_model_inputs(inputs, model)


def find_processor(model_directory: Path, *, is_text: bool) -> Any:
    """Return the result of `load_processor`, or None."""
    try:
        return load_processor(model_directory, is_text=is_text)
    except (OSError, ValueError, ImportError):  # The directory may contain only the model.
        return None


def _infer_image_size(model_directory: Path) -> tuple[int, ...] | None:
    if (processor := find_processor(model_directory, is_text=False)) is None:
        return None
    blank_image = np.zeros((480, 640, 3), np.uint8)
    inputs = getattr(processor, "image_processor", processor)(images=blank_image, return_tensors="pt")
    return inputs["pixel_values"].shape[-2:]


def create_inference_batch(task: Task, model: Any, examples: Sequence[Example]) -> Batch:
    """Return the batch of ``examples``, with ``decoder_input_ids`` instead of ``labels``."""
    with torch.no_grad():
        batch = task.create_batch(model, examples)
    if (labels := batch.pop("labels", None)) is not None:
        batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=labels)
    return batch
