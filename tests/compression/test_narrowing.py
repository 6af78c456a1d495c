import copy
import json

import pytest
import torch
import transformers
from torch import nn

import astra_fx
from astra_fx.compression.frontier import Allocation
from astra_fx.compression.narrowing import NeuronSelector
from astra_fx.kernels.cpu import isa
from astra_fx.model.plan import get_plan, serialize_plan
from tests import models, utils
from tests.compression.test_candidates import create_table


def create_narrowed_model(name, widths, pattern=None):
    """Return the narrowed model and the dense one. With ``pattern``, the first MLP is also sparse.

    ``widths`` are those of the MLPs, and then of the attention blocks.
    """
    dense = models.randomize_biases(models.create_model(name)[0])
    table = create_table(dense, models.create_batches(name))
    patterns = {member: pattern for member, _ in table.sublayers[0].members if pattern and member in table.axes}
    widths_by_name = {
        sublayer.output_name: width for sublayer, width in zip(table.sublayers, widths, strict=False) if width
    }
    return table.create_pruned_model(Allocation(0, 0, patterns, widths_by_name)), dense


def assert_same_output(model, expected_model, name, tolerance=1e-5):
    batch = models.create_model(name, seed=9)[1]
    actual, expected = (utils.compute_output(network, batch) for network in (model, expected_model))
    assert utils.compute_relative_error(actual, expected) < tolerance


def test_neuron_selector_removes_duplicate_and_constant_neurons_without_error():
    signals = torch.randn(512, 16) * torch.logspace(-0.5, 0, 16)
    x, matrix = torch.cat([signals, 2 * signals[:, 4:] + 1, torch.full((512, 4), 3.0)], 1), torch.randn(8, 32)
    projection = NeuronSelector(matrix, x.T @ x / 512, x.mean(0), 1e-3, torch.eye(8)).refit_projection(16)
    actual = x[:, projection.indices] @ projection.matrix.T + projection.bias_change
    assert (actual - x @ matrix.T).norm() < 0.03 * (x @ matrix.T - (x @ matrix.T).mean(0)).norm()


def test_neuron_selector_removes_whole_units_that_others_predict():
    signals = torch.randn(512, 24)
    x = torch.cat([signals[:, :8] @ torch.randn(8, 8), signals], 1)
    matrix = torch.randn(8, 32) * torch.tensor([1.0] * 24 + [0.0] * 4 + [1.0] * 4)
    selector = NeuronSelector(matrix, x.T @ x / 512, None, 1e-3, torch.eye(8), unit_size=8)
    assert selector.refit_projection(24).indices.tolist() in ([*range(8, 32)], [*range(8), *range(16, 32)])


@pytest.mark.skipif(not isa.get_host_isa(), reason="the kernel cannot serve this CPU")
def test_model_with_fewer_heads_distills_reloads_and_exports(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, dense = create_narrowed_model("bert", (32, None, None, 16), "4:8")
    batch, weight = models.create_model("bert", seed=9)[1], model.bert.encoder.layer[1].attention.output.dense.weight
    original_weight = weight.detach().normal_().clone()  # So that distillation has an error to remove.
    astra_fx.distill(model, dense, models.create_batches("bert", 8), steps=12, lr=0.01)
    assert not weight.equal(original_weight)
    astra_fx.quantize(model.eval(), models.create_batches("bert"))
    model.save_pretrained(tmp_path / "packed")
    loaded = astra_fx.from_pretrained(tmp_path / "packed")
    assert [layer.attention.self.key.out_features for layer in loaded.bert.encoder.layer] == [32, 16]
    assert_same_output(loaded, model, "bert", tolerance=0.05)
    path = astra_fx.export_onnx(model, batch, tmp_path / "model.onnx", runtime="onnxruntime")
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(tmp_path / "libastra_fx_ops.so"))
    [output] = onnxruntime.InferenceSession(path, options).run(None, {"input_ids": batch["input_ids"].numpy()})
    assert utils.compute_relative_error(torch.from_numpy(output), model(**batch).logits) < 0.05


def test_candidate_table_estimates_output_error_of_each_width():
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(inplace=True), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 4))
    x = torch.randn(8192, 16)
    table = create_table(model, [x])
    for width in (16, 48):
        narrowed, _ = table.create_narrowed_model(Allocation(0, 0, widths={"2.weight": width}))
        expected = (narrowed(x) - model(x)).square().sum().item()
        assert table._estimate_width_error(table.sublayers[0], width) == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize(
    ("name", "widths", "key", "expected_size"),
    [
        ("llama", (32, 32), "intermediate_size", 32),
        ("bert", (16, None), "intermediate_size", 64),
        ("bert", (32, 32, 16, None), "intermediate_size", 32),
        ("vit", (None, None, 16, 16), "hidden_size", 32),
        ("gpt2", (48, 16), "n_inner", 48),
    ],
)
def test_narrowed_model_reloads_from_ordinary_checkpoint(name, widths, key, expected_size, tmp_path):
    model, dense = create_narrowed_model(name, widths)
    assert getattr(model.config, key) == expected_size
    assert model.num_parameters() < dense.num_parameters()
    copy.deepcopy(model).save_pretrained(tmp_path)
    assert_same_output(type(model).from_pretrained(tmp_path), model, name)


@pytest.mark.parametrize("pattern", [None, "4:8"])
def test_narrowed_model_distills_quantizes_and_reloads_from_packed_directory(pattern, tmp_path):
    model, dense = create_narrowed_model("llama", (48, 16), pattern)
    batches, weight = models.create_batches("llama"), model.model.layers[1].mlp.down_proj.weight
    original_weight = weight.detach().mul_(0.5).clone()  # So that distillation has an error to remove.
    astra_fx.distill(model, dense, batches * 2, steps=12, lr=0.005)
    assert not weight.equal(original_weight)
    astra_fx.quantize(model, batches)
    model.save_pretrained(tmp_path / "packed")
    assert json.loads((tmp_path / "packed" / "config.json").read_text())["intermediate_size"] == 48
    assert len(astra_fx.verify(tmp_path / "packed").narrowed) == 6
    astra_fx.register_quantizer()
    for load in (astra_fx.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained):
        loaded = load(tmp_path / "packed")
        assert [layer.mlp.down_proj.in_features for layer in loaded.model.layers] == [48, 16]
        assert_same_output(loaded, model, "llama", tolerance=0.05)
    loaded.save_pretrained(tmp_path / "ordinary", packed=False)
    assert_same_output(type(dense).from_pretrained(tmp_path / "ordinary"), model, "llama")


def test_load_narrows_full_size_model_and_rejects_another_architecture_unchanged(tmp_path):
    model, dense = create_narrowed_model("bert", (32, 16, 16), "4:8")
    astra_fx.save(model, tmp_path / "model.astra.safetensors")
    other = models.create_model("bert", num_labels=3)[0]
    original = copy.deepcopy(other)
    with pytest.raises(ValueError, match=r"its classifier.weight is \[2, 32\]"):
        astra_fx.load(other, tmp_path / "model.astra.safetensors")
    assert utils.has_same_state(other, original)
    assert str(other) == str(original)
    astra_fx.load(dense, tmp_path / "model.astra.safetensors")
    assert utils.has_same_state(dense, model)
    assert dense.config.intermediate_size == 32
    assert json.loads(serialize_plan(get_plan(dense)))["version"] == 2


@pytest.mark.parametrize("runtime", [None, "onnxruntime"])
def test_export_onnx_writes_narrowed_model_without_pattern(runtime, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16)).eval(), torch.randn(64, 32)
    astra_fx.prune(model, [x], "50%/channel")
    astra_fx.quantize(astra_fx.shrink(model, x), [x])
    session = onnxruntime.InferenceSession(astra_fx.export_onnx(model, x, tmp_path / "model.onnx", runtime=runtime))
    [output] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert utils.compute_relative_error(torch.from_numpy(output), model(x)) < 0.05


def test_sparsify_fixed_trains_narrowed_model_and_keeps_its_plan():
    model, _ = create_narrowed_model("bert", (32, 16, 16), "4:8")
    expected, optimizer = astra_fx.verify(model), torch.optim.AdamW(model.parameters())
    astra_fx.sparsify(model, method="fixed")
    for batch in models.create_batches("bert", 2):
        model(**batch).logits.square().sum().backward()
        optimizer.step()
    assert astra_fx.verify(astra_fx.finalize(model)) == expected
    assert repr(expected).startswith("2 weights are 4:8")
    assert astra_fx.report(model)["bert.encoder.layer.1.output.dense.weight"].notes == ("shrunk from 32x64",)
