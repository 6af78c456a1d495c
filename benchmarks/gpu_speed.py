"""On a GPU, one table: inference beside dense bf16 and torchao's dense float8, then the training step and `prune`.

python benchmarks/gpu_speed.py [--layers 4] [--timeout 340]

The models have the layer sizes of BERT-large and Llama 3 8B, random weights and no head. All variants of a model have
the same pruned weights, are compiled for each input size, and are replayed from a CUDA graph. The error is that of the
last hidden state, relative to the uncompiled bf16 model's. Each case prepares in its own process, all at once, and is
then timed alone.
"""

from __future__ import annotations

import argparse
import copy
import functools
import multiprocessing
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import transformers
from step import STEPS, THRESHOLD_INTERVAL, set_search_progress
from torch import nn

import astra_fx
from astra_fx._utils.model_calls import summarize_error
from astra_fx._utils.timing import capture_cuda_graph, measure_seconds

BERT_LARGE = {"model_type": "bert", "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "use_cache": False,
}
MODELS = {
    "BERT-large": (BERT_LARGE, [(1, 16), (2, 512), (32, 512)]),
    "Llama 3 8B": (LLAMA_3_8B, [(1, 16), (1, 512), (4, 2048)]),
}
"""Each with its configuration and its input sizes."""
DENSE_BF16, DENSE_FLOAT8 = "dense bf16", "dense float8, torchao"
VARIANTS = (DENSE_BF16, DENSE_FLOAT8, "2:4 bf16", "2:4 int8", "2:4 float8")
VOCABULARY_SIZE, ROUND_COUNT, MIN_ROUND_SECONDS, MEASUREMENT_SECONDS = 8192, 5, 0.03, 90
ROW_FORMAT = "{:<11} {:<18} {:<22} {:>10} {:>8} {:>9} {:>6}  {}"


class Workload(NamedTuple):
    """One row of the table. ``run`` is called once, or in timed rounds if it ``is_repeatable``."""

    name: str
    variant: str
    run: Callable[[], object]
    note: str = ""
    error: float | None = None
    is_repeatable: bool = True
    calls_per_run: int = 1


class Case(NamedTuple):
    """The work of one process."""

    model_name: str
    description: str
    prepare: Callable[[torch.device], list[Workload]]


def create_model(config: dict[str, Any], device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    with device:
        config = transformers.AutoConfig.for_model(vocab_size=VOCABULARY_SIZE, **config)
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def create_batch(size: tuple[int, ...], device: torch.device) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(VOCABULARY_SIZE, size, device=device)}


def convert_model(model: nn.Module, variant: str, calibration_batch: dict[str, torch.Tensor]) -> str:
    """Convert the pruned ``model`` in place, and return its kernels."""
    if variant == DENSE_FLOAT8:
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

        quantize_(model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    if variant in (DENSE_BF16, DENSE_FLOAT8):
        return ""
    if variant == "2:4 int8":
        astra_fx.quantize(model, [calibration_batch])
    earlier_notes = {note for row in astra_fx.report(model).rows for note in row.notes}
    rows = astra_fx.report(astra_fx.accelerate(model, float8=variant == "2:4 float8", force=True, merge=True)).rows
    texts = (text for row in rows if row.pattern for text in (row.kernel or "no kernel", *row.notes))
    return "; ".join(dict.fromkeys(text for text in texts if text not in earlier_notes))


def replay_graph(replay: Callable[[], None], captured_function: object) -> None:
    """``captured_function`` keeps the weights and the inputs alive, whose addresses the graph reads."""
    replay()


@torch.no_grad()
def prepare_inference(config: dict[str, Any], sizes: list[Any], variant: str, device: torch.device) -> list[Workload]:
    model, batches = create_model(config, device), [create_batch(size, device) for size in sizes]
    astra_fx.prune(model, batches[:1], method="magnitude", tune=0)
    expected_outputs = [model(**batch).last_hidden_state.float() for batch in batches]
    note = convert_model(model, variant, batches[-1])
    compiled = torch.compile(model, backend="astra" if note else "inductor", dynamic=False)
    workloads = []
    for batch, expected in zip(batches, expected_outputs, strict=True):
        run = functools.partial(compiled, **batch)
        error = float((run().last_hidden_state - expected).norm() / expected.norm())
        if device.type == "cuda":
            run = functools.partial(replay_graph, capture_cuda_graph(run, device), run)
        name = f"{batch['input_ids'].numel():,} tokens"
        workloads.append(Workload(name, variant, run, note if batch is batches[-1] else "", error))
    return workloads


def prepare_training(config: dict[str, Any], size: Any, device: torch.device) -> list[Workload]:
    """Forward, backward and fused AdamW under autocast, dense and halfway through the search."""
    batch, workloads = create_batch(size, device), []
    for variant in (DENSE_BF16, "sparsify"):
        model = create_model(config, device).float().train()
        if variant == "sparsify":
            astra_fx.sparsify(model, steps=STEPS, pretrained=False)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def run_steps(model: nn.Module = model, optimizer: torch.optim.Optimizer = optimizer) -> None:
            for _ in range(THRESHOLD_INTERVAL):
                with torch.autocast(device.type, torch.bfloat16):
                    loss = model(**batch).last_hidden_state[..., 0].float().square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        run_steps()
        set_search_progress(model, 0.5)
        run_steps()
        note = f"{batch['input_ids'].numel():,} tokens"
        workloads.append(Workload("training step", variant, run_steps, note, calls_per_run=THRESHOLD_INTERVAL))
    return workloads


def prepare_pruning(config: dict[str, Any], size: Any, device: torch.device) -> list[Workload]:
    """`prune` on one layer, from 8 batches."""
    dense, batches = (
        create_model(config | {"num_hidden_layers": 1}, device),
        [create_batch(size, device) for _ in range(8)],
    )
    astra_fx.prune(nn.Linear(256, 256, device=device), [torch.randn(512, 256)], include="*")  # Loads the libraries.
    note = f"{8 * batches[0]['input_ids'].numel():,} tokens"
    return [
        Workload(
            "prune, per layer",
            name,
            functools.partial(astra_fx.prune, copy.deepcopy(dense), batches, **options),
            note,
            is_repeatable=False,
        )
        for name, options in {"SparseGPT": {"method": "sparsegpt"}, "default": {}}.items()
    ]


def measure_workload(workload: Workload, device: torch.device) -> float:
    """Return the median time of one call."""
    seconds = measure_seconds(workload.run, device)
    if workload.is_repeatable:
        run_count = max(1, int(MIN_ROUND_SECONDS / seconds))

        def run_round() -> None:
            for _ in range(run_count):
                workload.run()

        seconds = sorted(measure_seconds(run_round, device) for _ in range(ROUND_COUNT))[ROUND_COUNT // 2] / run_count
    return seconds / workload.calls_per_run


def serve_case(case: Case, device: torch.device, connection: Connection) -> None:
    """Send None when prepared. On request, send each workload with its time, and None again. An error is a string."""
    try:
        workloads = case.prepare(device)
        connection.send(None)
        connection.recv()
        for workload in workloads:
            connection.send((workload._replace(run=None), measure_workload(workload, device)))
        connection.send(None)
    except Exception as error:
        traceback.print_exc()
        connection.send(summarize_error(error))


def receive_message(connection: Connection, deadline: float) -> Any:
    try:
        return connection.recv() if connection.poll(max(0, deadline - time.monotonic())) else "timed out"
    except EOFError:
        return "its process crashed"


def print_table(cases: list[Case], device: torch.device, timeout: float) -> bool:
    """Print each row as it is measured. Return whether all cases succeeded."""
    deadline, context, workers = time.monotonic() + timeout, multiprocessing.get_context("spawn"), []
    for case in cases:
        connection, worker_connection = context.Pipe()
        process = context.Process(target=serve_case, args=(case, device, worker_connection))
        process.start()
        worker_connection.close()
        workers.append((case, process, connection))
    failures = []
    for _, process, connection in workers:
        failures.append(receive_message(connection, deadline - MEASUREMENT_SECONDS))
        if failures[-1]:
            process.kill()
    print(ROW_FORMAT.format("model", "workload", "variant", "ms", "vs bf16", "vs float8", "error", ""), flush=True)
    times: dict[tuple[str, str, str], float] = {}
    for index, (case, process, connection) in enumerate(workers):
        if not failures[index]:
            connection.send(None)
            while isinstance(message := receive_message(connection, deadline), tuple):
                workload, seconds = message
                times[case.model_name, workload.name, workload.variant] = seconds
                baselines = (times.get((case.model_name, workload.name, name)) for name in (DENSE_BF16, DENSE_FLOAT8))
                speedups = (f"{baseline / seconds:.2f}x" if baseline else "" for baseline in baselines)
                error = "" if workload.error is None else f"{workload.error:.1%}"
                cells = case.model_name, workload.name, workload.variant, f"{seconds * 1e3:,.3f}", *speedups, error
                print(ROW_FORMAT.format(*cells, workload.note), flush=True)
            failures[index] = message
        if failures[index]:
            print(f"{case.model_name}, {case.description}: {failures[index]}", flush=True)
            process.kill()
        process.join()
    return not any(failures)


def list_cases(models: dict[str, Any], layer_count: int) -> list[Case]:
    configs = {name: (config | {"num_hidden_layers": layer_count}, sizes) for name, (config, sizes) in models.items()}
    cases = [
        Case(name, variant, functools.partial(prepare_inference, config, sizes, variant))
        for name, (config, sizes) in configs.items()
        for variant in VARIANTS
    ]
    (encoder_name, (encoder, encoder_sizes)), (decoder_name, (decoder, decoder_sizes)) = configs.items()
    cases.append(Case(encoder_name, "training", functools.partial(prepare_training, encoder, encoder_sizes[-1])))
    return [*cases, Case(decoder_name, "prune", functools.partial(prepare_pruning, decoder, decoder_sizes[-1]))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4, help="layers per model; the real ones have 24 and 32")
    parser.add_argument("--timeout", type=float, default=340, help="in seconds, for the whole table")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {arguments.layers} layers per model", flush=True)
    return int(not print_table(list_cases(MODELS, arguments.layers), torch.device("cuda", 0), arguments.timeout))


if __name__ == "__main__":
    raise SystemExit(main())
