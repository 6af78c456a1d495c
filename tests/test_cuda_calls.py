"""Every public call with the model on a GPU, in each dtype."""

import copy

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx._utils.model_calls import move_to_device
from astra_fx.cli import main
from tests import models, utils
from tests.integrations.checkpoints import LINES, SHORT_RUN_OPTIONS, save_checkpoint

pytestmark = pytest.mark.gpu
parametrize_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def create_model_and_data(name, dtype, device="cuda"):
    """Return a model on ``device``, and batches in host memory as a DataLoader yields them."""
    data = [
        {key: tensor.to(dtype) if tensor.is_floating_point() else tensor for key, tensor in batch.items()}
        for batch in models.create_batches(name)
    ]
    return models.create_model(name)[0].eval().to(device, dtype), data


@parametrize_dtype
@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("resnet", {}), ("bert", {"rotate": 8})])
def test_pruned_model_round_trips_through_packed_file(name, options, dtype, tmp_path):
    model, data = create_model_and_data(name, dtype)
    dense, inputs = copy.deepcopy(model), move_to_device(data[0], "cuda")
    astra_fx.prune(model, data, **options)
    astra_fx.distill(model, dense, data, steps=3, journal=tmp_path)
    astra_fx.quantize(model, data)
    astra_fx.save(model, tmp_path / "packed.safetensors")
    accelerated = astra_fx.accelerate(astra_fx.load(dense, tmp_path / "packed.safetensors"))
    assert astra_fx.verify(accelerated)
    assert astra_fx.report(accelerated).coverage > 0.3
    assert (
        utils.compute_relative_error(utils.compute_output(accelerated, inputs), utils.compute_output(model, inputs))
        < 0.05
    )


@parametrize_dtype
@pytest.mark.parametrize(
    "options", [{}, {"rotate": 8}, {"pattern": "60%/global"}, {"permute": True}, {"method": "sparsegpt"}], ids=str
)
def test_prune_keeps_offloaded_model_in_host_memory(options, dtype):
    model, data = create_model_and_data("llama", dtype, "cpu")
    astra_fx.prune(model, data, device="cuda", **options)
    assert astra_fx.verify(model)
    assert all(tensor.is_cpu and tensor.dtype == dtype for tensor in model.parameters())


@parametrize_dtype
def test_accept_shrink_and_export_onnx_run_on_cuda(dtype, tmp_path):
    model, x = models.create_mlp().to("cuda", dtype), torch.randn(64, 16).to("cuda", dtype)
    astra_fx.prune(model, [x], accept=lambda candidate: len(astra_fx.verify(candidate).sparse) < 2)
    path = astra_fx.export_onnx(model, (x,), tmp_path / "model.onnx", check=dtype != torch.bfloat16)
    assert len(astra_fx.verify(path).sparse) == 1
    astra_fx.prune(model := models.create_mlp().to("cuda", dtype), [x], "50%/channel")
    assert astra_fx.shrink(model, (x,))[0].out_features == 16


@parametrize_dtype
@pytest.mark.parametrize("pretrained", [False, True])
def test_sparsify_trains_on_cuda(dtype, pretrained):
    model = astra_fx.sparsify(models.create_mlp().to("cuda", dtype), steps=60, pretrained=pretrained)
    optimizer, ema_model = (
        torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
        models.create_mlp().to("cuda", dtype),
    )
    for step in range(60):
        x, y = (tensor.to("cuda", dtype) for tensor in models.create_batch(step))
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    assert astra_fx.verify(model)
    astra_fx.copy_pattern(astra_fx.finalize(model), ema_model)
    assert astra_fx.verify(ema_model)


@parametrize_dtype
@pytest.mark.parametrize(
    "options", [[], ["--offload", "--int8", "--rotate", "8", "--max-drop", "50"]], ids=["plain", "offload"]
)
def test_commands_run_on_cuda(dtype, options, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(LINES))
    data, output_directory = ["--data", str(tmp_path / "text.txt"), *SHORT_RUN_OPTIONS], str(tmp_path / "out")
    source = str(save_checkpoint(tmp_path / "dense", "qwen3", dtype))
    assert main(["prune", source, "--out", output_directory, "--distill-steps", "2", "--debug", *data, *options]) == 0
    assert main(["eval", output_directory, "--debug", *data]) == 0
    assert main(["bench", output_directory, "--debug", "--no-compile", *data]) == 0
    model = astra_fx.from_pretrained(output_directory, device="cuda")
    assert model.generate(torch.tensor([[3, 4]], device="cuda"), min_new_tokens=2, max_new_tokens=2).shape == (1, 4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_prune_on_two_devices_succeeds_or_raises_clear_error():
    model, x = models.create_mlp().to("cuda:0"), torch.randn(64, 16)
    model[2:].to("cuda:1")
    model[1].register_forward_hook(lambda _, args, y: y.to("cuda:1"))
    with pytest.raises(ValueError, match="need one device"):
        astra_fx.prune(model, [x], "60%/global")
    with pytest.raises(ValueError, match="need one device"):
        astra_fx.sparsify(copy.deepcopy(model), "60%/global")
    with pytest.raises(ValueError, match="spread over devices"):
        astra_fx.prune(model, [x], device="cuda:0")
    astra_fx.prune(model, [x])
    assert astra_fx.verify(model)


def test_threshold_update_does_not_synchronize():
    model = astra_fx.sparsify(models.create_mlp().cuda(), steps=10**5, warmup=0, every=1, compile=False)
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(1e-3, device="cuda"), fused=True)
    model(torch.randn(8, 16, device="cuda")).sum().backward()
    for _ in range(4):
        optimizer.step()
    with utils.OperatorRecorder() as operators:
        optimizer.step()
    assert model[0].search.lam.max() > 0
    assert "_local_scalar_dense" not in operators.names


@pytest.mark.filterwarnings("error:astra_fx cannot compile")
@pytest.mark.parametrize("pattern", ["2:4", "90%", "50%/4x4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled_step_matches_the_eager_one(pattern, dtype):
    layers = [nn.Linear(256, 128).to("cuda", dtype)]
    layers.append(copy.deepcopy(layers[0]))
    for layer, is_compiled in zip(layers, (True, False), strict=True):
        astra_fx.sparsify(layer, pattern, steps=40, compile=is_compiled)
        optimizer = torch.optim.AdamW(layer.parameters(), 1e-3, fused=True)
        generator = torch.Generator("cuda").manual_seed(0)
        for _ in range(40):
            layer.weight.grad = torch.randn(128, 256, generator=generator, device="cuda", dtype=dtype)
            optimizer.step()
        assert astra_fx.verify(layer)
    assert utils.compute_relative_error(layers[0].weight, layers[1].weight) < 0.1
