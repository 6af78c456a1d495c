"""`export_onnx` with ``runtime="onnxruntime"``. Each export serves several assertions, since it takes seconds."""

import collections
import copy

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import astra_fx
from astra_fx.kernels.cpu import isa
from astra_fx.kernels.onnxruntime import opset
from astra_fx.kernels.packed_module import PackedModule
from astra_fx.serving import fallbacks, output_check
from tests import models, utils

pytestmark = pytest.mark.skipif(not isa.get_host_isa(), reason="the kernels cannot serve this CPU")


def run_file(path, inputs, *, use_library):
    options = onnxruntime.SessionOptions()
    if use_library:
        options.register_custom_ops_library(str(path.with_name(opset.LIBRARY_NAME)))
    feeds = {name: x.numpy() for name, x in inputs.items()}
    return torch.from_numpy(onnxruntime.InferenceSession(path, options).run(None, feeds)[0])


def export_model(model, inputs, directory, **options):
    return astra_fx.export_onnx(model, inputs, directory / "model.onnx", runtime="onnxruntime", **options)


def count_operators(path):
    onnx.checker.check_model(path, full_check=True)
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


def assert_only_library_rounds(path, inputs, expected):
    assert utils.compute_relative_error(run_file(path, inputs, use_library=False), expected) < 1e-5
    assert 1e-4 < utils.compute_relative_error(run_file(path, inputs, use_library=True), expected) < 0.05


def test_rotated_accelerated_int8_decoder_runs_at_any_size(tmp_path):
    model, inputs = models.create_model("qwen3", num_hidden_layers=1)
    astra_fx.prune(model.eval(), [inputs], rotate=16, tune=0)
    astra_fx.quantize(model, [inputs])
    reference = copy.deepcopy(model)
    astra_fx.accelerate(model, force=True)
    classes = [type(module) for module in model.modules()]
    path = export_model(model, inputs, tmp_path, dynamic_shapes={"input_ids": {0: "batch", 1: "length"}})
    assert [type(module) for module in model.modules()] == classes
    assert isinstance(model.lm_head, PackedModule)
    for shape in ((1, 1), (3, 19)):
        tokens = torch.randint(64, shape)
        assert_only_library_rounds(path, {"input_ids": tokens}, reference(tokens).logits)
    counts = count_operators(path)
    assert (counts["PackedMatMul"], counts["Attention"], counts["Norm"]) == (5, 1, 5)
    assert astra_fx.verify(path).sparse == {f"{name}.values": "2:4" for name in astra_fx.verify(model).sparse}
    tables = [tensor for tensor in onnx.load(path).graph.initializer if list(tensor.dims) == [64, 32]]
    assert [tensor.data_type for tensor in tables] == [onnx.TensorProto.INT8]  # The tied weight is stored once.
    assert sorted(file.name for file in tmp_path.iterdir()) == [opset.LIBRARY_NAME, "model.onnx"]


class ResidualNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.body = nn.Sequential(
            nn.Conv2d(16, 32, (3, 2), padding=(1, 1), dilation=(1, 2)), nn.SiLU(), nn.Conv2d(32, 16, 1)
        )
        self.depthwise = nn.Conv2d(16, 16, 3, groups=16)

    def forward(self, x):
        x = self.stem(x)
        return self.depthwise(F.gelu(self.body(x) + x, approximate="tanh"))


def test_convolutions_stay_channels_last_and_verify_finds_violation(tmp_path):
    model, inputs = models.randomize_biases(ResidualNetwork()), {"x": torch.randn(8, 3, 24, 20)}
    astra_fx.prune(model, [inputs], method="magnitude", include="body.*")
    astra_fx.quantize(model, [inputs])
    path = export_model(model, inputs, tmp_path, dynamic_shapes={"x": {0: "batch"}})
    assert not any(isinstance(module, PackedModule) for module in model.modules())
    assert_only_library_rounds(path, {"x": inputs["x"][:3]}, model(inputs["x"][:3]))
    # The transposes surround the library's nodes and the pooling.
    assert count_operators(path) == {"PackedMatMul": 3, "MaxPool": 1, "Conv": 1, "Transpose": 4}

    proto = onnx.load(path)
    mask = next(tensor for tensor in proto.graph.initializer if tensor.name == "body.0.weight.mask")
    index = next(index for index, byte in enumerate(mask.raw_data) if byte.bit_count() == 4)
    mask.raw_data = mask.raw_data[:index] + b"\x0f" + mask.raw_data[index + 1 :]
    onnx.save(proto, path)
    assert list(astra_fx.verify(path).failures) == ["body.0.weight.values"]
    next(item for node in proto.graph.node for item in node.attribute if item.name == "version").i = 2
    onnx.save(proto, path)
    with pytest.raises(ValueError, match="operators of version 2"):
        astra_fx.verify(path)


class AttentionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(256, 256) for _ in range(3))
        self.norm, self.output = nn.LayerNorm(256), nn.Parameter(torch.randn(256, 256) / 16)

    def forward(self, x, mask):
        query, key, value = (
            layer(self.norm(x)).unflatten(2, (4, 64)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        y = F.scaled_dot_product_attention(query, key, value, mask)
        y = y + F.scaled_dot_product_attention(query, key[:, :, :3], value[:, :, :3], is_causal=True)
        return F.linear(F.linear(y.transpose(1, 2).flatten(2), self.output), self.key.weight) + self.value.weight[0]


def test_bfloat16_model_is_exact_in_float32_at_packed_size(tmp_path):
    names = "query.weight", "key.weight", "value.weight", "output"
    model = utils.prune_by_magnitude_(AttentionBlock().bfloat16(), *names)
    mask = torch.ones(5, 5, dtype=torch.bool).tril(-1)  # The first query has no key.
    inputs = {"x": torch.randn(2, 5, 256).bfloat16(), "mask": mask}
    astra_fx.finalize(astra_fx.sparsify(model, example_inputs=inputs, include=names))
    path = export_model(model, inputs, tmp_path)
    astra_fx.save(model, tmp_path / "packed")
    assert path.stat().st_size < (tmp_path / "packed").stat().st_size + 60_000  # float32 would add 260,000.
    assert __file__.encode() not in path.read_bytes()
    assert model.query.weight.dtype == torch.bfloat16
    inputs["x"] = inputs["x"].float()
    for use_library in (False, True):
        output = run_file(path, inputs, use_library=use_library)
        assert utils.compute_relative_error(output, model.float()(**inputs)) < 1e-5
    assert count_operators(path)["Attention"] == 2


def test_export_during_training_preserves_search(tmp_path):
    model, x = astra_fx.sparsify(models.create_mlp(), steps=50), models.create_batch()[0]
    reference, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 1e-2)
    models.train_mlp(model, optimizer, 46)
    assert count_operators(export_model(model, x, tmp_path, external_data=True))["PackedMatMul"] == 2
    models.train_mlp(model, optimizer, 4, start=46)
    models.train_mlp(reference, torch.optim.Adam(reference.parameters(), 1e-2), 50)
    assert utils.has_same_state(model, reference)


@pytest.mark.parametrize("faulty_part", ["fallback", "library"])
def test_export_writes_nothing_when_either_path_differs(tmp_path, monkeypatch, faulty_part):
    if faulty_part == "fallback":
        monkeypatch.setattr(fallbacks, "_add_activation_nodes", lambda builder, y, _: builder.add_node("Neg", y))
    else:
        monkeypatch.setattr(output_check, "get_library_path", lambda: str(tmp_path / "missing.so"))
    with pytest.raises(RuntimeError, match={"fallback": "output 0 is off", "library": "cannot run"}[faulty_part]):
        export_model(utils.prune_by_magnitude_(nn.Linear(8, 8), "weight"), torch.randn(2, 8), tmp_path)
    assert not list(tmp_path.iterdir())


def test_invalid_options_and_missing_linker_are_named(tmp_path, monkeypatch):
    model, x = utils.prune_by_magnitude_(nn.Linear(8, 8), "weight"), torch.randn(2, 8)
    with pytest.raises(ValueError, match="runtime: expected None or 'onnxruntime', got 'tensorrt'"):
        astra_fx.export_onnx(model, x, tmp_path / "model.onnx", runtime="tensorrt")
    for options in ({"opset_version": 17}, {"dynamic_axes": {"input": [0]}}):
        with pytest.raises(ValueError, match=next(iter(options))):
            export_model(model, x, tmp_path, **options)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match="install binutils"):
        export_model(model, x, tmp_path / "new")
    assert not list(tmp_path.iterdir())
