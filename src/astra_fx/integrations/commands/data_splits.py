"""Disjoint test, validation and calibration splits, so that no reported metric uses an example that pruning used."""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
from dataclasses import dataclass

from astra_fx.integrations.tasks.base import Example, Task
from astra_fx.integrations.tasks.causal_lm import CausalLM
from astra_fx.integrations.tasks.images import ImageClassification, ImageFeatureExtraction
from astra_fx.integrations.tasks.text_classification import Classification

_MAX_CROPS_PER_IMAGE = 8
"""Including the full image. Crops are used only if there are fewer images than calibration requires."""
_MIN_SPLIT_SIZE = 4


@dataclass(frozen=True)
class DataSplits:
    """No input occurs in more than one split."""

    test: list[Example]
    validation: list[Example]
    """For selecting the layers that stay dense under ``--max-drop``."""
    calibration: list[Example]
    """For calibration and distillation, in random order."""

    @classmethod
    def from_examples(
        cls, task: Task, examples: list[Example], test_examples: list[Example] | None, *, has_validation: bool
    ) -> DataSplits:
        """Deduplicate and split ``examples``. The test split is ``test_examples`` if they are passed."""
        test_inputs = {example.inputs for example in test_examples or ()}
        pool = list({example.inputs: example for example in examples if example.inputs not in test_inputs}.values())
        if not pool:
            raise ValueError("every example of --data is also in --eval-data, so none is left for calibration")
        random.Random(0).shuffle(pool)
        split_size = min(task.max_eval_examples, max(len(pool) // 5, isinstance(task, CausalLM) and len(pool) > 1))
        validation_size = split_size if has_validation else 0
        if validation_size == task.max_eval_examples and isinstance(task, Classification):
            validation_size = min(2 * validation_size, len(pool) // 3)  # Accuracy is the noisiest metric.
        test, pool = (test_examples, pool) if test_examples else (pool[:split_size], pool[split_size:])
        return cls(test, pool[:validation_size], pool[validation_size:])

    def check_sizes(self, task: Task, max_drop: float) -> None:
        """Raise ValueError if a held-out split is so small that one misclassified example exceeds ``max_drop``."""
        min_size = _MIN_SPLIT_SIZE
        if isinstance(task, Classification):
            min_size = max(min_size, math.ceil(100 / max(max_drop, 100 / task.max_eval_examples)))
        if min(len(self.validation), len(self.test)) < min_size:
            raise ValueError(
                f"--max-drop {max_drop:g} requires at least {min_size} validation and test examples each, got "
                f"{len(self.validation)} and {len(self.test)}. Each split is a fifth of the distinct examples in --data"
            )

    def get_calibration_examples(self, task: Task, max_count: int) -> list[Example]:
        """Return the first ``max_count`` calibration examples. Crops are appended if there are too few images."""
        crop_count = _MAX_CROPS_PER_IMAGE if isinstance(task, ImageClassification | ImageFeatureExtraction) else 1
        examples = (_crop_example(example, index) for index in range(crop_count) for example in self.calibration)
        return list(itertools.islice(examples, max_count))


def _crop_example(example: Example, crop_index: int) -> Example:
    if not crop_index:
        return example
    return example._replace(inputs=(dataclasses.replace(example.inputs[0], crop_index=crop_index),))
