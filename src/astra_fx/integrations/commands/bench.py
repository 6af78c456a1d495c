"""``astra-fx bench``: the latency, size and quality of a sparse model and of its dense baselines."""

from __future__ import annotations

import copy
import dataclasses
import functools
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from astra_fx._utils.model_calls import summarize_error
from astra_fx._utils.timing import measure_seconds
from astra_fx.calibration.batches import select_evenly
from astra_fx.calibration.compute_dtype import get_fast_dtype
from astra_fx.export.onnx.graph_io import create_dynamic_shapes
from astra_fx.export.verify import verify
from astra_fx.inference.accelerate import accelerate
from astra_fx.integrations.commands.common import (
    CommandResult,
    create_data_source,
    join_lines,
    parse_task_options,
    read_examples,
    resolve_device,
)
from astra_fx.integrations.commands.example_inputs import create_inference_batch, create_synthetic_batch
from astra_fx.integrations.commands.json_output import BenchCase, BenchVariant, encode_bench_output
from astra_fx.integrations.data.sources import DataSource
from astra_fx.integrations.evaluator import Evaluator
from astra_fx.integrations.hub import resolve_model_directory
from astra_fx.integrations.loading import load_unpacked_model, resolve_model_class
from astra_fx.integrations.onnxruntime_baseline import OnnxModel, write_int8_model
from astra_fx.integrations.output_directory import get_weight_bytes
from astra_fx.integrations.report_format import read_report
from astra_fx.integrations.tasks.base import Batch, Example, Task, prepare_model_inputs
from astra_fx.integrations.tasks.registry import create_task
from astra_fx.integrations.tasks.text_to_text import TextToText
from astra_fx.model.rotated import get_rotated_layers
from astra_fx.reporting.measure import report
from astra_fx.serving.writer import export_onnx

_NEW_TOKEN_COUNT = 16
_WARMUP_RUNS, _TIMED_RUNS = 2, 5
_COOLDOWN_SECONDS = 0.3
"""After a call, the thread pools of onnxruntime and torch spin-wait, and would slow each other."""
_SPARSE, _SPARSE_COMPILED = "sparse", "sparse, compiled"
_SPARSE_ONNX, _ONNX_INT8 = "sparse, onnxruntime", "dense int8, onnxruntime"
"""Variant names, which are keys of ``--json``."""


class _Workload(NamedTuple):
    inputs: Batch
    """The timed batch. With ``--data``, it has the median length."""
    export_batches: list[Batch]
    """The batches that trace, check and calibrate the ONNX files."""
    task: Task | None
    examples: list[Example]


@torch.no_grad()
def run_command(arguments: Namespace) -> CommandResult:
    """Benchmark ``MODEL``. If its dense model is unavailable, the baselines use other weights, at the same cost."""
    source = create_data_source(arguments.data, arguments.split or "test")
    notes, path = source.notes if source else [], Path(arguments.model)
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        return _benchmark_file(arguments, path, source, notes)
    device, model_directory = resolve_device(arguments.device), resolve_model_directory(arguments.model)
    dtype = getattr(torch, arguments.dtype or ("float32" if device.type == "cpu" else "bfloat16"))
    sparse_model = load_unpacked_model(model_directory, dtype).to(device)
    pattern = arguments.pattern or read_report(model_directory).pattern
    verify(sparse_model, pattern).raise_if_failed("time the model")
    dense_model, is_original = _load_dense_model(arguments.dense, model_directory, notes)
    workload = _create_workload(arguments, dense_model, model_directory, source)
    variants = _create_baselines(dense_model.to(device), dtype, workload.export_batches, notes)
    if device.type == "cpu" and not arguments.no_onnx:
        variants |= _export_sparse_model(sparse_model, workload.export_batches[0], pattern, notes)
    accelerated_model = accelerate(sparse_model, prepare_model_inputs(workload.inputs, sparse_model), pattern=pattern)
    variants[_SPARSE] = BenchVariant(accelerated_model, get_weight_bytes(model_directory))
    _evaluate_variants(variants, workload, dense_model if is_original else None, notes)
    if not arguments.no_compile:
        compiled_model = torch.compile(sparse_model, backend="astra")
        variants[_SPARSE_COMPILED] = dataclasses.replace(variants[_SPARSE], model=compiled_model, latency_ms={})
    _time_forward(variants, dense_model, workload.inputs)
    is_decoder = dense_model.can_generate() and not dense_model.config.is_encoder_decoder
    if is_decoder and dense_model.main_input_name == "input_ids":
        prompt = create_synthetic_batch(dense_model, model_directory, arguments.batch, 1)
        accelerate(sparse_model, prompt, pattern=pattern)
        _time_generation(variants, prompt, arguments.batch)
    packed_layer_count = sum(row.kernel is not None for row in report(sparse_model).rows)
    return _create_result(variants, _SPARSE, packed_layer_count, device, dtype, notes)


def _benchmark_file(arguments: Namespace, path: Path, source: DataSource | None, notes: list[str]) -> CommandResult:
    """Benchmark an ONNX file on the CPU. Without ``--dense``, the baselines have the config that is beside it."""
    from astra_fx.export.onnx.verification import count_library_weights

    verify(path, arguments.pattern).raise_if_failed("time the model")
    if arguments.dense:
        model_directory = resolve_model_directory(arguments.dense)
        dense_model = load_unpacked_model(model_directory, torch.float32)
    elif (path.parent / "config.json").is_file():
        model_directory, (model_class, config) = path.parent, resolve_model_class(path.parent)
        dense_model = model_class(config).float().eval()
    else:
        raise FileNotFoundError(f"there is no config.json beside {path}: pass --dense")
    workload = _create_workload(arguments, dense_model, model_directory, source)
    variants = _create_baselines(dense_model, torch.float32, workload.export_batches, notes)
    packed_layer_count = count_library_weights(path)
    onnx_model = OnnxModel(path, dense_model, use_library=packed_layer_count > 0)
    variants[_SPARSE_ONNX] = BenchVariant(onnx_model, onnx_model.size_bytes)
    _evaluate_variants(variants, workload, dense_model if arguments.dense else None, notes)
    _time_forward(variants, dense_model, workload.inputs)
    return _create_result(variants, _SPARSE_ONNX, packed_layer_count, onnx_model.device, onnx_model.dtype, notes)


def _create_result(
    variants: Mapping[str, BenchVariant],
    sparse_name: str,
    packed_layer_count: int,
    device: torch.device,
    dtype: torch.dtype,
    notes: list[str],
) -> CommandResult:
    cases = [
        BenchCase(description, variants[_get_dense_name(dtype)].latency_ms[description], sparse_ms, packed_layer_count)
        for description, sparse_ms in variants[sparse_name].latency_ms.items()
    ]
    speedups = (_format_speedup(variants, case.description) for case in cases)
    table = _format_table(variants, variants[sparse_name])
    text = join_lines(notes, [f"{device}, {torch.get_num_threads()} threads"], table, speedups)
    return CommandResult(encode_bench_output(device, dtype, cases, variants, notes), text)


def _load_dense_model(name_or_path: str | None, model_directory: Path, notes: list[str]) -> tuple[Any, bool]:
    """Return a float32 dense model, and whether it is the model that ``model_directory`` was pruned from."""
    try:
        if dense_name := name_or_path or read_report(model_directory).dense_model:
            return load_unpacked_model(resolve_model_directory(dense_name), torch.float32), True
    except FileNotFoundError as error:
        if name_or_path:
            raise
        notes.append(f"the dense model was not found: {error}")
    model = load_unpacked_model(model_directory, torch.float32)
    for layer in get_rotated_layers(model).values():
        layer.core.weight.copy_(layer.compute_dense_weight())
        layer.restore_class()
    return model, False


def _create_workload(arguments: Namespace, model: Any, model_directory: Path, source: DataSource | None) -> _Workload:
    if not source:
        shapes = (arguments.batch, arguments.tokens), (2, 8), (3, 13)
        inputs, *export_batches = (create_synthetic_batch(model, model_directory, *shape) for shape in shapes)
        return _Workload(inputs, export_batches, None, [])
    task = create_task(model, model_directory, parse_task_options(arguments), source)
    examples = read_examples(task, source, arguments.samples or task.max_eval_examples)
    median_index = max(0, (len(examples) - arguments.batch) // 2)
    longer_half = sorted(examples, key=lambda example: example.size)[median_index:]
    export_examples = select_evenly(longer_half[::-1], 16)
    export_batches = [create_inference_batch(task, model, [example] * 2) for example in export_examples]
    return _Workload(
        create_inference_batch(task, model, longer_half[: arguments.batch]), export_batches, task, examples
    )


def _get_dense_name(dtype: torch.dtype) -> str:
    return f"dense {str(dtype).removeprefix('torch.')}"


def _create_baselines(
    dense_model: Any, sparse_dtype: torch.dtype, export_batches: list[Batch], notes: list[str]
) -> dict[str, BenchVariant]:
    """Return ``dense_model`` in float32, in a 16-bit dtype and, on a CPU, in onnxruntime int8."""
    half_dtype = sparse_dtype if sparse_dtype.itemsize == 2 else torch.bfloat16
    parameter_count = dense_model.num_parameters()
    variants = {
        _get_dense_name(torch.float32): BenchVariant(dense_model, 4 * parameter_count),
        _get_dense_name(half_dtype): BenchVariant(copy.deepcopy(dense_model).to(half_dtype), 2 * parameter_count),
    }
    if dense_model.device.type == "cpu":
        with tempfile.TemporaryDirectory() as temporary_directory:
            try:
                path = Path(temporary_directory, "model.onnx")
                if not write_int8_model(dense_model, export_batches, path):
                    notes.append("onnxruntime's optimizers do not support this model: its int8 baseline is not fused")
                onnx_model = OnnxModel(path, dense_model)
                variants[_ONNX_INT8] = BenchVariant(onnx_model, onnx_model.size_bytes)
            except Exception as error:  # The exporter and the quantizer raise many types for an unsupported model.
                notes.append(f"the onnxruntime int8 baseline could not be created ({summarize_error(error)})")
    return variants


def _export_sparse_model(model: Any, batch: Batch, pattern: str | None, notes: list[str]) -> dict[str, BenchVariant]:
    """Return the variant that runs in onnxruntime with the operator library, or none if the export fails."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        path, shapes = Path(temporary_directory, "model.onnx"), create_dynamic_shapes(batch)
        try:
            export_onnx(model, batch, path, runtime="onnxruntime", pattern=pattern, dynamic_shapes=shapes)
        except Exception as error:  # The exporter raises many types for an unsupported model.
            notes.append(f"the sparse model could not be exported for onnxruntime ({summarize_error(error)})")
            return {}
        onnx_model = OnnxModel(path, model, use_library=True)
    return {_SPARSE_ONNX: BenchVariant(onnx_model, onnx_model.size_bytes)}


def _evaluate_variants(
    variants: Mapping[str, BenchVariant], workload: _Workload, dense_model: Any, notes: list[str]
) -> None:
    """Set the ``metric`` of each of ``variants`` that can be evaluated. ``dense_model`` is None if unavailable."""
    if workload.task is None:
        return
    if dense_model is None:
        notes.append("quality is not compared, since the dense model is unavailable: pass --dense")
        return
    evaluator = Evaluator.from_dense_model(workload.task, workload.examples, dense_model, notes)
    skipped_names = {_ONNX_INT8, _SPARSE_ONNX} if isinstance(workload.task, TextToText) else set()
    bfloat16_name = _get_dense_name(torch.bfloat16)
    if bfloat16_name in variants and get_fast_dtype(dense_model.device) != torch.bfloat16:
        skipped_names.add(bfloat16_name)
        notes.append("this device emulates bfloat16, which is too slow to evaluate")
    for name, variant in variants.items():
        if variant.model is dense_model:
            variant.metric = evaluator.compute_dense_metric()
        elif name not in skipped_names:
            variant.metric = evaluator.compute_metric_deltas(variant.model, f"evaluating {name}")[0].after


def _time_forward(variants: Mapping[str, BenchVariant], dense_model: Any, inputs: Batch) -> None:
    options = {"use_cache": False} if dense_model.can_generate() else {}
    main_input = inputs.get(dense_model.main_input_name)
    shape = "" if main_input is None else "x".join(map(str, main_input.shape))
    _measure_latency(
        variants,
        f"forward, {shape}",
        lambda model: functools.partial(model, **prepare_model_inputs(inputs, model), **options),
    )


def _time_generation(variants: Mapping[str, BenchVariant], prompt: Batch, batch_size: int) -> None:
    options = {"min_new_tokens": _NEW_TOKEN_COUNT, "max_new_tokens": _NEW_TOKEN_COUNT, "pad_token_id": 0}
    _measure_latency(
        {
            name: variant
            for name, variant in variants.items()
            if name != _SPARSE_COMPILED and variant.model.can_generate()
        },
        f"each generated token, batch {batch_size}",
        lambda model: functools.partial(model.generate, **prompt, **options, do_sample=False),
        steps_per_call=_NEW_TOKEN_COUNT,
    )


def _measure_latency(
    variants: Mapping[str, BenchVariant],
    description: str,
    create_call: Callable[[Any], Callable[[], Any]],
    steps_per_call: int = 1,
) -> None:
    """Store in each variant's ``latency_ms[description]`` the median time per step of ``create_call(model)``."""
    for variant in variants.values():
        call = create_call(variant.model)
        time.sleep(_COOLDOWN_SECONDS if variants.keys() & {_ONNX_INT8, _SPARSE_ONNX} else 0)
        durations = [measure_seconds(call, variant.model.device) for _ in range(_WARMUP_RUNS + _TIMED_RUNS)]
        variant.latency_ms[description] = statistics.median(durations[_WARMUP_RUNS:]) * 1e3 / steps_per_call


def _format_table(variants: Mapping[str, BenchVariant], sparse_variant: BenchVariant) -> list[str]:
    cases, sparse_metric = list(sparse_variant.latency_ms), sparse_variant.metric
    rows = [["", *(f"ms: {case}" for case in cases), "MB", sparse_metric.name if sparse_metric else ""]]
    for name, variant in variants.items():
        latencies = (f"{variant.latency_ms[case]:.1f}" if case in variant.latency_ms else "" for case in cases)
        interval = variant.metric.format_interval() if variant.metric else ""
        rows.append([name, *latencies, f"{variant.size_bytes / 1e6:.1f}", interval])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _format_speedup(variants: Mapping[str, BenchVariant], case: str) -> str:
    latencies = {name: variant.latency_ms[case] for name, variant in variants.items() if case in variant.latency_ms}
    sparse_name, dense_name = (
        min((name for name in latencies if name.startswith(prefix)), key=latencies.__getitem__)
        for prefix in (_SPARSE, "dense")
    )
    speedup = latencies[dense_name] / latencies[sparse_name]
    return f"{case}: {sparse_name} runs at {speedup:.2f}x the speed of the fastest baseline, {dense_name}"
