"""The data of ``astra-fx prune``: reading examples, sizing the calibration set and creating batches."""

from __future__ import annotations

import glob
import math
import random
from argparse import Namespace
from typing import Any

from astra_fx._utils.model_calls import get_device, move_to_device
from astra_fx._utils.progress import show_progress
from astra_fx.calibration.sample_count import estimate_example_count
from astra_fx.integrations.commands.common import DevicePlacement, read_examples
from astra_fx.integrations.commands.data_splits import DataSplits
from astra_fx.integrations.data.sources import DataSource
from astra_fx.integrations.tasks.base import Batch, Example, Task
from astra_fx.integrations.tasks.causal_lm import CausalLM
from astra_fx.model.plan import get_sparse_names
from astra_fx.passes.capture import capture_graph
from astra_fx.passes.matmuls import find_matmuls
from astra_fx.planning.resolve import resolve_plan
from astra_fx.planning.selection import Selection
from astra_fx.planning.weight_analysis import analyze_weights
from astra_fx.training.distillation.batches import MIN_ROWS_PER_STEP

_MAX_EXAMPLES = 20_000
_MAX_TOKEN_SEQUENCES = 1_000
_MAX_TRACED_EXAMPLES = 4
_AUTO_EXAMPLE_FACTOR = 2
"""``--pattern auto`` weights the rows of each Hessian, so that fewer of them count."""


def load_examples(
    arguments: Namespace, task: Task, model: Any, source: DataSource | None, distill_steps: int
) -> list[Example]:
    """Return the examples to split. Without ``source``, they are sampled from ``model``, which must be a causal LM."""
    requested_count = arguments.samples or 0
    if source:
        default_count = _MAX_TOKEN_SEQUENCES if isinstance(task, CausalLM) else _MAX_EXAMPLES
        return read_examples(task, source, max(default_count, 2 * (requested_count + distill_steps)))
    if not isinstance(task, CausalLM):
        raise ValueError(f"{type(model).__name__} cannot generate calibration text: pass --data")
    calibration_count = max(requested_count or 32, distill_steps // 4)
    calibration_fraction = 0.8 if arguments.max_drop is None else 0.6
    with show_progress("generating calibration text") as progress:
        return task.generate_examples(model, math.ceil(calibration_count / calibration_fraction), progress)


def plan_calibration(
    arguments: Namespace,
    task: Task,
    model: Any,
    pattern: str | None,
    splits: DataSplits,
    placement: DevicePlacement,
    notes: list[str],
) -> tuple[Selection, list[Example]]:
    """Return the weights to prune and the calibration examples. Weights that the data never reaches stay dense."""
    traced_examples = splits.calibration[: min(_MAX_TRACED_EXAMPLES, task.batch_size)]
    with placement.enable_offloading(model):
        batch = task.create_batches(model, traced_examples)[0]
    graph = capture_graph(model, ((), move_to_device(batch, get_device(model))))
    selection = Selection.from_arguments(model, pattern, arguments.include, arguments.exclude)
    weight_names = get_sparse_names(resolve_plan(model, selection, analyze_weights(model, graph)))
    used_names = {matmul.name for matmul in find_matmuls(graph)}
    if unused_names := [name for name in weight_names if name not in used_names and "expert" not in name]:
        notes.append(f"{len(unused_names)} weights stay dense, as the data does not reach them: {unused_names[0]}, ...")
        exclude = [*(arguments.exclude or ()), *map(glob.escape, unused_names)]
        selection = Selection.from_arguments(model, pattern, arguments.include, exclude)
    # Padding inflates the traced token count, so the example count is corrected by the unpadded fraction.
    mask = batch.get("attention_mask")
    unpadded_fraction = float(mask.float().mean()) if mask is not None else 1.0
    traced_count = len(task.group_by_length(traced_examples)[0]) / unpadded_fraction
    required_count = estimate_example_count(graph, weight_names, traced_count) * (
        1 if pattern else _AUTO_EXAMPLE_FACTOR
    )
    examples = splits.get_calibration_examples(task, arguments.samples or required_count)
    if not arguments.samples and len(examples) < required_count:
        notes.append(f"the widest layers need {required_count} calibration examples, got {len(examples)}")
    return selection, examples


def create_batches(task: Task, model: Any, examples: list[Example]) -> list[Batch]:
    """Return the batches of ``examples``, under a progress bar."""
    with show_progress("preprocessing") as progress:
        return task.create_batches(model, examples, progress)


def create_distillation_batches(
    task: Task, model: Any, splits: DataSplits, calibration_count: int, distill_steps: int
) -> list[Batch]:
    """Return shuffled batches for ``distill_steps``. Given enough data, they skip the first ``calibration_count``."""
    if not distill_steps:
        return []
    required_count = (distill_steps + 32) * max(task.batch_size, MIN_ROWS_PER_STEP if task.modality else 1)
    examples = splits.get_calibration_examples(task, calibration_count + required_count)
    if len(examples) > 4 * calibration_count:
        examples = examples[calibration_count:]
    batches = create_batches(task, model, examples)
    random.Random(0).shuffle(batches)
    return batches
