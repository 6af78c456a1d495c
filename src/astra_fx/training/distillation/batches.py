"""Splits the data into training and validation batches, and groups small batches into optimizer steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from astra_fx._utils.math import ceil_div
from astra_fx._utils.model_calls import CallArgs, collect_tensors
from astra_fx.calibration.batches import read_calls, read_next_calls, select_evenly, to_batch_iterable
from astra_fx.model.process_group import RankGroup
from astra_fx.oneshot.masked_adam import iter_shuffled_indices
from astra_fx.training.distillation.loss import DistillationLoss

MIN_ROWS_PER_STEP = 4
"""A step accumulates batches until it has this many output rows. One classified image or sentence is one row."""
_MIN_VALIDATION_ROWS = 128
_VALIDATION_BATCH_RANGE = (4, 16)
"""The validation batch count is ``steps // 4`` clamped to this range, or more to reach `_MIN_VALIDATION_ROWS`."""


@dataclass(frozen=True)
class DistillationBatches:
    """The training calls, keyed by their index in ``data``, and the validation calls."""

    training_calls: dict[int, CallArgs]
    validation_calls: list[CallArgs]
    batches_per_step: int
    is_stackable: bool

    @classmethod
    def from_data(
        cls, loss: DistillationLoss, data: Any, steps: int, ranks: RankGroup, *, with_validation: bool
    ) -> DistillationBatches:
        """Read only as many batches as ``steps`` needs. Every rank gets the same counts, as FSDP2 requires."""
        batch_iterator = iter(to_batch_iterable(data))
        calls = read_calls(loss.student, batch_iterator, loss.forward, limit=1)
        row_count = max(1, min(ranks.all_gather_object(loss.inspect_outputs(calls[0]))))
        batches_per_step, validation_count = ceil_div(MIN_ROWS_PER_STEP, row_count), 0
        if with_validation:
            min_count, max_count = _VALIDATION_BATCH_RANGE
            validation_count = max(
                ceil_div(_MIN_VALIDATION_ROWS, row_count), min(max_count, max(min_count, steps // 4))
            )
        batch_indices = range(1, steps * batches_per_step + validation_count)
        calls += read_next_calls(loss.student, batch_iterator, loss.forward, batch_indices)
        if with_validation:
            calls = _drop_repeated_calls(calls)
        call_count = min(ranks.all_gather_object(len(calls)))
        if with_validation and call_count == 1:
            if ranks.is_set_on_any_rank(_count_examples(calls[0]) < 2):
                raise ValueError(
                    "distill validates on held-out examples, but data is one batch that cannot be split: pass at least "
                    "two different batches, or one whose tensors all have the same first dimension, of 2 or more"
                )
            calls, call_count, validation_indices = _split_examples(calls[0]), 2, {1}
        else:
            validation_indices = set(select_evenly(range(call_count), min(validation_count, ceil_div(call_count, 5))))
        training_calls = {index: calls[index] for index in range(call_count) if index not in validation_indices}
        validation_calls = [calls[index] for index in sorted(validation_indices)]
        is_stackable = not (loss.forward or ranks.is_sharded)
        return cls(training_calls, validation_calls, min(batches_per_step, len(training_calls)), is_stackable)

    def iterate_steps(self) -> Iterator[tuple[str, list[CallArgs]]]:
        """Yield each step's batch indices, formatted for error messages, and its calls. The iterator is infinite."""
        indices, order = list(self.training_calls), iter_shuffled_indices(len(self.training_calls))
        while True:
            step_indices = [indices[next(order)] for _ in range(self.batches_per_step)]
            calls = [self.training_calls[index] for index in step_indices]
            yield " or ".join(map(str, step_indices)), _stack_calls(calls) if self.is_stackable else calls


def _drop_repeated_calls(calls: list[CallArgs]) -> list[CallArgs]:
    """Deduplicate ``calls`` by identity. In ``[batch] * 10``, a validation batch would also be a training batch."""
    return list({tuple(map(id, tree_leaves(call))): call for call in calls}.values())


def _count_examples(call: CallArgs) -> int:
    """Return the common first dimension of the tensors, or 0 if they differ or other values may contain examples."""
    leaves = tree_leaves(call, is_leaf=lambda value: isinstance(value, list) and not collect_tensors(value))
    sizes = {len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()}
    is_splittable = all(isinstance(leaf, Tensor | int | float | None) for leaf in leaves)
    return sizes.pop() if is_splittable and len(sizes) == 1 else 0


def _split_examples(call: CallArgs) -> list[CallArgs]:
    """Split ``call`` into a training call and a validation call, which gets every fifth example."""
    is_validation = torch.arange(_count_examples(call)) % 5 == 0

    def select_examples(mask: Tensor) -> CallArgs:
        return tree_map_only(Tensor, lambda tensor: tensor[mask] if tensor.dim() else tensor, call)

    return [select_examples(~is_validation), select_examples(is_validation)]


def _stack_calls(calls: list[CallArgs]) -> list[CallArgs]:
    """Concatenate ``calls`` into one if each contains only single-example tensors, with matching shapes."""
    leaf_lists, specs = zip(*map(tree_flatten, calls), strict=True)
    is_single_example = all(
        isinstance(leaf, Tensor) and leaf.dim() > 1 and len(leaf) == 1 for leaves in leaf_lists for leaf in leaves
    )
    if not is_single_example or any(
        spec != specs[0] or [leaf.shape for leaf in leaves] != [leaf.shape for leaf in leaf_lists[0]]
        for leaves, spec in zip(leaf_lists, specs, strict=True)
    ):
        return calls
    return [specs[0].unflatten([torch.cat(tensors) for tensors in zip(*leaf_lists, strict=True)])]
