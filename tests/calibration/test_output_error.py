"""Tests of the error metrics on outputs with masked entries."""

import math

import pytest
import torch

from astra_fx.calibration.output_error import OutputComparison, compute_output_error
from tests import models, utils

MASK_VALUES = [-1e4, -1e9, torch.finfo(torch.float32).min, -math.inf]


def append_class(logits, value):
    return torch.cat([logits, torch.full((len(logits), 1), value)], 1)


@pytest.mark.parametrize("mask_value", MASK_VALUES)
def test_output_error_ignores_masked_entries(mask_value):
    actual, expected = models.create_batch(0)[0], models.create_batch(1)[0]
    masked = append_class(actual, mask_value), append_class(expected, mask_value)
    assert compute_output_error(*masked) == pytest.approx(utils.compute_relative_error(actual, expected))
    for is_logits in (False, True):
        torch.testing.assert_close(
            OutputComparison(*masked, is_logits).compute_losses(),
            OutputComparison(actual, expected, is_logits).compute_losses(),
        )


def test_output_error_includes_large_unmasked_values():
    for expected in (1e6 * models.create_batch()[0], models.create_batch()[0] - 1e6):
        actual = expected.where(expected > 0, 1.5 * expected)
        assert compute_output_error(actual, expected) == pytest.approx(utils.compute_relative_error(actual, expected))


def test_output_error_detects_missing_mask_and_new_nan():
    logits = models.create_batch()[0]
    assert compute_output_error(append_class(logits, 3.0), append_class(logits, -1e9)) > 0.5
    assert compute_output_error(append_class(logits, math.nan), append_class(logits, -math.inf)) == math.inf
    assert compute_output_error(append_class(logits, math.nan), append_class(logits, math.nan)) == 0


def test_fully_masked_row_has_zero_loss_and_gradient():
    actual, expected = models.create_batch(0)[0], models.create_batch(1)[0]
    actual[0] = expected[0] = -math.inf
    comparison = OutputComparison(actual.requires_grad_(), expected, is_logits=True)
    comparison.compute_surrogate_loss().backward()
    assert comparison.compute_losses()[0] == 0
    assert not actual.grad[0].any()
