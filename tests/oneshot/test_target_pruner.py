"""Ablation tests: each component of ASTRA's one-shot objective reduces the error."""

import copy

import torch
from torch import nn

import astra_fx
from astra_fx.oneshot import block_reconstruction, target_pruner
from astra_fx.oneshot.solvers.admm import AdmmSolver
from tests import models, utils


def compute_pruning_error(name="llama", config_overrides=None, **options):
    dense = models.create_model(name, **config_overrides or {"initializer_range": 0.2})[0].eval()
    data = models.create_batches(name, 16)
    astra_fx.prune(model := copy.deepcopy(dense), data, **options)
    return utils.compute_squared_error(model, dense, data)


def test_tune_reduces_output_error():
    assert compute_pruning_error(include="*.mlp.*") < 0.97 * compute_pruning_error(include="*.mlp.*", tune=0)


def test_tune_is_reverted_when_loss_increases(monkeypatch):
    monkeypatch.setattr(block_reconstruction, "LINEAR_LEARNING_RATE", 10.0)
    assert compute_pruning_error() == compute_pruning_error(tune=0)


def test_sensitivities_reduce_attention_error(monkeypatch):
    qkv_selectors = ["*.q_proj", "*.k_proj", "*.v_proj"]
    weighted_error = compute_pruning_error(include=qkv_selectors)
    monkeypatch.setattr(target_pruner, "compute_output_sensitivities", lambda *_: {})
    assert weighted_error < 0.97 * compute_pruning_error(include=qkv_selectors)


def test_later_stage_hessian_uses_pruned_inputs(monkeypatch):
    model, inputs = models.create_model("llama", num_hidden_layers=1)
    down_proj, hessians, layer_inputs = model.model.layers[0].mlp.down_proj, [], []
    solve = AdmmSolver.__call__
    monkeypatch.setattr(
        AdmmSolver, "__call__", lambda solver, problem: hessians.append(problem.hessian) or solve(solver, problem)
    )
    astra_fx.prune(model, [inputs], correction=0, tune=0)
    down_proj.register_forward_pre_hook(lambda _, args: layer_inputs.append(args[0].detach().flatten(0, 1)))
    model(**inputs)
    torch.testing.assert_close(
        hessians[-1][0], layer_inputs[0].T @ layer_inputs[0] / len(layer_inputs[0]), rtol=1e-3, atol=1e-9
    )


def test_correction_reduces_residual_stream_error(monkeypatch):
    corrected_error = compute_pruning_error(tune=0)
    monkeypatch.setattr("astra_fx.passes.partition.find_residual_adds", lambda *_: {})
    assert corrected_error < 0.97 * compute_pruning_error(tune=0)


def test_correction_compensates_input_drift():
    dense, x = (
        nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4)),
        models.create_correlated_inputs(2048),
    )
    errors = []
    for correction in (0.0, 1.0):
        astra_fx.prune(model := copy.deepcopy(dense), [x], {"0": "1:4", "1": "3:4"}, correction=correction, tune=0)
        errors.append(utils.compute_squared_error(model[:2], dense[:2], [{"input": x}]))
    assert errors[1] < 0.9 * errors[0]


def test_damping_reduces_held_out_error_with_few_rows(monkeypatch):
    def compute_held_out_error():
        torch.manual_seed(0)
        dense = nn.Linear(64, 64)
        astra_fx.prune(model := copy.deepcopy(dense), [torch.randn(40, 64)])
        return utils.compute_squared_error(model, dense, [{"input": torch.randn(1000, 64)}])

    damped_error = compute_held_out_error()
    monkeypatch.setattr("astra_fx.calibration.hessian.DAMPING_ROWS", 0.0)
    assert damped_error < 0.8 * compute_held_out_error()


@torch.no_grad()
def test_convolution_keeps_its_response_to_classes_that_calibration_lacks(monkeypatch):
    dense = nn.Conv2d(128, 32, 1, bias=False)
    classes = torch.eye(32).repeat(4, 1)
    x = classes @ dense.weight.flatten(1) + 0.02 * torch.randn(128, 128)
    is_seen = classes[:, :16].any(1)

    def compute_unseen_error():
        astra_fx.prune(model := copy.deepcopy(dense), [x[is_seen, :, None, None]])
        return utils.compute_squared_error(model, dense, [{"input": x[~is_seen, :, None, None]}])

    error = compute_unseen_error()
    monkeypatch.setattr("astra_fx.oneshot.solvers.problem._WEIGHT_PRIOR_RATIO", 0.0)
    assert error < 0.5 * compute_unseen_error()


def test_allocate_budgets_favors_sensitive_layer():
    model = models.create_mlp(in_features=32)
    model[0].weight.data[:, 4:] *= 0.01
    report = astra_fx.prune(model, [torch.randn(256, 32)], "50%/global")
    assert report["0.weight"].sparsity > 0.8
    assert report["2.weight"].sparsity < 0.2
