"""The files that a server needs beside an ONNX model: its config, and its tokenizer or processor."""

from __future__ import annotations

import copy
import shutil
from pathlib import Path
from typing import Any

from transformers.tokenization_utils_base import LARGE_INTEGER


def write_server_files(directory: Path, config: Any, processor: Any) -> None:
    """Write ``config`` and the optional ``processor``, with no subdirectories."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)  # It describes the packed file, which is not in the directory.
    config.save_pretrained(directory)
    if processor is None:
        return
    tokenizer = getattr(processor, "tokenizer", processor)
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        _store_batch_settings(backend, tokenizer, getattr(config.get_text_config(), "max_position_embeddings", None))
    processor.save_pretrained(directory)
    for subdirectory in [entry for entry in directory.iterdir() if entry.is_dir()]:
        shutil.rmtree(subdirectory)


def _store_batch_settings(backend: Any, tokenizer: Any, max_positions: int | None) -> None:
    """Make tokenizer.json truncate and pad as the model requires, since the tokenizers library reads only that file."""
    backend.no_truncation()
    backend.no_padding()
    if limits := [
        limit for limit in (tokenizer.model_max_length, max_positions) if limit and 0 < limit < LARGE_INTEGER
    ]:
        backend.enable_truncation(min(limits), direction=tokenizer.truncation_side)
    if tokenizer.pad_token is not None:
        backend.enable_padding(
            direction=tokenizer.padding_side,
            pad_id=tokenizer.pad_token_id,
            pad_type_id=tokenizer.pad_token_type_id,
            pad_token=tokenizer.pad_token,
        )


def find_conflicting_files(staging_directory: Path, output_directory: Path) -> list[str]:
    """Return the names of the staged files that would replace a file with other contents."""
    return [
        file.name
        for file in sorted(staging_directory.iterdir())
        if (target := output_directory / file.name).exists() and target.read_bytes() != file.read_bytes()
    ]
