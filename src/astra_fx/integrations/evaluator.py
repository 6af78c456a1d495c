"""Evaluation of a model: the task metric on labels, if there are any, and fidelity to the dense model."""

from __future__ import annotations

import functools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from astra_fx._utils.progress import show_progress
from astra_fx.integrations.metrics import Metric, MetricDelta
from astra_fx.integrations.tasks.base import Example, Task


@dataclass(frozen=True)
class Evaluator:
    """Evaluation examples, with their targets and the dense model's predictions."""

    task: Task
    examples: Sequence[Example]
    targets: list[Any] | None
    dense_predictions: list[Any]

    @classmethod
    def from_dense_model(
        cls, task: Task, examples: Sequence[Example], dense_model: Any, notes: list[str], *, strict_labels: bool = False
    ) -> Evaluator:
        """Run ``dense_model`` on ``examples``.

        Invalid labels raise ValueError if ``strict_labels`` or ``--label`` is set. Otherwise they are ignored, and the
        reason is appended to ``notes``.
        """
        try:
            targets = task.parse_targets(examples)
        except ValueError as error:
            if strict_labels or task.options.label_column:
                raise
            targets = None
            notes.append(f"the labels are ignored: {error}")
        with show_progress("evaluating the dense model") as progress:
            evaluator = cls(task, examples, targets, task.predict_examples(dense_model, examples, progress))
        if evaluator.chance_level_warning:
            notes.append(evaluator.chance_level_warning)
        return evaluator

    @functools.cached_property
    def chance_level_warning(self) -> str | None:
        """A message if the dense model scores no better on the labels than on a permutation of them, at 95%."""
        if not self.targets or (metric := self.compute_dense_metric()).metric_type == "perplexity":
            return None
        permuted_targets = random.Random(0).sample(self.targets, len(self.targets))
        delta = MetricDelta(metric, self.task.compute_task_metrics(self.dense_predictions, permuted_targets)[0])
        if delta.drop > delta.ci_half_width:
            return None
        return (
            f"the dense model is not measurably above chance on {len(self.targets):,} labeled examples: {metric.name} "
            f"is {metric.format_value(metric.value)}, against {metric.format_value(delta.after.value)} on shuffled "
            "labels. Check the label column and the order of the classes, or add examples"
        )

    def compute_metric_deltas(self, model: Any, description: str = "evaluating") -> list[MetricDelta]:
        """Compare ``model`` with the dense model, under a progress bar titled ``description``.

        The first delta is of the primary metric, which ``--max-drop`` limits. The list is empty without examples.
        """
        if not self.examples:
            return []
        with show_progress(description) as progress:
            predictions = self.task.predict_examples(model, self.examples, progress)
        return list(map(MetricDelta, self._compute_metrics(self.dense_predictions), self._compute_metrics(predictions)))

    def compute_dense_metric(self) -> Metric:
        """Return the dense model's primary metric."""
        return self._compute_metrics(self.dense_predictions)[0]

    def _compute_metrics(self, predictions: Sequence[Any]) -> list[Metric]:
        task_metrics = self.task.compute_task_metrics(predictions, self.targets) if self.targets else []
        return task_metrics + self.task.compute_fidelity_metrics(predictions, self.dense_predictions)
