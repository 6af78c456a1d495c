"""Tests of ``prune(rotate=...)``."""

import copy

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.oneshot.solvers.admm import AdmmSolver
from tests import models, utils


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "vit", "whisper", "encoder", "moe"])
def test_rotate_reduces_error_for_every_architecture(name):
    dense, data = models.create_model(name)[0].eval(), models.create_batches(name)
    unrotated, model = copy.deepcopy(dense), copy.deepcopy(dense)
    astra_fx.prune(unrotated, data, tune=0)
    report = astra_fx.prune(model, data, rotate=8, tune=0)
    assert astra_fx.verify(model)
    assert len(astra_fx.verify(model).sparse) == len(astra_fx.verify(unrotated).sparse)
    assert {row.rotation for row in report.rows} == {None, 8}
    assert utils.compute_squared_error(model, dense, data) < (
        1 if name in ("moe", "vit") else 0.9
    ) * utils.compute_squared_error(unrotated, dense, data)


@pytest.mark.parametrize("pattern", ["2:4", "1:4", "4:8", "4:16", "8:32"])
def test_rotate_reduces_error_for_every_n_m_pattern(pattern):
    dense, x = nn.Linear(64, 256), models.create_correlated_inputs(2048, 64)
    errors = [astra_fx.prune(copy.deepcopy(dense), [x], pattern, rotate=size).rows[0].error for size in (None, 32)]
    assert errors[1] < 0.75 * errors[0]


def test_learn_transform_beats_orthogonal_transform(monkeypatch):
    def compute_error():
        torch.manual_seed(0)
        return astra_fx.prune(nn.Linear(64, 128), [torch.randn(2048, 64)], rotate=32).rows[0].error

    unconstrained_error = compute_error()
    monkeypatch.setattr("astra_fx.oneshot.solvers.rotation.INDEPENDENCE", 20.0)
    assert unconstrained_error < 0.9 * compute_error()


def test_rotate_shares_transform_between_layers_with_same_input():
    model, _ = models.create_rotated_model()
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    assert attention.q_proj.transform is attention.k_proj.transform is attention.v_proj.transform
    assert mlp.up_proj.transform is mlp.gate_proj.transform is not mlp.down_proj.transform
    assert astra_fx.report(model).summary["rotations"]["weights"] == 2 * (32 + 32 + 32 + 64) * 8
    assert "Rotations add 2,560 weights" in str(astra_fx.report(model))


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_rotate_preserves_basis_of_every_layer(name, monkeypatch):
    dense, inputs = models.create_model(name)
    model = copy.deepcopy(models.randomize_biases(dense))
    monkeypatch.setattr(AdmmSolver, "__call__", lambda _, problem: problem.weight)  # So that only the rotation applies.
    astra_fx.prune(model, [inputs], rotate=8, tune=0)
    with pytest.warns(UserWarning, match="which are dense"):
        state = model.state_dict()
    torch.testing.assert_close(state, dense.state_dict(), atol=1e-4, rtol=1e-3)


def test_tune_updates_transforms():
    data, transforms = models.create_batches("llama", 8), []
    for tune in (0, 2):
        model, _ = models.create_model("llama", num_hidden_layers=1, initializer_range=0.2)
        astra_fx.prune(model, data, rotate=8, tune=tune)
        transforms.append(model.model.layers[0].mlp.up_proj.transform)
    assert 0 < utils.compute_relative_error(*transforms) < 0.5
    assert transforms[1].requires_grad


def test_rotate_reduces_block_size_and_reports_skipped_layers():
    model = nn.Sequential(nn.Linear(24, 128), nn.ReLU(), nn.Linear(128, 8), nn.ReLU(), nn.Linear(8, 2))
    report = astra_fx.prune(model, [torch.randn(64, 24)], rotate=16)
    assert report["0.core.weight"].rotation == 12
    assert "not rotated" in "".join(report["2.weight"].notes)


@pytest.mark.parametrize(
    ("options", "message"), [({"pattern": "50%", "rotate": 8}, "not N:M"), ({"rotate": 0}, "such as 64")]
)
def test_rotate_rejects_invalid_pattern_or_block_size(options, message):
    model = models.create_mlp()
    with pytest.raises(ValueError, match=message):
        astra_fx.prune(model, [models.create_correlated_inputs()], **options)
    assert utils.has_same_state(model, models.create_mlp())


@pytest.mark.parametrize("case", ["few rows", "dead", "rank one", "zero", "fp16"])
def test_rotate_bounds_error_for_degenerate_layers(case):
    dense, x = nn.Linear(16, 64), models.create_correlated_inputs(3 if case == "few rows" else 256)
    if case == "dead":
        x[:, 2:9] = 0
    if case in ("rank one", "zero"):
        dense.weight.data = torch.outer(torch.randn(64), torch.randn(16)) * (case != "zero") + (
            case == "zero"
        ) * torch.eye(64, 16)
    if case == "fp16":
        dense, x = dense.half(), (x * 1e3).half()
    astra_fx.prune(model := copy.deepcopy(dense), [x], rotate=16)
    assert astra_fx.verify(model)
    assert utils.compute_relative_error(model(x), dense(x)) < 0.3


@pytest.mark.parametrize("journal", [False, True])
def test_rotate_restores_interrupted_target_and_resumes(journal, tmp_path):
    (model, inputs), (uninterrupted, _) = models.create_model("bert"), models.create_model("bert")
    options, second_layer = {"rotate": 8, "journal": tmp_path if journal else None}, model.bert.encoder.layer[1]

    def raise_interrupt(layer, *_):
        if hasattr(layer, "core"):
            raise KeyboardInterrupt

    with second_layer.intermediate.dense.register_forward_hook(raise_interrupt), pytest.raises(KeyboardInterrupt):
        astra_fx.prune(model, [inputs], **options)
    assert utils.has_same_state(second_layer, uninterrupted.bert.encoder.layer[1])
    model = models.create_model("bert")[0] if journal else model
    astra_fx.prune(model, [inputs], **options)
    astra_fx.prune(uninterrupted, [inputs], rotate=8)
    assert astra_fx.verify(model).sparse == astra_fx.verify(uninterrupted).sparse
    assert utils.has_same_state(model, uninterrupted) == journal
