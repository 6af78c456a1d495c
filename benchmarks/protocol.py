"""The standard evaluation protocol: token sequences, perplexity and memory measurement."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn

MODEL = "HuggingFaceTB/SmolLM2-135M"


def read_memory_megabytes(field: str) -> float:
    """Return a ``field`` of /proc/self/status in MiB: ``VmRSS`` is the resident memory, and ``VmHWM`` its peak."""
    return int(Path("/proc/self/status").read_text().partition(field + ":")[2].split()[0]) / 1024


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def load_model(name: str = MODEL) -> nn.Module:
    import transformers

    from astra_fx.integrations import hub

    hub.silence_logging()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def load_token_sequences(name: str, path: Path, count: int, length: int = 512) -> list[Tensor]:
    """Tokenize the file at ``path``, split it into sequences of ``length``, and return ``count`` evenly spaced ones."""
    from transformers import AutoTokenizer

    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(path.read_text("utf-8-sig"), verbose=False).input_ids)
    total_count = len(tokens) // length
    return (
        [tokens[i * total_count // count * length :][None, :length] for i in range(min(count, total_count))]
        if count <= total_count
        else list(tokens[: total_count * length].view(total_count, 1, length))
    )


@torch.no_grad()
def compute_perplexity(model: nn.Module, batches: list[Tensor]) -> float:
    return float(torch.stack([model(x, labels=x, use_cache=False).loss for x in batches]).mean().exp())
