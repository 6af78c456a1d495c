"""The one training loop that every method in the training benchmark runs."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import Split, Workload, normalize_inputs


def iterate_batches(workload: Workload, seed: int) -> Iterator[Split]:
    """Yield batches indefinitely. They depend only on ``seed``, so all methods receive the same data."""
    (x, y), generator = workload.train, torch.Generator().manual_seed(seed)
    while True:
        indices = torch.randint(len(x), (workload.batch_size,), generator=generator)
        yield normalize_inputs(x[indices]), y[indices]


def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def train_model(model: nn.Module, workload: Workload, steps: int, seed: int, learning_rate: float) -> nn.Module:
    """Train ``model`` with a linear warm-up over 5% of ``steps``, followed by cosine decay to zero."""
    optimizer = workload.create_optimizer(model.train(), learning_rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) * 20 / steps, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    for _, (x, y) in zip(range(steps), iterate_batches(workload, seed), strict=False):
        optimizer.zero_grad()
        compute_loss(model(x), y).backward()
        optimizer.step()
        scheduler.step()
    return model


@torch.no_grad()
def evaluate_model(model: nn.Module, split: Split) -> float:
    """Return the mean loss of ``model`` on ``split``."""
    model.eval()
    chunks = zip(split[0].split(200), split[1].split(200), strict=True)
    return sum(float(compute_loss(model(normalize_inputs(x)), y)) * len(x) for x, y in chunks) / len(split[0])
