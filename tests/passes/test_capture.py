import copy
import random

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.passes.capture import capture_graph
from astra_fx.passes.matmuls import find_matmuls
from tests import models, utils


def test_capture_graph_traces_a_data_dependent_branch():
    model, inputs = models.create_model("branching")
    assert [use.name for use in find_matmuls(capture_graph(model, ((), inputs)))] == ["taken.weight", "head.weight"]


def test_capture_graph_preserves_the_model_inputs_and_rng_state():
    class StatefulModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = models.create_convnet()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return self.body(x.mul_(2) + torch.rand(1) + random.random())

    model, x = StatefulModel(), torch.ones(2, 3, 8, 8)
    before, states = copy.deepcopy(model), (torch.get_rng_state(), random.getstate())
    capture_graph(model, ((x,), {}))
    assert utils.has_same_state(model, before)
    assert all(module.training for module in model.modules())
    assert (x == 1).all()
    assert torch.get_rng_state().equal(states[0])
    assert random.getstate() == states[1]


def test_lazy_trace_appends_to_the_kv_cache_once():
    from transformers import DynamicCache

    model, inputs = models.create_model("llama")
    cache = DynamicCache()
    astra_fx.sparsify(model)(**inputs, past_key_values=cache, use_cache=True)
    assert cache.get_seq_length() == 12
    assert astra_fx.report(model).trace == "traced"


def test_lazy_trace_preserves_gradients_under_autocast():
    model = astra_fx.sparsify(models.create_mlp())
    with torch.autocast("cpu", torch.bfloat16):
        model(models.create_batch()[0]).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert astra_fx.report(model).trace == "traced"


def test_sparsify_warns_and_keeps_the_rule_based_plan_if_tracing_fails():
    class TrainingOnly(nn.Sequential):
        def forward(self, x):
            if not self.training:
                raise RuntimeError("no eval")
            return super().forward(x)

    model = astra_fx.sparsify(TrainingOnly(*models.create_mlp()), steps=20)
    with pytest.warns(UserWarning, match="no eval"):
        models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), 20)
    assert astra_fx.verify(model)
    assert "trace failed" in str(astra_fx.report(model))
