"""Verifying an in-memory model."""

import contextlib
import copy

import pytest
import torch

import astra_fx
from tests import models, utils


def test_verify_reports_the_weight_and_position_of_a_violation():
    model = utils.prune_by_magnitude_(models.create_mlp(), "0.weight", "2.weight")
    model[2].weight.data[5, 8:12] = 1
    assert "2.weight is not 2:4: the scope at [5, 8] keeps 4" in str(astra_fx.verify(model))


def test_verify_fails_for_zeros_along_the_wrong_axis():
    model = utils.prune_by_magnitude_(models.create_mlp(), "2.weight")
    model[2].weight.data = model[2].weight.data.T.contiguous()
    assert not astra_fx.verify(model)


def test_verify_uses_the_planned_pattern_of_each_weight():
    model = astra_fx.sparsify(models.create_mlp(), {"0": "1:4", "2": "3:4"}, steps=20)
    assert set(astra_fx.verify(model).failures) == {"0.weight", "2.weight"}
    models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), 20)
    assert astra_fx.verify(model).sparse == {"0.weight": "1:4", "2.weight": "3:4"}
    assert set(astra_fx.verify(model, "2:4").failures) == {"2.weight"}


@pytest.mark.parametrize(("sparsity", "is_sparse"), [(0.1, False), (0.24, False), (0.26, True)])
def test_public_functions_share_the_sparsity_detection_threshold(sparsity, is_sparse):
    model = utils.prune_by_magnitude_(models.create_mlp(), "0.weight")
    model[2].weight.data.view(-1)[: int(sparsity * 1024)] = 0
    assert ("2.weight" in astra_fx.verify(model).failures) == is_sparse
    for function in (astra_fx.accelerate, lambda model: astra_fx.sparsify(model, method="fixed")):
        with pytest.raises(ValueError, match=r"2\.weight is not 2:4") if is_sparse else contextlib.nullcontext():
            function(copy.deepcopy(model))
