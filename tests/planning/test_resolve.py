"""Tests of plan resolution across successive calls."""

import inspect

import pytest
import torch

import astra_fx
from tests import models

BATCHES = [models.create_batch()[0]]


def get_planned_patterns(model):
    return {row.name: row.pattern for row in astra_fx.report(model).rows if row.pattern}


def test_pattern_defaults_to_none_and_reuses_existing_plan():
    for name in ("sparsify", "prune", "verify", "save", "accelerate", "export_onnx"):
        assert inspect.signature(getattr(astra_fx, name)).parameters["pattern"].default is None
    model = models.create_mlp()
    astra_fx.prune(model, BATCHES, exclude="2")
    assert get_planned_patterns(astra_fx.sparsify(model, None)) == {"0.weight": "2:4"}


@pytest.mark.parametrize("pattern", ["2:4", "75%/global"])
@pytest.mark.parametrize("function_names", ["prune prune", "sparsify prune", "prune sparsify", "sparsify sparsify"])
def test_merge_plans_combines_successive_calls(function_names, pattern):
    model = models.create_mlp()
    for function_name, layer in zip(function_names.split(), "02", strict=True):
        getattr(astra_fx, function_name)(model, *[BATCHES] * (function_name == "prune"), pattern, include=layer)
    if function_names.endswith("sparsify"):
        models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), 200)
    assert astra_fx.verify(model).sparse == dict.fromkeys(["0.weight", "2.weight"], pattern)
    assert astra_fx.verify(model)


def test_exclude_removes_weight_unless_already_pruned():
    assert list(get_planned_patterns(astra_fx.sparsify(astra_fx.sparsify(models.create_mlp()), exclude="2"))) == [
        "0.weight"
    ]
    model = models.create_mlp()
    astra_fx.prune(model, BATCHES)
    astra_fx.prune(model, BATCHES, exclude="2")
    assert len(get_planned_patterns(model)) == 2


def test_prune_completes_plan_from_sparsify():
    model, inputs = models.create_model("bare")
    astra_fx.prune(astra_fx.sparsify(model), [inputs])
    assert set(astra_fx.verify(model).sparse) == {"first", "second"}
