import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import astra_fx
from astra_fx.inference.autotune import MIN_SPEEDUP
from astra_fx.kernels.cpu import isa
from astra_fx.kernels.cpu.gemm import CpuGemmKernel
from astra_fx.kernels.cpu.onednn import OneDnnInt8Kernel
from astra_fx.kernels.ops import packed_matmul
from astra_fx.kernels.packed_module import PackedModule
from tests import models, utils

pytestmark = pytest.mark.skipif(not isa.get_host_isa(), reason="the CPU kernels do not support this CPU")


def create_model_pair(name):
    """Return a pruned model, its accelerated copy and a batch."""
    dense, inputs = models.create_model(name)
    astra_fx.prune(dense.eval(), [inputs], method="magnitude")
    return dense, astra_fx.accelerate(copy.deepcopy(dense), force=True), inputs


def create_mlp_pair():
    dense = utils.prune_by_magnitude_(models.create_mlp(), "0.weight", "2.weight")
    return dense, astra_fx.accelerate(copy.deepcopy(dense), force=True), models.create_batch()[0]


def count_packed_layers(model):
    return sum(row.kernel is not None for row in astra_fx.report(model).rows)


@pytest.mark.parametrize(
    ("name", "count"),
    [("llama", 14), ("gpt2", 8), ("bert", 13), ("t5", 32), ("moe", 8), ("resnet", 11), ("encoder", 4)],
)
def test_accelerate_preserves_outputs_generation_and_checkpoints(name, count, tmp_path):
    dense, accelerated, inputs = create_model_pair(name)
    assert count_packed_layers(accelerated) == count
    assert utils.has_same_state(accelerated, dense)
    assert astra_fx.verify(accelerated)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(
                utils.compute_output(accelerated, inputs), utils.compute_output(dense, inputs), atol=1e-5, rtol=1e-4
            )
    if name in ("llama", "gpt2", "t5"):
        assert torch.equal(
            *(m.generate(inputs["input_ids"], max_new_tokens=5, pad_token_id=0) for m in (accelerated, dense))
        )
    if name != "encoder":
        accelerated.save_pretrained(tmp_path)
        assert utils.has_same_state(type(dense).from_pretrained(tmp_path), dense)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("stride", [1, 2])
def test_pointwise_convolution_preserves_memory_format(memory_format, stride):
    dense = utils.prune_by_magnitude_(nn.Conv2d(8, 6, 1, stride), "weight")
    x = torch.randn(2, 8, 5, 5).to(memory_format=memory_format)
    accelerated = astra_fx.accelerate(copy.deepcopy(dense), force=True)
    torch.testing.assert_close(accelerated(x), dense(x), check_stride=True)
    torch.testing.assert_close(accelerated(x[0]), dense(x[0]))


@torch.no_grad()
def test_transformer_encoder_runs_without_unpacking(monkeypatch):
    dense, accelerated, inputs = create_model_pair("encoder")
    padding = torch.arange(12).expand(4, -1) >= 9
    monkeypatch.setattr(CpuGemmKernel, "unpack_weight", None)
    torch.testing.assert_close(*(m(**inputs, src_key_padding_mask=padding)[:, :9] for m in (accelerated, dense)))


def test_gradients_match_for_input_and_bias():
    dense, accelerated, x = create_mlp_pair()
    torch.testing.assert_close(
        *(torch.autograd.grad(m(x.requires_grad_()).square().sum(), [x, m[0].bias]) for m in (accelerated, dense))
    )


def test_accelerate_frees_dense_weight():
    model = utils.prune_by_magnitude_(models.create_mlp(hidden_features=64), "2.weight")
    weight = weakref.ref(model[2].weight)
    astra_fx.accelerate(model, force=True)
    gc.collect()
    assert weight() is None
    assert model[2].weight.packed_data.nbytes < 0.54 * 4 * 64 * 64


def test_accelerate_selects_by_measured_speedup_and_reports_reason(monkeypatch):
    from astra_fx.inference import autotune

    dense, _, x = create_mlp_pair()
    measured = astra_fx.report(astra_fx.accelerate(copy.deepcopy(dense), x))["0.weight"]
    assert (measured.speedup >= MIN_SPEEDUP) == (measured.kernel == "CPU 2:4")
    monkeypatch.setattr(
        autotune, "measure_speedups", lambda modules, *_: [2.0 if modules[0].in_features == 16 else 0.9]
    )
    report = astra_fx.report(astra_fx.accelerate(dense, x))
    assert (report["0.weight"].kernel, report["0.weight"].speedup) == ("CPU 2:4", 2.0)
    assert type(dense[2]) is nn.Linear
    assert "no faster" in report["2.weight"].notes[-1]


def test_accelerate_without_example_selects_by_weight_size():
    model = utils.prune_by_magnitude_(models.create_mlp(hidden_features=512), "0.weight", "2.weight")
    report = astra_fx.report(astra_fx.accelerate(model))
    assert report["2.weight"].kernel
    assert "under 131,072 weights" in report["0.weight"].notes[-1]


def test_accelerate_keeps_layers_dense_on_unsupported_cpu(monkeypatch):
    monkeypatch.setattr(isa, "get_host_isa", lambda: None)
    _, accelerated, _ = create_mlp_pair()
    assert type(accelerated[0]) is nn.Linear
    assert "needs AVX2" in str(astra_fx.report(accelerated))


def test_accelerate_rejects_pattern_violation_without_modifying_model():
    model = utils.prune_by_magnitude_(models.create_mlp(), "0.weight", "2.weight")
    model[2].weight.data[3, 4:8] = 1
    with pytest.raises(ValueError, match=r"2\.weight is not 2:4: the scope at \[3, 4\]"):
        astra_fx.accelerate(model, force=True)
    assert b"astra" not in pickle.dumps(model)


def test_packed_weight_rejects_in_place_writes_and_allows_replacement():
    dense, accelerated, x = create_mlp_pair()
    weight = accelerated[0].weight
    for write in (
        weight.zero_,
        weight.data.zero_,
        lambda: setattr(weight, "data", torch.ones(32, 16)),
        lambda: nn.utils.vector_to_parameters(torch.ones(512), [weight]),
        weight[0].zero_,
        lambda: weight.__setitem__((0, 0), 1.0),
        lambda: torch.zeros(32, 16, out=weight),
    ):
        with pytest.raises(RuntimeError, match="cannot be changed in place"), torch.no_grad():
            write()
    torch.testing.assert_close(accelerated(x), dense(x))
    other = utils.prune_by_magnitude_(models.create_mlp(seed=1), "0.weight")
    accelerated.load_state_dict(other.state_dict())
    assert [type(accelerated[i]).__name__ for i in (0, 2)] == ["PackedLinear", "Linear"]
    assert count_packed_layers(accelerated) == 1
    torch.testing.assert_close(accelerated(x), other(x))
    accelerated[0].weight = other[0].weight = nn.Parameter(torch.ones(32, 16))
    assert accelerated(x).equal(other(x))


def test_accelerated_model_supports_copy_pickle_and_cast():
    dense, accelerated, x = create_mlp_pair()
    for other in (
        copy.deepcopy(accelerated),
        pickle.loads(pickle.dumps(accelerated)),
        astra_fx.accelerate(copy.deepcopy(accelerated), force=True),
    ):
        assert type(other[0]) is type(accelerated[0])
        assert other(x).equal(accelerated(x))
    torch.testing.assert_close(accelerated.bfloat16()(x.bfloat16()), dense.bfloat16()(x.bfloat16()), atol=1e-2, rtol=0)
    assert count_packed_layers(accelerated) == 2
    assert count_packed_layers(accelerated.double()) == 0
    assert utils.has_same_state(accelerated, dense.double())


def test_torch_export_and_export_onnx_accept_accelerated_model(tmp_path):
    dense, accelerated, x = create_mlp_pair()
    with torch.no_grad():
        program = torch.export.export(accelerated, (x,))
    assert len(program.graph.find_nodes(op="call_function", target=packed_matmul)) == 2
    torch.testing.assert_close(program.module()(x), dense(x))
    torch.testing.assert_close(torch.export.export(accelerated, (x,)).module()(x), dense(x))
    assert astra_fx.verify(astra_fx.export_onnx(accelerated, x, tmp_path / "model.onnx"))
    assert count_packed_layers(accelerated) == 2


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "bert", "t5", "vit", "resnet", "whisper", "moe"])
@pytest.mark.parametrize("pattern", ["2:4", "4:16"])
def test_accelerate_selects_int8_kernels_for_quantized_model(name, pattern):
    model, inputs = models.create_quantized_model(name, pattern)
    accelerated = astra_fx.accelerate(copy.deepcopy(model))
    rows = astra_fx.report(accelerated).rows
    assert {row.kernel for row in rows} - {None} == {"CPU sparse int8", "CPU dense int8"}
    assert utils.has_same_state(accelerated, model)
    assert (
        1e-4
        < utils.compute_relative_error(utils.compute_output(accelerated, inputs), utils.compute_output(model, inputs))
        < 0.03
    )


def test_packed_head_stays_tied_to_embedding(tmp_path):
    model, inputs = models.create_quantized_model("qwen3")
    accelerated = astra_fx.accelerate(copy.deepcopy(model))
    assert accelerated.model.embed_tokens(inputs["input_ids"]).equal(model.model.embed_tokens(inputs["input_ids"]))
    with pytest.raises(IndexError):
        accelerated.model.embed_tokens(torch.tensor([64]))
    accelerated.load_state_dict(model.state_dict())
    for duplicate in (accelerated, copy.deepcopy(accelerated), pickle.loads(pickle.dumps(accelerated))):
        assert duplicate.lm_head.weight is duplicate.model.embed_tokens.weight
        assert duplicate.lm_head.weight.kernel_name == "CPU dense int8"
    accelerated.save_pretrained(tmp_path, packed=False)
    assert utils.has_same_state(type(model).from_pretrained(tmp_path), model)
    assert accelerated.double().lm_head.weight is accelerated.model.embed_tokens.weight
    assert utils.has_same_state(accelerated, model.double())


@pytest.mark.parametrize(
    ("speedups", "expected_kernel"),
    [([3, 2, 2], "CPU sparse int8"), ([2, 3, 2], "CPU dense int8"), ([2, 2, 3], "oneDNN int8"), ([1, 1, 1], None)],
)
def test_accelerate_selects_fastest_kernel(monkeypatch, speedups, expected_kernel):
    if OneDnnInt8Kernel.check_device_support(torch.device("cpu"), torch.float32):
        pytest.skip("oneDNN's int8 is no candidate on this CPU")
    model, x = utils.prune_by_magnitude_(nn.Linear(64, 64), "weight"), torch.randn(32, 64)
    astra_fx.quantize(model, [x])
    expected = model(x)
    measured = astra_fx.report(astra_fx.accelerate(model, x))["weight"]
    assert (measured.speedup >= MIN_SPEEDUP) == (measured.kernel is not None)
    monkeypatch.setattr("astra_fx.inference.autotune.measure_speedups", lambda *_: speedups)
    assert astra_fx.report(astra_fx.accelerate(model, x))["weight"].kernel == expected_kernel
    assert utils.compute_relative_error(model(x), expected) < 0.02


def test_weight_modified_after_quantize_uses_float_kernel():
    model, x = utils.prune_by_magnitude_(models.create_mlp(), "2.weight"), models.create_batch()[0]
    astra_fx.quantize(model, [x])
    model[2].weight.data *= 1.001
    row = astra_fx.report(astra_fx.accelerate(model, force=True))["2.weight"]
    assert (row.kernel, row.int8) == ("CPU 2:4", False)
    assert "changed since quantize" in row.notes[0]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv1d(8, 6, 3, stride=2, padding=1),
        lambda: nn.Conv2d(8, 6, (3, 2), dilation=(2, 1), padding="same"),
        lambda: nn.Conv2d(8, 6, 3, stride=(2, 1), padding=(0, 2)),
        lambda: nn.Conv3d(8, 6, 1, stride=2),
    ],
)
def test_packed_convolution_matches_outputs_and_gradients(layer):
    dense = utils.prune_by_magnitude_(layer(), "weight")
    accelerated = astra_fx.accelerate(copy.deepcopy(dense), force=True)
    x = torch.randn(2, 8, *[6] * len(dense.stride), requires_grad=True)
    assert count_packed_layers(accelerated) == 1
    for images in (x, x[0], x[:0], x.where(x < 2, torch.nan)):
        torch.testing.assert_close(accelerated(images), dense(images), equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(m(x).square().sum(), [x, m.bias]) for m in (accelerated, dense)))


@pytest.mark.parametrize("options", [{"groups": 2}, {"padding": 1, "padding_mode": "reflect"}])
def test_unsupported_convolutions_stay_dense(options):
    model = astra_fx.accelerate(utils.prune_by_magnitude_(nn.Conv2d(8, 6, 3, **options), "weight"), force=True)
    assert "pad with zeros" in astra_fx.report(model)["weight"].notes[-1]


@pytest.mark.parametrize(
    ("compute_output", "is_packed"),
    [
        (lambda layer, x: x @ layer.weight.T + layer.bias, True),
        (lambda layer, x: F.linear(x, layer.weight, layer.bias), True),
        (lambda layer, x: x @ layer.weight.T, False),
        (lambda layer, x: x @ layer.weight.T + layer.bias + 1e-9, False),
        (lambda layer, x: F.linear(x, layer.weight, layer.bias).clamp(max=100), False),
        (lambda layer, x: F.linear(x.flip(0), layer.weight, layer.bias), False),
    ],
)
def test_linear_subclass_is_packed_only_if_equivalent_to_linear(compute_output, is_packed):
    class CustomLinear(nn.Linear):
        def forward(self, x):
            return compute_output(self, x)

    model, x = utils.prune_by_magnitude_(CustomLinear(16, 8), "weight"), models.create_batch()[0]
    expected = model(x)
    assert count_packed_layers(astra_fx.accelerate(model, force=True)) == is_packed
    torch.testing.assert_close(model(x), expected)


def test_functional_call_and_forward_ad_match_dense_model():
    dense, accelerated, x = create_mlp_pair()
    other = {"0.weight": torch.randn(32, 16)}
    torch.testing.assert_close(*(torch.func.functional_call(model, other, x) for model in (accelerated, dense)))
    packed = {
        "0.weight": astra_fx.accelerate(utils.prune_by_magnitude_(models.create_mlp(seed=1), "0.weight"), force=True)[
            0
        ].weight
    }
    torch.testing.assert_close(*(torch.func.functional_call(model, packed, x) for model in (accelerated, dense)))
    with torch.no_grad():
        torch.testing.assert_close(*(torch.func.jvp(model, (x,), (x,)) for model in (accelerated, dense)))
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x)
            torch.testing.assert_close(*(forward_ad.unpack_dual(model(dual)).tangent for model in (accelerated, dense)))


def test_accelerate_and_forward_work_in_inference_mode():
    dense, accelerated, x = create_mlp_pair()
    with torch.inference_mode():
        assert utils.has_same_state(accelerated, dense)
        inference_model = astra_fx.accelerate(copy.deepcopy(dense), x, force=True)
        torch.testing.assert_close(inference_model(x), dense(x))
        assert inference_model[0].weight.T[0].equal(dense[0].weight.T[0])
    with torch.no_grad():
        torch.testing.assert_close(inference_model(x), dense(x))
    assert utils.has_same_state(inference_model, dense)


def test_accelerated_model_runs_in_spawned_process():
    dense, accelerated, x = create_mlp_pair()
    process = torch.multiprocessing.get_context("spawn").Process(
        target=utils.assert_output_close, args=(accelerated, x, dense(x).detach())
    )
    process.start()
    process.join(120)
    assert process.exitcode == 0


def test_autocast_keyword_input_and_dtype_errors_match_dense_layer():
    dense, accelerated, x = create_mlp_pair()
    with torch.autocast("cpu"):
        torch.testing.assert_close(accelerated[0](x), dense[0](x), atol=0.02, rtol=0.02)
    assert accelerated[0](input=x).equal(accelerated[0](x))
    for invalid_input in (x.long(), x.double(), x.bfloat16()):
        with pytest.raises(RuntimeError, match="dtype"):
            accelerated[0](invalid_input)
    with pytest.raises(TypeError):
        accelerated[0](x=x)


def test_accelerate_infers_pattern_of_layer_replaced_after_planning():
    model = models.create_convnet().eval()
    astra_fx.prune(model, [torch.randn(8, 3, 8, 8)])
    fused = nn.Conv2d(16, 64, 3, padding=1)
    fused.load_state_dict(nn.utils.fuse_conv_bn_eval(model[3], model[4]).state_dict())
    model[3], model[4] = fused, nn.Identity()
    assert astra_fx.report(model)["3.weight"].pattern == "2:4"
    assert astra_fx.report(astra_fx.accelerate(model, force=True))["3.weight"].kernel


def test_quantized_convolutions_are_benchmarked_channels_last(monkeypatch):
    model, inputs = models.create_quantized_model("resnet")
    layouts, forward = set(), PackedModule.forward

    def record_layout(layer, x):
        if x.dim() == 4:
            layouts.add(x.is_contiguous(memory_format=torch.channels_last))
        return forward(layer, x)

    monkeypatch.setattr(PackedModule, "forward", record_layout)
    astra_fx.accelerate(model, inputs)
    assert layouts == {True}
