"""One-shot pruning of whole models, compared with SparseGPT in the same run.

python benchmarks/oneshot.py language CALIBRATION.txt TEST.txt [--model ID] [--distill-steps N --distill-text TEXT.txt]
python benchmarks/oneshot.py scaling

To choose among recipes, give the validation text as TEST.txt. Pruned models are kept in --keep for later runs.
"""

from __future__ import annotations

import argparse
import copy
import subprocess
import sys
import time
from pathlib import Path

import protocol
import torch

import astra_fx

RECIPES = {
    **{f"sparsegpt-{damping}": {"method": "sparsegpt", "damping": damping} for damping in (0.001, 0.01, 0.1)},
    "astra": {},
    "permuted": {"permute": True},
    "rotated": {"rotate": 64},
}


def run_language(args: argparse.Namespace) -> None:
    """Run the standard protocol: calibration on 32 sequences of 512 tokens, and perplexity on 16."""
    name, steps = args.model, args.distill_steps
    calibration = protocol.load_token_sequences(name, args.calibration, 32)
    test = protocol.load_token_sequences(name, args.test, 16)
    dense = protocol.load_model(name)
    print(f"dense: perplexity {protocol.compute_perplexity(dense, test):.2f}", flush=True)
    distillation_data = (
        protocol.load_token_sequences(name, args.distill_text or args.calibration, steps + 16) if steps else []
    )
    args.keep.mkdir(parents=True, exist_ok=True)
    for recipe in args.recipes:
        model, checkpoint_path, duration = copy.deepcopy(dense), args.keep / f"{recipe}.safetensors", ""
        if checkpoint_path.exists():
            astra_fx.load(model, checkpoint_path)
        else:
            start = time.process_time()
            astra_fx.prune(model, calibration, **RECIPES[recipe])
            duration = f", {time.process_time() - start:.0f} CPU s"
            astra_fx.save(model, checkpoint_path)
        print(f"{recipe}: perplexity {protocol.compute_perplexity(model, test):.2f}{duration}", flush=True)
        if steps:
            start = time.process_time()
            astra_fx.distill(model, dense, distillation_data, steps=steps, lr=args.distill_lr)
            duration = f"{time.process_time() - start:.0f} CPU s"
            print(
                f"and {steps} steps of distill: perplexity {protocol.compute_perplexity(model, test):.2f}, {duration}",
                flush=True,
            )
            astra_fx.save(model, args.keep / f"{recipe}-distilled.safetensors")


def run_scaling(args: argparse.Namespace) -> None:
    """Measure time and peak memory at ten times the data and four times the depth, each in a new process (Linux)."""
    for depth, sequence_count in ((2, 32), (2, 320), (8, 32)):
        subprocess.run([sys.executable, __file__, "one-size", str(depth), str(sequence_count)], check=True)


def run_one_size(args: argparse.Namespace) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    width, length = 256, 256
    config = LlamaConfig(
        vocab_size=1000,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=4,
        num_hidden_layers=args.depth,
    )
    model, data = LlamaForCausalLM(config), torch.randint(1000, (args.sequence_count, 1, length))
    astra_fx.prune(copy.deepcopy(model), list(data[:1]), include="*.0.*", iterations=1)  # Imports and thread pools.
    protocol.reset_peak_memory()
    before, seconds = protocol.read_memory_megabytes("VmRSS"), astra_fx.prune(model, list(data)).summary["seconds"]
    added_megabytes, activation_megabytes = (
        protocol.read_memory_megabytes("VmHWM") - before,
        data.numel() * width * 4 / 2**20,
    )
    print(
        f"{args.depth} blocks, {args.sequence_count} sequences: {seconds:.1f} s; {added_megabytes:.0f} MB beyond the "
        f"model, {added_megabytes / activation_megabytes:.1f}x one copy of the hidden states"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {
        function: commands.add_parser(name)
        for name, function in (("language", run_language), ("scaling", run_scaling), ("one-size", run_one_size))
    }
    for function, subparser in parsers.items():
        subparser.set_defaults(function=function)
    parsers[run_language].add_argument("calibration", type=Path)
    parsers[run_language].add_argument("test", type=Path)
    parsers[run_language].add_argument("--model", default=protocol.MODEL)
    parsers[run_language].add_argument(
        "--recipes", nargs="+", choices=RECIPES, default=["sparsegpt-0.01", "astra", "rotated"]
    )
    parsers[run_language].add_argument("--distill-steps", type=int, default=0)
    parsers[run_language].add_argument("--distill-lr", type=float)
    parsers[run_language].add_argument("--distill-text", type=Path, help="by default the calibration text")
    parsers[run_language].add_argument("--keep", type=Path, default=Path("out/oneshot"))
    parsers[run_one_size].add_argument("depth", type=int)
    parsers[run_one_size].add_argument("sequence_count", type=int)
    args = parser.parse_args()
    args.function(args)
