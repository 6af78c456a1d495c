"""``quantize(dtype=torch.float8_e4m3fn)``, and its packed file."""

import copy
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import astra_fx
from astra_fx.export.safetensors_io import compute_checksum
from astra_fx.quantization.rounding import compute_row_scales, round_values_, round_with_compensation
from tests import models, utils

FLOAT8 = torch.float8_e4m3fn
X = torch.randn(256, 64)


def create_quantized_mlp(dtype=torch.float32):
    model = models.create_mlp(64, 64).to(dtype)
    astra_fx.prune(model, [X.to(dtype)], method="magnitude")
    return copy.deepcopy(model), model, astra_fx.quantize(model, [X.to(dtype)], dtype=FLOAT8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_weights_are_float8_values_that_keep_their_zeros_and_round_trip(dtype, tmp_path):
    pruned, model, report = create_quantized_mlp(dtype)
    row = report["0.weight"]
    assert (row.float8, row.int8, row.int8_error) == (True, False, None)
    assert 5e-4 < row.float8_error < 2e-3
    assert 0.01 < report.summary["float8_output_error"] < 0.1
    assert "float8" in str(report).splitlines()[0]
    assert not model[0].weight[pruned[0].weight == 0].any()
    astra_fx.save(model, path := tmp_path / "packed.safetensors")
    with safetensors.safe_open(path, "pt") as reader:
        assert reader.metadata()["astra_fx"] == "5"
        assert reader.get_tensor("0.weight::float8::values").dtype == FLOAT8
    assert astra_fx.verify(path)
    assert utils.has_same_state(astra_fx.load(pruned, path), model)
    assert astra_fx.report(pruned)["0.weight"] == row


@torch.no_grad()
def test_reported_error_is_that_of_the_cuda_kernel(cuda_device):
    layer, x = utils.prune_by_magnitude_(nn.Linear(64, 64, bias=False), "weight").to(cuda_device), X.to(cuda_device)
    expected = layer(x)
    error = astra_fx.quantize(layer, [x], dtype=FLOAT8).summary["float8_output_error"]
    actual = astra_fx.accelerate(layer, force=True)(x)
    assert utils.compute_relative_error(actual, expected) == pytest.approx(error, rel=0.05)


def test_compensation_beats_rounding_to_nearest():
    inputs, matrix = models.create_correlated_inputs(256, 64), utils.apply_n_m_mask_(torch.randn(32, 64), "2:4")
    scaled = matrix / compute_row_scales(matrix, FLOAT8)[:, None]
    compensated = round_with_compensation(scaled, inputs.T @ inputs, FLOAT8)
    assert compensated.to(FLOAT8).float().equal(compensated)
    errors = [(inputs @ (values - scaled).T).norm() for values in (compensated, round_values_(scaled.clone(), FLOAT8))]
    assert errors[0] < 0.95 * errors[1]


@torch.no_grad()
def test_one_packed_directory_serves_on_a_cpu_and_on_cuda(tmp_path, request):
    model, inputs = models.create_model("llama", hidden_size=64, intermediate_size=64)
    astra_fx.prune(model.eval(), [inputs], method="magnitude")
    astra_fx.quantize(model, [inputs], dtype=FLOAT8)
    model.save_pretrained(tmp_path)
    expected = utils.compute_output(model, inputs)
    torch.testing.assert_close(utils.compute_output(astra_fx.from_pretrained(tmp_path), inputs), expected)
    device = request.getfixturevalue("cuda_device")
    served = astra_fx.accelerate(astra_fx.from_pretrained(tmp_path, device=device), force=True)
    assert astra_fx.report(served)["model.layers.0.mlp.up_proj.weight"].kernel.endswith("float8")
    actual = utils.compute_output(served, {key: x.to(device) for key, x in inputs.items()})
    assert 0 < utils.compute_relative_error(actual.cpu(), expected) < 0.1


def test_onnx_file_has_the_float_values(tmp_path):
    _, model, _ = create_quantized_mlp()
    path = astra_fx.export_onnx(model, (X,), tmp_path / "model.onnx")
    assert b"QuantizeLinear" not in Path(path).read_bytes()


def test_distill_keeps_the_weights_in_float8():
    _, model, _ = create_quantized_mlp()
    before = model[0].weight.clone()
    astra_fx.distill(model, models.create_mlp(64, 64), list(X.split(16)), steps=20, lr=1e-3)
    assert not model[0].weight.equal(before)
    assert astra_fx.report(model)["0.weight"].float8


def test_convolutions_stay_in_float_and_other_dtypes_are_rejected():
    model, x = nn.Sequential(nn.Conv1d(8, 8, 1), nn.Linear(8, 8)), torch.randn(16, 8, 8)
    utils.prune_by_magnitude_(model, "1.weight")
    assert "no float8 kernel" in astra_fx.quantize(model, [x], dtype=FLOAT8)["0.weight"].notes[-1]
    for dtype in (torch.float16, "float8", None):
        with pytest.raises(ValueError, match=r"dtype: expected torch\.int8 or"):
            astra_fx.quantize(model, [x], dtype=dtype)


def test_file_with_a_nan_value_is_rejected(tmp_path):
    _, model, _ = create_quantized_mlp()
    astra_fx.save(model, path := tmp_path / "packed.safetensors")
    with safetensors.safe_open(path, "pt") as reader:
        metadata, tensors = reader.metadata(), {name: reader.get_tensor(name).clone() for name in reader.offset_keys()}
    tensors["0.weight::float8::values"].view(torch.uint8)[3] = 0xFF
    metadata["crc32"] = compute_checksum(metadata["contents"], tensors)
    safetensors.torch.save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match="expected finite float8 values"):
        astra_fx.load(model, path)
