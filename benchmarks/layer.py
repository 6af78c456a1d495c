"""One layer's squared error and time, compared with SparseGPT, sparsekit and adasoft.

python benchmarks/layer.py CALIBRATION.txt      (adasoft is optional: pip install --no-deps adasoft==0.1.2)
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import statistics
import time
from pathlib import Path

import protocol
import torch

import astra_fx

LAYERS = ["1.self_attn.q_proj", "3.self_attn.o_proj", "5.mlp.up_proj", "7.mlp.down_proj"]


def collect_layer_problems(path: Path, layers: list[str], row_count: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    model = protocol.load_model().model
    del model.layers[max(int(name.split(".")[0]) for name in layers) + 1 :]
    modules = [model.layers.get_submodule(name) for name in layers]
    hessians = {module: torch.zeros(module.in_features, module.in_features) for module in modules}

    def accumulate_hessian(module: torch.nn.Module, args: tuple[torch.Tensor]) -> None:
        hessians[module].addmm_(args[0][0].T, args[0][0], alpha=1 / (32 * 512))

    for module in modules:
        module.register_forward_pre_hook(accumulate_hessian)
    for batch in protocol.load_token_sequences(protocol.MODEL, path, 32):
        model(batch, use_cache=False)
    return [(module.weight[:row_count].detach(), hessians[module]) for module in modules]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("--rows", type=int, default=192)
    args = parser.parse_args()
    import sparsekit.kernels
    from sparsekit.pruners.sparsegpt import sparsegpt

    sparsekit.kernels._SMALL_TENSOR = float("inf")  # Otherwise it launches Triton on the CPU.
    solvers = {name: functools.partial(astra_fx.prune_layer, method=name) for name in ("sparsegpt", "wanda", "astra")}
    solvers["astra, float32 products"] = functools.partial(astra_fx.prune_layer, products=torch.float32)
    solvers |= {
        f"astra, {conditioner} conditioner": functools.partial(astra_fx.prune_layer, conditioner=conditioner)
        for conditioner in ("block", "diagonal")
    }
    solvers["sparsekit's sparsegpt"] = sparsegpt
    if importlib.util.find_spec("adasoft"):
        solvers["adasoft's admm_prune"] = importlib.import_module("adasoft.pruners.admm").admm_prune
    layers, baseline = collect_layer_problems(args.calibration, LAYERS, args.rows), None
    for name, solve in solvers.items():
        errors, seconds = [], 0.0
        for weight, hessian in layers:
            times = []
            while len(times) < 3 and sum(times) < 1:
                copies, start = (weight.clone(), hessian.clone()), time.perf_counter()
                with contextlib.redirect_stdout(None):
                    weight_delta = solve(*copies) - weight
                times.append(time.perf_counter() - start)
            seconds += min(times)
            errors.append(float((weight_delta @ hessian * weight_delta).sum()))
        baseline = baseline or errors
        ratio = statistics.mean(error / baseline_error for error, baseline_error in zip(errors, baseline, strict=True))
        print(f"{name:32} error {ratio:.3f}x SparseGPT's  {seconds:6.2f} s", flush=True)


if __name__ == "__main__":
    main()
