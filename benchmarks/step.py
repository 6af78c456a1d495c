"""What ASTRA adds to an optimizer step in the search phase: time, memory and the first compile.

python benchmarks/step.py [--device cuda] [--patterns 2:4 90% ...] [--millions 10 100]

adasoft is optional: pip install --no-deps adasoft==0.1.2
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from torch import nn

import astra_fx
from astra_fx.runtime.sparse_module import get_searches

STEPS, THRESHOLD_INTERVAL, SAMPLE_COUNT = 10_000, 32, 6


def create_layers(millions: int, device: str) -> nn.ModuleList:
    """Return transformer-shaped layers with about ``millions`` million weights, with their gradients set."""
    width = 256 if millions < 50 else 1024
    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    blocks = max(1, round(millions * 1e6 / (12 * width**2)))
    model = nn.ModuleList(nn.Linear(*shape, bias=False, device=device) for shape in shapes * blocks)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    return model


def measure_step_seconds(step: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def set_search_progress(model: nn.Module, progress: float) -> None:
    for search in get_searches(model):
        search.state.step_count = search.schedule.start_step + int(progress * search.schedule.search_steps)


def create_adasoft_step(model: nn.Module) -> Callable[[], object]:
    import sparsekit.kernels
    from adasoft.controllers import AlphaController, EMAController, LambdaController
    from adasoft.proximals import ASTRASparsifier
    from sparsekit import BlockSpec, ScopeCoupling, ScopeSpec, View

    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)  # It refuses AdamW.
    optimizer.step()
    device = next(model.parameters()).device
    if device.type == "cpu":
        sparsekit.kernels._SMALL_TENSOR = float("inf")  # Or it launches Triton.
    scopes = [
        ScopeSpec(BlockSpec(View.from_existing(weight), (1, 1), f"b{index}"), (1, 4), f"s{index}")
        for index, weight in enumerate(model.parameters())
    ]
    groups = [ScopeCoupling([scope], [(0, 1)]) for scope in scopes]  # It takes no bare ScopeSpec.
    return ASTRASparsifier(
        groups, [2] * len(scopes), LambdaController(device), EMAController(0.9), AlphaController(1.0), optimizer
    ).step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--patterns", nargs="+", default=["2:4"])
    parser.add_argument("--millions", nargs="+", type=int, default=[10, 100])
    args = parser.parse_args()
    for millions in args.millions:
        dense = create_layers(millions, args.device)
        dense_optimizer = torch.optim.AdamW(dense.parameters(), 1e-4, fused=True)
        dense_optimizer.step()
        weight_count = sum(weight.numel() for weight in dense.parameters())
        for pattern in args.patterns:
            model = astra_fx.sparsify(create_layers(millions, args.device), pattern, steps=STEPS)
            optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
            startup_seconds = measure_step_seconds(optimizer.step, 1)
            set_search_progress(model, 0.0)
            startup_seconds += measure_step_seconds(optimizer.step, 1)
            measure_step_seconds(optimizer.step, THRESHOLD_INTERVAL)
            rounds = []
            for index in range(SAMPLE_COUNT):  # The cost varies along the search, so sample all of it.
                set_search_progress(model, (index + 0.5) / SAMPLE_COUNT)
                rounds.append(
                    (
                        measure_step_seconds(dense_optimizer.step, THRESHOLD_INTERVAL // 2),
                        measure_step_seconds(optimizer.step, THRESHOLD_INTERVAL),
                    )
                )
            adamw_seconds = statistics.median(dense_seconds for dense_seconds, _ in rounds)
            added_seconds = statistics.mean(sparse_seconds for _, sparse_seconds in rounds) - adamw_seconds
            state_bytes = sum(
                value.nbytes
                for search in get_searches(model)
                for value in search.state_dict().values()
                if isinstance(value, torch.Tensor)
            )
            print(
                f"{weight_count / 1e6:.0f}M weights in {len(model)} layers, {pattern}: "
                f"AdamW {adamw_seconds * 1e3:.2f} ms, "
                f"ASTRA adds {added_seconds * 1e3:.2f} ms ({added_seconds / adamw_seconds:.2f}x); "
                f"{state_bytes / weight_count:.2f} bytes a weight; "
                f"compile and first steps {startup_seconds:.1f} s",
                flush=True,
            )
            del model, optimizer
            if pattern == "2:4" and importlib.util.find_spec("adasoft"):
                step = create_adasoft_step(dense)
                baseline_seconds = min(measure_step_seconds(step, 1) for _ in range(3))
                print(
                    f"  adasoft adds {baseline_seconds * 1e3:.0f} ms: {baseline_seconds / added_seconds:.0f}x as much",
                    flush=True,
                )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
        main()
