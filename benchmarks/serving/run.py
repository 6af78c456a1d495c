"""Sparse int8 end to end, in torch and in onnxruntime, beside the dense int8 baselines.

python benchmarks/serving/run.py time|quality distilbert minilm vit ... --data DIRECTORY --photos DIRECTORY
python benchmarks/serving/run.py generate smollm --data DIRECTORY

--data has sst2-train.txt, sst2-test.txt, web.txt and wikitext2-test.txt. Each model is pruned with ``tune=0``,
quantized and exported on first use, and kept in --cache, so time and quality are of the same model.
"""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path

import dense_int8
import torch
import transformers
from workloads import MODELS, Batch, Predictor, Workload, create_predictor, create_workload, load_dense_model

import astra_fx

NEW_TOKENS = 64
VARIANTS = ("eager", "compiled", "onnx", "onnxruntime int8", "OpenVINO int8", "float32")
BASELINES = ("onnxruntime int8", "OpenVINO int8")


def get_packed_directory(workload: Workload, arguments: argparse.Namespace) -> Path:
    directory = arguments.cache / f"{workload.name}-{arguments.pattern.replace(':', '-')}"
    if not directory.exists():
        model = load_dense_model(workload.name)
        astra_fx.prune(model, workload.calibration, arguments.pattern, tune=0)
        astra_fx.quantize(model, workload.calibration[::2])
        model.save_pretrained(directory)
    return directory


def create_onnx_predictor(workload: Workload, directory: Path) -> Predictor:
    path, batch = directory.with_name(f"{directory.name}-onnx") / "model.onnx", workload.calibration[0]
    if not path.exists():
        sizes = {name: {} if x.is_floating_point() else {0: "batch", 1: "length"} for name, x in batch.items()}
        astra_fx.export_onnx(
            astra_fx.from_pretrained(directory), batch, path, runtime="onnxruntime", dynamic_shapes=sizes
        )
    return dense_int8.create_session_predictor(path, path.with_name("libastra_fx_ops.so"))


def create_variant(name: str, workload: Workload, arguments: argparse.Namespace, example: Batch | None) -> Predictor:
    if name == "onnxruntime int8":
        return dense_int8.create_onnxruntime_predictor(workload, arguments.cache)
    if name == "OpenVINO int8":
        return dense_int8.create_openvino_predictor(workload, arguments.cache, example)
    if name == "float32":
        return create_predictor(load_dense_model(workload.name))
    directory = get_packed_directory(workload, arguments)
    if name == "onnx":
        return create_onnx_predictor(workload, directory)
    return create_predictor(astra_fx.from_pretrained(directory, compile=name == "compiled"))


def measure_best_seconds(
    runs: dict[str, Callable[[], object]], round_count: int, round_seconds: float
) -> dict[str, float]:
    """The runs alternate. A pause before each lets the previous one's threads stop spinning."""
    best_seconds = dict.fromkeys(runs, float("inf"))
    for _ in range(round_count):
        for name, run in runs.items():
            time.sleep(0.1)
            deadline = time.perf_counter() + round_seconds
            while (start := time.perf_counter()) < deadline:
                run()
                best_seconds[name] = min(best_seconds[name], time.perf_counter() - start)
    return best_seconds


def print_times(workload: Workload, arguments: argparse.Namespace) -> None:
    shared = {
        name: create_variant(name, workload, arguments, None) for name in arguments.variants if "VINO" not in name
    }
    for title, batch in workload.timed_inputs.items():
        predictors = {
            name: shared.get(name) or create_variant(name, workload, arguments, batch) for name in arguments.variants
        }
        times = measure_best_seconds({name: functools.partial(run, batch) for name, run in predictors.items()}, 8, 0.25)
        baseline = min((times[name] for name in BASELINES if name in times), default=float("nan"))
        cells = (f"{name} {seconds * 1e3:.2f} ms ({baseline / seconds:.2f}x)" for name, seconds in times.items())
        print(f"{workload.name} {arguments.pattern}, {title}: {'; '.join(cells)}", flush=True)


def print_quality(workload: Workload, arguments: argparse.Namespace) -> None:
    for name in arguments.variants:
        value = workload.compute_metric(create_variant(name, workload, arguments, None))
        print(f"{workload.name} {arguments.pattern}, {name}: {workload.metric_name} {value:.4f}", flush=True)


def print_generation_speed(workload: Workload, arguments: argparse.Namespace) -> None:
    """The time includes a prompt of two tokens. llama-bench has none, and does not sample."""
    directory, prompt = get_packed_directory(workload, arguments), torch.tensor([[100, 200]])
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    models = {name: astra_fx.from_pretrained(directory, compile=name == "compiled") for name in ("eager", "compiled")}
    runs = {name: functools.partial(model.generate, prompt, **options) for name, model in models.items()}
    times = {name: seconds / NEW_TOKENS for name, seconds in measure_best_seconds(runs, 4, 0.1).items()}
    times["llama.cpp Q8_0"] = dense_int8.measure_llama_cpp(workload.name, arguments.cache, NEW_TOKENS)
    print("; ".join(f"{name} {1 / seconds:.1f} tokens per second" for name, seconds in times.items()), flush=True)


def main() -> None:
    commands = {"time": print_times, "quality": print_quality, "generate": print_generation_speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--pattern", default="2:4")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS[:-1])
    parser.add_argument("--cache", type=Path, default=Path("out/serving"))
    arguments = parser.parse_args()
    transformers.utils.logging.set_verbosity_error()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        commands[arguments.command](create_workload(name, arguments.data, arguments.photos), arguments)


if __name__ == "__main__":
    main()
