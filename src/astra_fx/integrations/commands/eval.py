"""``astra-fx eval``: task metrics on labels, fidelity to the dense model, and lm-eval-harness tasks."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

from astra_fx._utils.progress import show_progress
from astra_fx.integrations.advice import describe_index_reuse, has_large_drop, suggest_options
from astra_fx.integrations.commands.common import (
    CommandResult,
    create_data_source,
    join_lines,
    load_serving_model,
    parse_task_options,
    read_examples,
    resolve_device,
)
from astra_fx.integrations.commands.json_output import encode_eval_output
from astra_fx.integrations.data.sources import DataSource
from astra_fx.integrations.evaluator import Evaluator
from astra_fx.integrations.hub import load_processor, resolve_model_directory
from astra_fx.integrations.lm_eval import evaluate_harness_tasks
from astra_fx.integrations.report_format import read_report
from astra_fx.integrations.tasks.registry import create_task

_DEFAULT_MAX_EXAMPLES = 100_000


def run_command(arguments: Namespace) -> CommandResult:
    """Evaluate ``MODEL`` on ``--data``, on ``--tasks`` or on both."""
    if not (arguments.data or arguments.tasks):
        raise ValueError("eval requires --data, --tasks or both")
    device, source = resolve_device(arguments.device), create_data_source(arguments.data, arguments.split or "test")
    model_directory = resolve_model_directory(arguments.model)
    model = load_serving_model(model_directory, device)
    result = _evaluate_source(arguments, model, model_directory, source) if source else CommandResult({}, "")
    if not arguments.tasks:
        return result
    tokenizer, task_names = load_processor(model_directory, is_text=True), arguments.tasks.split(",")
    metrics = evaluate_harness_tasks(model, tokenizer, task_names, arguments.task_folder, arguments.samples)
    text = join_lines(result.text.splitlines(), (f"{name}: {value:.4f}" for name, value in metrics.items()))
    return CommandResult(result.json_output | metrics, text)


def _evaluate_source(arguments: Namespace, model: Any, model_directory: Path, source: DataSource) -> CommandResult:
    """Evaluate ``model`` on ``source``. For retrieval or without labels, ``--dense`` defaults to the report's."""
    task = create_task(model, model_directory, parse_task_options(arguments), source)
    examples = read_examples(task, source, arguments.samples or _DEFAULT_MAX_EXAMPLES)
    targets, deltas = task.parse_targets(examples), []
    dense_name, advice = arguments.dense, []
    if not dense_name and (not targets or task.is_retrieval(examples)):
        dense_name = read_report(model_directory).dense_model
        if targets and dense_name and Path(dense_name).is_absolute() and not Path(dense_name).is_dir():
            source.notes.append(f"the dense model is no longer at {dense_name}: pass --dense to search its index")
            dense_name = None
    if dense_name:
        evaluator = Evaluator.from_dense_model(
            task, examples, load_serving_model(resolve_model_directory(dense_name), model.device), source.notes
        )
        deltas = evaluator.compute_metric_deltas(model)
        advice = describe_index_reuse(deltas) + ([suggest_options()] if has_large_drop(deltas[:1]) else [])
        metrics, metric_lines = [delta.after for delta in deltas], list(map(str, deltas))
    elif targets:
        with show_progress("evaluating") as progress:
            metrics = task.compute_task_metrics(task.predict_examples(model, examples, progress), targets)
        metric_lines = [f"{metric.name}: {metric.format_interval()}" for metric in metrics]
    else:
        raise ValueError(
            "no metric can be computed: the examples have no labels. Pass their column as --label, or the model to "
            "compare with as --dense"
        )
    heading = f"{task.name}, on {len(examples):,} examples, with 95% confidence intervals:"
    json_output = encode_eval_output(task.name, len(examples), metrics, deltas, source.notes + advice)
    return CommandResult(json_output, join_lines(source.notes, [heading], metric_lines, advice))
