"""Tests of `prune` across architectures, methods, patterns and degenerate data."""

import copy
import pickle

import pytest
import torch
from torch import nn

import astra_fx
from tests import models, utils


@pytest.mark.parametrize("name", models.MODEL_NAMES)
def test_prune_has_lower_error_than_magnitude(name):
    dense, data = models.create_model(name)[0].eval(), models.create_batches(name)
    pruned, baseline = copy.deepcopy(dense), copy.deepcopy(dense)
    report = astra_fx.prune(pruned, data)
    astra_fx.prune(baseline, data, method="magnitude")
    assert astra_fx.verify(pruned)
    assert b"astra_fx" not in pickle.dumps(pruned)
    # With one layer on white noise, magnitude is nearly optimal.
    assert utils.compute_squared_error(pruned, dense, data) < (
        1 if name == "branching" else 0.9
    ) * utils.compute_squared_error(baseline, dense, data)
    assert [row.name for row in report.rows if any("no data" in note for note in row.notes)] == ["untaken.weight"] * (
        name == "branching"
    )


@pytest.mark.parametrize("method", ["astra", "magnitude", "wanda", "sparsegpt"])
@pytest.mark.parametrize("pattern", ["1:4", "60%", "60%/row", "60%/global", "50%/4x4", "50%/channel"])
def test_prune_supports_every_method_and_pattern(method, pattern):
    model = models.create_convnet()
    report = astra_fx.prune(model, [torch.randn(8, 3, 8, 8)], pattern, method=method, exclude="0")
    sparsity = (report["3.weight"].sparsity * 9216 + report["6.weight"].sparsity * 2048) / 11264
    assert astra_fx.verify(model)
    assert sparsity == pytest.approx(1 - astra_fx.Pattern.parse(pattern).density, abs=0.02)


def test_prune_shares_support_between_coupled_scopes():
    sparsekit = pytest.importorskip("sparsekit")
    model = models.create_mlp()
    scopes = [
        sparsekit.ScopeSpec(sparsekit.BlockSpec(sparsekit.View.from_existing(model[i].weight), (1, 1)), (1, -1))
        for i in (0, 2)
    ]
    astra_fx.prune(
        model, [models.create_correlated_inputs()], astra_fx.Keep(sparsekit.ScopeCoupling(scopes, [(0, 1), (0, 1)]), 20)
    )
    assert ((model[0].weight != 0).sum(1) + (model[2].weight != 0).sum(1) == 20).all()


def test_correction_reduces_output_error():
    dense = models.create_model("llama", initializer_range=0.2, num_hidden_layers=4)[0].eval()
    data = models.create_batches("llama", 16)
    errors = []
    for correction in (0.0, 0.5):
        astra_fx.prune(model := copy.deepcopy(dense), data, correction=correction)
        errors.append(utils.compute_squared_error(model, dense, data))
    assert errors[1] < 0.95 * errors[0]


def test_prune_call_count_is_independent_of_depth():
    def count_max_calls(depth):
        model, calls = models.create_model("llama", num_hidden_layers=depth)[0], []
        for layer in model.model.layers:
            layer.input_layernorm.register_forward_hook(lambda module, *_: calls.append(module))
        astra_fx.prune(model, models.create_batches("llama", 2))
        return max(map(calls.count, calls))

    assert count_max_calls(2) == count_max_calls(5)


@pytest.mark.parametrize("case", ["few rows", "duplicates", "dead", "fp16"])
def test_prune_gives_finite_weights_for_degenerate_inputs(case):
    model, x = nn.Linear(16, 8), models.create_correlated_inputs(3 if case == "few rows" else 256)
    if case == "duplicates":
        x[:, 8:] = x[:, :8]
    if case == "dead":
        x[:, 2:9] = 0
    if case == "fp16":
        model, x = model.half(), (x * 1e4).half()
    for method in ("astra", "sparsegpt"):
        row = astra_fx.prune(pruned := copy.deepcopy(model), [x], method=method)["weight"]
        assert astra_fx.verify(pruned)
        assert row.error < 0.3
        assert pruned.weight.abs().max() < 2
        assert any("only 3 rows" in note for note in row.notes) == (case == "few rows")


@pytest.mark.parametrize("activation", [torch.relu, nn.functional.gelu])
def test_prune_bounds_weights_of_nearly_inactive_features(activation):
    model, x = nn.Linear(16, 8), activation(models.create_correlated_inputs())
    x[:, ::4] *= 1e-4
    x[:, 1::4] *= 1e-4
    x[:, 2:8:4] *= 1e-4
    x[:, 8:] = activation(models.create_correlated_inputs(seed=1)[:, 8:])
    astra_fx.prune(model, [x])
    assert model.weight.abs().max() < 1


def test_prune_reports_nan_batch_and_preserves_model():
    model, data = (
        models.create_mlp(),
        [models.create_correlated_inputs(), models.create_correlated_inputs() * torch.nan],
    )
    with pytest.raises(ValueError, match=r"(?s)input of 0\.weight holds a NaN.*batch 1"):
        astra_fx.prune(model, data)
    assert utils.has_same_state(model, models.create_mlp())
    assert b"astra" not in pickle.dumps(model)


@pytest.mark.parametrize("journal", [False, True])
def test_prune_removes_hooks_and_resumes_after_interrupt(journal, tmp_path):
    (model, _), (uninterrupted, _), data = (
        models.create_model("llama"),
        models.create_model("llama"),
        models.create_batches("llama"),
    )
    options, calls = {"journal": tmp_path} if journal else {}, []

    def raise_interrupt(*_):
        calls.append(1)
        if utils.is_2_4(model.model.layers[1].mlp.up_proj.weight):
            raise KeyboardInterrupt

    with (
        model.model.layers[1].mlp.up_proj.register_forward_hook(raise_interrupt),
        pytest.raises(KeyboardInterrupt) as exception_info,
    ):
        astra_fx.prune(model, data, **options)
    assert "7 of 14 weights" in exception_info.value.__notes__[-1]
    assert len(astra_fx.verify(model).sparse) == 7
    assert b"astra_fx" not in pickle.dumps(model)
    assert torch.is_grad_enabled()
    assert model.config.use_cache
    assert all(parameter.requires_grad for parameter in model.parameters())
    if journal:
        model, _ = models.create_model("llama")
        astra_fx.prune(uninterrupted, data)
        assert len(list(tmp_path.iterdir())) == 1
    first = model.model.layers[0].mlp.up_proj.weight.clone()
    astra_fx.prune(model, data, **options)
    assert astra_fx.verify(model)
    assert (
        utils.has_same_state(model, uninterrupted) if journal else model.model.layers[0].mlp.up_proj.weight.equal(first)
    )


def test_journal_is_ignored_for_different_data(tmp_path):
    first, second, expected = models.create_mlp(), models.create_mlp(), models.create_mlp()
    astra_fx.prune(first, [models.create_correlated_inputs()], journal=tmp_path)
    astra_fx.prune(second, [models.create_correlated_inputs(seed=1)], journal=tmp_path)
    astra_fx.prune(expected, [models.create_correlated_inputs(seed=1)])
    assert utils.has_same_state(second, expected)
    assert not utils.has_same_state(first, expected)


def test_prune_is_unaffected_by_train_mode_and_compile():
    data, expected, model = [torch.randn(8, 3, 8, 8)], models.create_convnet().eval(), models.create_convnet()
    model[1].eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    astra_fx.prune(expected, data)
    model[3].compile()
    astra_fx.prune(torch.compile(model), data)
    assert utils.has_same_state(model, expected)
    assert model[4].num_batches_tracked == 0
    assert [module.training for module in model.modules()] == modes
    assert torch.get_rng_state().equal(state)


def test_report_lists_sensitive_layer_first_and_exclude_reduces_error():
    dense, x = models.create_mlp(), models.create_correlated_inputs()
    dense[2].weight.data.normal_().sign_().div_(6)
    dense[0].weight.data[:, 1::2] *= 0.01

    def compute_metric(model):
        return utils.compute_squared_error(model, dense, [{"input": x}])

    report = astra_fx.prune(copy.deepcopy(dense), [x], metric=compute_metric)
    excluded_report = astra_fx.prune(copy.deepcopy(dense), [x], metric=compute_metric, exclude="2")
    assert str(report).splitlines()[1].startswith("2.weight")
    assert "sparse metric" in str(report)
    assert report.summary["dense_metric"] == 0
    assert excluded_report.summary["sparse_metric"] < 0.1 * report.summary["sparse_metric"]


def test_permute_separates_salient_channels():
    dense, x = models.create_mlp(), torch.randn(256, 16)
    dense[2].weight.data[:, :16] *= 0.05
    errors = [
        astra_fx.prune(
            copy.deepcopy(dense),
            [x],
            include="2",
            permute=permute,
            metric=lambda module: utils.compute_squared_error(module, dense, [{"input": x}]),
        ).summary
        for permute in (False, True)
    ]
    assert errors[1]["permuted_groups"] == 1
    assert errors[1]["sparse_metric"] < 0.1 * errors[0]["sparse_metric"]


@pytest.mark.gpu
def test_prune_moves_only_current_target_to_cuda():
    model, data, cuda_flags = models.create_model("llama")[0].eval(), models.create_batches("llama"), []
    dense, on_cpu = copy.deepcopy(model), copy.deepcopy(model)
    layers = model.model.layers
    with layers[1].mlp.register_forward_hook(
        lambda *_: cuda_flags.append([next(module.parameters()).is_cuda for module in layers])
    ):
        astra_fx.prune(model, data, device="cuda")
    astra_fx.prune(on_cpu, data)
    assert cuda_flags[-1] == [False, True]
    assert not any(parameter.is_cuda for parameter in model.parameters())
    assert utils.compute_squared_error(model, dense, data) < 1.2 * utils.compute_squared_error(on_cpu, dense, data)
