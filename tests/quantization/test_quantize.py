"""`quantize`: sparsity preservation, error compensation and float fallbacks."""

import copy
import pickle

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.model.plan import get_plan
from astra_fx.quantization import rounding
from tests import models, utils


def create_sparse_layer(in_features=64, out_features=32):
    return utils.prune_by_magnitude_(nn.Linear(in_features, out_features), "weight")


@pytest.mark.parametrize("name", models.MODEL_NAMES)
def test_quantize_preserves_zeros_and_approximates_outputs(name):
    model, inputs = models.create_model(name)
    astra_fx.prune(model.eval(), [inputs], method="magnitude")
    before = copy.deepcopy(model)
    report = astra_fx.quantize(model, models.create_batches(name, 3))
    assert astra_fx.verify(model)
    assert b"astra_fx" not in pickle.dumps(model)
    for quantized, original in zip(model.parameters(), before.parameters(), strict=True):
        assert type(quantized) is nn.Parameter
        assert not quantized[original == 0].any()
    assert all(row.int8 or "router" in row.skipped or "no matmul" in row.skipped for row in report.rows)
    assert (
        0
        < utils.compute_relative_error(utils.compute_output(model, inputs), utils.compute_output(before, inputs))
        < 0.03
    )


@pytest.mark.parametrize("name", ["bert", "resnet"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reported_error_matches_kernel_error(name, dtype):
    model, inputs = models.create_model(name)
    astra_fx.prune(model.eval(), [inputs], method="magnitude")
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    before = utils.compute_output(model.to(dtype), inputs)
    report = astra_fx.quantize(model, [inputs])
    assert all(row.int8 for row in report.rows)
    actual = utils.compute_relative_error(utils.compute_output(astra_fx.accelerate(model), inputs), before)
    assert report.summary["int8_output_error"] == pytest.approx(actual, rel=0.05 if dtype == torch.float32 else 0.7)


def test_error_compensation_reduces_error_on_correlated_inputs(monkeypatch):
    x = torch.randn(2000, 8) @ torch.randn(8, 64) + 0.1 * torch.randn(2000, 64)
    dense = create_sparse_layer()

    def measure_weight_error():
        astra_fx.quantize(model := copy.deepcopy(dense), [x])
        return utils.compute_relative_error(model(x), dense(x))

    compensated = measure_weight_error()
    monkeypatch.setattr(rounding, "_SWEEP_COUNT", 0)
    assert compensated < 0.85 * measure_weight_error()


def test_smoothquant_migrates_activation_outliers():
    model, x = create_sparse_layer(), torch.randn(500, 64)
    x[:, 7] *= 300
    model.weight.data[:, 7] /= 300
    expected = model(x)
    astra_fx.quantize(model, [x])
    assert utils.compute_relative_error(astra_fx.accelerate(model)(x), expected) < 0.03
    assert astra_fx.report(model)["weight"].int8


def test_layer_with_large_int8_error_stays_in_float():
    model = nn.Sequential(create_sparse_layer(64, 64), nn.Linear(64, 8, bias=False))
    model[0].bias.data.fill_(1000)  # The next layer cancels it, and what is left is a thousandth of its input.
    model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
    before = model[1].weight.clone()
    report = astra_fx.quantize(model, [torch.randn(500, 64)])
    assert report["0.weight"].int8
    assert model[1].weight.equal(before)
    assert "stays in float: int8 would change its output by" in report["1.weight"].notes[-1]


def test_shared_input_layers_have_equal_input_scales():
    plan = get_plan(models.create_quantized_model("llama")[0])
    scales = {plan[f"model.layers.0.self_attn.{name}_proj.weight"].qparams.input_scale_bytes for name in "qkv"}
    assert len(scales) == 1


def test_repeated_quantize_accumulates_selections():
    model, x = utils.prune_by_magnitude_(models.create_mlp(), "0.weight"), models.create_batch()[0]
    assert [row.int8 for row in astra_fx.quantize(model, [x], exclude="4").rows] == [True, True, False]
    assert model[4].weight.equal(models.create_mlp()[4].weight)
    assert [row.int8 for row in astra_fx.quantize(model, [x], include="4").rows] == [True, True, True]


def test_quantize_rejects_invalid_input_without_modifying_model():
    x = models.create_batch()[0]
    sparse = utils.prune_by_magnitude_(models.create_mlp(), "0.weight")
    for model, data, message in [
        (models.create_mlp(), [x], "no sparse weight"),
        (sparse, [x, x * torch.nan], r"(?s)0\.weight holds a NaN.*batch 1"),
        (sparse, [], "empty"),
        (astra_fx.accelerate(copy.deepcopy(sparse), force=True), [x], "packed"),
    ]:
        before = copy.deepcopy(model)
        with pytest.raises(ValueError, match=message):
            astra_fx.quantize(model, data)
        assert utils.has_same_state(model, before)


def test_layer_whose_error_batch_norm_amplifies_stays_in_float():
    torch.manual_seed(0)
    model = nn.Sequential(create_sparse_layer(64, 64), nn.BatchNorm1d(64, momentum=1.0), nn.ReLU(), nn.Linear(64, 8))
    x, held_out = torch.randn(2, 512, 64) + 300
    model(x)
    expected, weight = model.eval()(held_out), model[0].weight.clone()
    report = astra_fx.quantize(model, [x])
    assert [row.int8 for row in report.rows] == [False, True]
    assert "the model's output would change" in report["0.weight"].notes[-1]
    assert model[0].weight.equal(weight)
    assert 0 < report.summary["int8_output_error"] < 0.02
    assert utils.compute_relative_error(model(held_out), expected) < 0.02


@pytest.mark.parametrize("mask_value", [-1e9, -torch.inf])
def test_masked_class_does_not_hide_output_error(mask_value):
    def measure_error(forward):
        model = utils.prune_by_magnitude_(models.create_mlp(), "0.weight")
        return astra_fx.quantize(model, [models.create_batch()[0]], forward=forward).summary["int8_output_error"]

    masked_error = measure_error(lambda model, x: model(x).masked_fill(torch.arange(4) == 3, mask_value))
    assert masked_error == pytest.approx(measure_error(lambda model, x: model(x)[:, :3]))
