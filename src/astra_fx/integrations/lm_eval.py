"""Evaluation with lm-eval-harness."""

from __future__ import annotations

from typing import Any


def evaluate_harness_tasks(
    model: Any, tokenizer: Any, task_names: list[str], task_directory: str | None, max_examples: int | None
) -> dict[str, float]:
    """Return the metrics of ``task_names``, keyed by task and metric. ``task_directory`` holds custom definitions."""
    try:
        import lm_eval
        from lm_eval.models.huggingface import HFLM
        from lm_eval.tasks import TaskManager
    except ImportError as error:
        raise ImportError("--tasks requires lm-eval-harness: pip install lm-eval accelerate") from error
    # Indexing the built-in tasks parses thousands of files, so it is skipped if every task is a custom one.
    manager = TaskManager(include_path=task_directory, include_defaults=False)
    if not set(task_names) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=task_directory)
    if unknown_names := set(task_names) - set(manager.all_tasks):
        raise ValueError(f"--tasks: lm-eval-harness has no task {min(unknown_names)!r}")
    harness_model = HFLM(model, tokenizer=tokenizer, batch_size=8)
    evaluation = lm_eval.simple_evaluate(
        harness_model, tasks=task_names, task_manager=manager, limit=max_examples, log_samples=False
    )
    return {
        f"{task_name} {key.removesuffix(',none')}": float(value)
        for task_name, metrics in evaluation["results"].items()
        for key, value in metrics.items()
        if isinstance(value, float)
    }
