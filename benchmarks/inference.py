"""Whole models after `accelerate`, against the dense models, and a sweep of shapes for any slowdown.

python benchmarks/inference.py generate [--compile]
python benchmarks/inference.py bert [--compile]
python benchmarks/inference.py shapes
"""

from __future__ import annotations

import argparse
import copy
import functools
import itertools
import tempfile
from pathlib import Path

import onnxruntime
import protocol
import torch
from linear import measure_best_seconds, run_layers
from torch import nn

import astra_fx

NEW_TOKENS = 32


def benchmark_generation(use_compile: bool) -> None:
    """Time generation. Magnitude pruning keeps the values exact in bfloat16, as a stored checkpoint's are."""
    dense, prompt = protocol.load_model(), torch.arange(100, 108)[None]
    astra_fx.prune(dense, [prompt], method="magnitude")
    models = {"dense fp32": dense, "dense bf16": copy.deepcopy(dense).bfloat16()}
    models["2:4 fp32"] = astra_fx.accelerate(copy.deepcopy(dense), prompt[:, :1])
    models["2:4 bf16"] = astra_fx.accelerate(copy.deepcopy(dense).bfloat16(), prompt[:, :1])
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    if use_compile:
        del models["2:4 bf16"]
        options["cache_implementation"] = "static"
        for name, model in models.items():
            # Only the one-token step is compiled, as transformers does on a GPU.
            eager = model.forward
            compiled = torch.compile(model.forward, backend="astra" if "2:4" in name else "inductor", dynamic=False)
            model.forward = functools.wraps(eager)(
                lambda eager=eager, compiled=compiled, **kwargs: (
                    compiled if kwargs["input_ids"].shape[1] == 1 else eager
                )(**kwargs)
            )
    print_times(
        measure_best_seconds(
            {name: functools.partial(model.generate, prompt, **options) for name, model in models.items()}
        ),
        NEW_TOKENS,
        "a token",
    )


def benchmark_bert(use_compile: bool) -> None:
    from transformers import AutoModel

    dense = AutoModel.from_pretrained("google-bert/bert-base-uncased").eval()
    batch = torch.randint(1000, 9000, (8, 128))
    astra_fx.prune(dense, [batch[:1]], method="magnitude")
    models = {"dense fp32": dense, "2:4 fp32": astra_fx.accelerate(copy.deepcopy(dense), batch)}
    if use_compile:
        models["dense fp32"] = torch.compile(dense, options={"freezing": True})
        models["2:4 fp32"] = torch.compile(models["2:4 fp32"], backend="astra")
    runs = {name: functools.partial(model, batch) for name, model in models.items()}
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(
            astra_fx.export_onnx(dense, batch, Path(directory, "bert.onnx"), check=False), options
        )
    runs["dense fp32, onnxruntime"] = functools.partial(session.run, None, {"input_ids": batch.numpy()})
    print_times(measure_best_seconds(runs, 2), 1, "for 8 x 128 tokens")


def benchmark_shapes(use_compile: bool) -> None:
    """Time the packed layers in a sweep of shapes. A layer that stays dense cannot be slower."""
    ratios = []
    cases = list(
        itertools.product(
            [(8, 8), (64, 48), (200, 300), (768, 768), (32, 4096), (3000, 64)],
            [1, 7, 45, 300],
            [torch.float32, torch.bfloat16],
        )
    )
    for (out_features, in_features), token_count, dtype in cases:
        dense, x = nn.Linear(in_features, out_features, dtype=dtype), torch.randn(token_count, in_features, dtype=dtype)
        dense.weight.copy_(astra_fx.prune_layer(dense.weight, torch.eye(in_features), method="magnitude"))
        accelerated = astra_fx.accelerate(copy.deepcopy(dense), x)
        if astra_fx.report(accelerated)["weight"].kernel:
            times = measure_best_seconds(
                {
                    name: functools.partial(run_layers, [layer] * 30, x)
                    for name, layer in (("dense", dense), ("accelerated", accelerated))
                },
                2,
            )
            ratios.append(
                (times["dense"] / times["accelerated"], f"{out_features}x{in_features}, {token_count} tokens, {dtype}")
            )
    print(
        f"{len(ratios)} of {len(cases)} cases were packed; the worst of them is {min(ratios)[0]:.2f}x eager "
        f"dense, at {min(ratios)[1]}"
    )


def print_times(times: dict[str, float], count: int, unit: str) -> None:
    for name, seconds in times.items():
        print(
            f"{name:24} {seconds / count * 1e3:7.1f} ms {unit}; 2:4 fp32 is {seconds / times['2:4 fp32']:.2f}x as fast",
            flush=True,
        )


if __name__ == "__main__":
    benchmarks = {"generate": benchmark_generation, "bert": benchmark_bert, "shapes": benchmark_shapes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=benchmarks)
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    with torch.no_grad():
        benchmarks[arguments.case](arguments.compile)
