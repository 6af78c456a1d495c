"""`sparsify` with and without ``steps``, on a short and on a long run of a tiny model.

python benchmarks/schedule.py
"""

from __future__ import annotations

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn

import astra_fx


def create_network(seed: int, width: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 8))


def run_training(steps: int, options: dict[str, int] | None) -> str:
    """Train a small network on the labels of a wider one, with new data at every step, and return a summary."""
    teacher, model = create_network(1, 128).requires_grad_(False), create_network(0, 32)
    if options is not None:
        astra_fx.sparsify(model, **options)
    optimizer, freeze_step = torch.optim.AdamW(model.parameters(), 1e-2, fused=True), None
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2)

    def compute_loss(row_count: int) -> torch.Tensor:
        x = torch.randn(row_count, 16)
        return F.cross_entropy(model(x), teacher(3 * x).argmax(1))

    for step in range(1, steps + 1):
        optimizer.zero_grad()
        compute_loss(128).backward()
        optimizer.step()
        scheduler.step()
        if options is not None and not freeze_step and model[0].search.state.frozen and model[2].search.state.frozen:
            freeze_step = step
    assert options is None or astra_fx.verify(astra_fx.finalize(model))
    return f"loss {compute_loss(100_000).item():.4f}" + f", frozen at step {freeze_step}" * bool(freeze_step)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    torch.set_num_threads(1)
    for steps in (200, 20_000):
        for title, options in (
            ("dense", None),
            ("sparsify(model)", {}),
            ("sparsify(model, steps=...)", {"steps": steps}),
        ):
            print(f"{steps:6} steps, {title:27} {run_training(steps, options)}", flush=True)
