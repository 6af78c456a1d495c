"""The contract for every architecture: `sparsify`, a short run and `finalize` give an exactly 2:4 model."""

import copy
import json
import pickle
import warnings

import pytest
import torch

import astra_fx
from astra_fx.model.plan import get_plan
from astra_fx.runtime.search import Search
from astra_fx.sparsity.scopes import MAX_PRUNED_NORM_RATIO
from tests import models, utils

# The weights that stay dense, and the sparse weights whose reduction dimension is not 1.
DENSE_REASONS = {
    "llama": {"model.embed_tokens.weight": "embedding", "lm_head.weight": "output head"},
    "qwen3": {"model.embed_tokens.weight": "tied"},
    "moe": {"embed_tokens": "embedding", "lm_head": "output head", "mlp.gate.weight": "router"},
    "gpt2": {"wte": "tied", "wpe": "embedding"},
    "bert": {"_embeddings": "embedding", "classifier": "output head"},
    "t5": {"shared": "tied", "relative_attention_bias": "embedding"},
    "vit": {"position_embeddings": "no matmul", "projection": "3 inputs", "classifier": "output head"},
    "resnet": {"embedder": "3 inputs", "classifier": "output head"},
    "whisper": {"embed_positions": "embedding", "embed_tokens": "tied"},
    "encoder": {},
    "bare": {"last": "output head"},
    "branching": {"head": "output head", "untaken": "no optimizer ever updated it"},
}
REDUCE_DIMS = {"c_attn": 0, "c_proj": 0, "c_fc": 0, "experts": 2, "second": 0}


def train_model(model, inputs, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    target = torch.randn_like(utils.compute_output(model, inputs))
    for _ in range(steps):
        optimizer.zero_grad()
        (utils.compute_output(model, inputs) - target).square().mean().backward()
        optimizer.step()


def check_weights(name, model):
    rows = astra_fx.report(model).rows
    assert {row.name for row in rows} == {n for n, p in model.named_parameters() if sum(s > 1 for s in p.shape) > 1}
    for row in rows:
        reasons = [reason for part, reason in DENSE_REASONS[name].items() if part in row.name]
        if reasons:
            assert reasons[0] in row.skipped, row
        else:
            axis = next((axis for part, axis in REDUCE_DIMS.items() if part in row.name), 1)
            assert row.pattern == "2:4", row
            assert row.sparsity >= 0.5, row
            assert utils.is_2_4(model.get_parameter(row.name), axis), row


@pytest.mark.parametrize("name", models.MODEL_NAMES)
def test_sparsify_trains_to_exact_2_4(name, tmp_path, monkeypatch):
    model, inputs = models.create_model(name)
    model_class = type(model)
    keys = list(model.state_dict())
    classes = [type(module) for module in model.modules()]
    before = utils.compute_output(copy.deepcopy(model).eval(), inputs)

    assert astra_fx.sparsify(model, steps=30) is model
    assert type(model) is model_class
    assert list(model.state_dict()) == keys
    torch.testing.assert_close(utils.compute_output(model.eval(), inputs), before, rtol=0, atol=0)
    assert astra_fx.report(model).trace == "traced"

    pruned_norm_ratios, freeze_masks = [], Search.freeze_masks
    monkeypatch.setattr(
        Search,
        "freeze_masks",
        lambda search, masks: (
            pruned_norm_ratios.append(search.weights.compute_pruned_norm_ratio(masks)),
            freeze_masks(search, masks),
        ),
    )
    train_model(model.train(), inputs, 30)
    assert max(pruned_norm_ratios) <= MAX_PRUNED_NORM_RATIO  # The searches converged before their deadline.
    trained = utils.compute_output(model.eval(), inputs)
    torch.testing.assert_close(utils.compute_output(pickle.loads(pickle.dumps(model)), inputs), trained, rtol=0, atol=0)
    if name in ("llama", "qwen3", "moe", "gpt2", "t5"):
        assert model.generate(inputs["input_ids"], min_new_tokens=3, max_new_tokens=3, pad_token_id=0).shape[1] >= 4

    with warnings.catch_warnings(record=True) as warning_records:
        warnings.simplefilter("always")
        astra_fx.finalize(model)
    assert len(warning_records) == (name == "branching")
    assert [type(module) for module in model.modules()] == classes
    assert b"astra_fx" not in pickle.dumps(model)
    torch.testing.assert_close(utils.compute_output(model, inputs), trained, rtol=0, atol=0)
    assert astra_fx.verify(model)
    check_weights(name, model)
    json.dumps(astra_fx.report(model).to_dict(), allow_nan=False)

    if hasattr(model, "save_pretrained"):
        model.save_pretrained(tmp_path)
        assert astra_fx.verify(tmp_path)
        reloaded = model_class.from_pretrained(tmp_path).eval()
        torch.testing.assert_close(utils.compute_output(reloaded, inputs), trained)
        assert astra_fx.verify(reloaded).sparse == astra_fx.verify(model).sparse


@pytest.mark.parametrize("name", [name for name in models.MODEL_NAMES if name != "bare"])
def test_rule_based_plan_matches_traced_plan(name):
    (untraced, _), (traced, inputs) = models.create_model(name), models.create_model(name)
    astra_fx.sparsify(untraced)
    astra_fx.sparsify(traced, example_inputs=inputs)
    layouts = [
        {name: weight_plan.layout for name, weight_plan in get_plan(model).items()} for model in (untraced, traced)
    ]
    assert layouts[0] == layouts[1]
