from types import SimpleNamespace

import pytest

from astra_fx.integrations.commands.data_splits import DataSplits
from astra_fx.integrations.tasks.base import Example
from astra_fx.integrations.tasks.text_classification import Classification


@pytest.mark.parametrize("test_examples", [None, [Example((str(index),)) for index in range(10)]])
def test_splits_are_disjoint_with_duplicate_inputs(test_examples):
    examples = [Example((str(index % 100),), location=str(index)) for index in range(300)]
    splits = DataSplits.from_examples(
        SimpleNamespace(max_eval_examples=50), examples, test_examples, has_validation=True
    )
    inputs = [example.inputs for split in (splits.test, splits.validation, splits.calibration) for example in split]
    assert len(inputs) == len(set(inputs)) == 100
    assert splits.validation


@pytest.mark.parametrize(("example_count", "expected_size"), [(1000, 200), (5400, 1800), (9000, 2000)])
def test_classifier_gets_larger_validation_split_from_ample_data(example_count, expected_size):
    examples = [Example((str(index),)) for index in range(example_count)]
    splits = DataSplits.from_examples(object.__new__(Classification), examples, None, has_validation=True)
    assert (len(splits.validation), len(splits.test)) == (expected_size, min(1000, example_count // 5))
