"""SST-2 sentences, from a file of ``label sentence`` lines."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def read_examples(path: Path) -> list[tuple[int, str]]:
    lines = (line.partition(" ") for line in path.read_text("utf-8-sig").splitlines() if line.strip())
    return [(int(label), text) for label, _, text in lines]


def create_batches(tokenizer: Any, examples: list[tuple[int, str]], batch_size: int = 32) -> list[dict[str, Tensor]]:
    texts = [text for _, text in examples]
    chunks = (texts[start : start + batch_size] for start in range(0, len(texts), batch_size))
    return [dict(tokenizer(chunk, padding=True, return_tensors="pt")) for chunk in chunks]


def compute_accuracy(
    compute_logits: Callable[[dict[str, Tensor]], Any], tokenizer: Any, examples: list[tuple[int, str]]
) -> float:
    """Return the accuracy of ``compute_logits`` on ``examples``, in percent."""
    examples = sorted(examples, key=lambda example: len(example[1]))
    with torch.no_grad():
        predictions = torch.cat(
            [torch.as_tensor(compute_logits(batch)).argmax(-1) for batch in create_batches(tokenizer, examples)]
        )
    return 100 * float((predictions == torch.tensor([label for label, _ in examples])).double().mean())
