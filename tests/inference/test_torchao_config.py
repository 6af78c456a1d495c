"""`SemiStructuredConfig` under torchao's ``quantize_``, and weights that torchao has quantized."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torchao import quantization
from torchao.core.config import AOBaseConfig
from torchao.quantization import FqnToConfig, PerRow, PerTensor, quantize_
from torchao.utils import TorchAOBaseTensor

import astra_fx
from astra_fx import SemiStructuredConfig
from astra_fx.kernels.packed_tensor import PackedTensor
from tests import models, utils

X = torch.randn(64, 64)


def create_model(*, has_plan=True):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))
    if has_plan:
        astra_fx.prune(model, [X], method="magnitude")
    return model if has_plan else utils.prune_by_magnitude_(model, "0.weight", "2.weight")


def list_packed_names(model):
    return [name for name, weight in model.named_parameters() if isinstance(weight, PackedTensor)]


@pytest.mark.parametrize("has_plan", [True, False])
def test_config_packs_sparse_weights_and_rounds_nothing(has_plan, tmp_path):
    model = copy.deepcopy(dense := create_model(has_plan=has_plan))
    assert isinstance(SemiStructuredConfig(), AOBaseConfig)
    for _ in range(2):
        quantize_(model, SemiStructuredConfig())
    for packed in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).half().float()):
        assert list_packed_names(packed) == ["0.weight", "2.weight"]
        assert isinstance(packed[0].weight, TorchAOBaseTensor)
    assert model[0].weight.dequantize().equal(dense[0].weight)
    assert astra_fx.report(model)["0.weight"].kernel == "CPU 2:4"
    torch.testing.assert_close(model(X), dense(X))
    astra_fx.save(model, tmp_path / "packed.safetensors")
    assert utils.has_same_state(astra_fx.load(create_model(), tmp_path / "packed.safetensors"), dense)


@pytest.mark.parametrize(
    ("config", "filter_fn", "expected"),
    [
        (SemiStructuredConfig(), lambda module, name: name == "2", ["2.weight"]),
        (FqnToConfig({"0": SemiStructuredConfig()}), None, ["0.weight"]),
        (FqnToConfig({r"re:2\..*": SemiStructuredConfig()}), None, ["2.weight"]),
        (FqnToConfig({"re:[024]": SemiStructuredConfig(), "0": None}), None, ["2.weight"]),
    ],
    ids=["filter_fn", "module", "parameters", "exception"],
)
def test_config_follows_the_selection(config, filter_fn, expected):
    quantize_(model := create_model(), config, filter_fn)
    assert list_packed_names(model) == expected


@pytest.mark.parametrize("has_plan", [True, False])
def test_config_rejects_a_violated_pattern(has_plan):
    model = create_model(has_plan=has_plan)
    model[0].weight.data[5, 8:12] = 1
    with pytest.raises(ValueError, match=r"cannot pack a Linear of the shape \[64, 64\]: weight .*5"):
        quantize_(model, SemiStructuredConfig())
    assert not list_packed_names(model)


def test_config_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="2:5:7"):
        SemiStructuredConfig("2:5:7")
    with pytest.raises(ValueError, match="layers with a weight, got a ReLU"):
        quantize_(create_model(), SemiStructuredConfig(), lambda module, name: name == "1")
    with pytest.raises(ValueError, match="compute capability"):
        quantize_(create_model(), SemiStructuredConfig(float8=True))


@torch.no_grad()
def test_config_packs_the_cores_of_rotated_layers():
    model, inputs = models.create_rotated_model()
    expected = utils.compute_output(model, inputs)
    quantize_(model, SemiStructuredConfig())
    assert any(name.endswith("core.weight") for name in list_packed_names(model))
    assert utils.compute_relative_error(utils.compute_output(model, inputs), expected) < 1e-4


@torch.no_grad()
def test_packed_model_compiles_and_exports():
    quantize_(model := create_model(), SemiStructuredConfig())
    torch.compiler.reset()
    assert torch.compile(model, backend="aot_eager", fullgraph=True)(X).equal(model(X))
    program = torch.export.export(model, (X,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert str(program.graph).count("astra_fx.packed_matmul") == 2
    assert not any([] in node.args for node in program.graph.nodes if node.op == "call_function")  # For AOTInductor.
    assert program.module()(X[:5]).equal(model(X[:5]))


@pytest.mark.gpu
@torch.no_grad()
def test_packed_model_moves_between_devices():
    quantize_(model := create_model().bfloat16(), SemiStructuredConfig())
    expected = model(X.bfloat16())
    for device, kernel in (("cuda", "cuSPARSELt"), ("cpu", "CPU 2:4")):
        assert astra_fx.report(model.to(device))["0.weight"].kernel == kernel
        assert isinstance(model[0].weight, TorchAOBaseTensor)
        assert utils.compute_relative_error(model(X.to(device, torch.bfloat16)).cpu(), expected) < 0.02


@pytest.mark.gpu
@torch.no_grad()
def test_packed_model_runs_in_aot_inductor(tmp_path):
    model, x = create_model().to("cuda", torch.bfloat16), X.to("cuda", torch.bfloat16)
    astra_fx.quantize(model, [x], include="2")
    quantize_(model, SemiStructuredConfig())
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    assert utils.compute_relative_error(torch._inductor.aoti_load_package(path)(x[:9]), model(x[:9])) < 0.02


def quantize_to_float8(model, granularity):
    """Create the tensors of ``Float8DynamicActivationFloat8WeightConfig``, which itself requires a GPU."""
    from torchao.quantization.quantize_.workflows import Float8Tensor, QuantizeTensorToFloat8Kwargs

    for layer in model[::2]:
        activations = QuantizeTensorToFloat8Kwargs(granularity=granularity)
        weight = Float8Tensor.from_hp(layer.weight.detach(), granularity=granularity, act_quant_kwargs=activations)
        layer.weight = nn.Parameter(weight, requires_grad=False)


def apply_config(name, **options):
    return lambda model: quantize_(model, getattr(quantization, name)(set_inductor_config=False, **options))


TORCHAO_RECIPES = {
    "int8": (apply_config("Int8DynamicActivationInt8WeightConfig"), "int8", "CPU sparse int8"),
    "int8 weight-only": (apply_config("Int8WeightOnlyConfig"), None, "CPU 2:4"),
    "float8 weight-only": (apply_config("Float8WeightOnlyConfig"), None, "CPU 2:4"),
    "float8 per row": (lambda model: quantize_to_float8(model, PerRow()), "float8", "CPU 2:4"),
    "float8 per tensor": (lambda model: quantize_to_float8(model, PerTensor()), "float8", "CPU 2:4"),
}


@pytest.mark.parametrize("has_plan", [True, False])
@pytest.mark.parametrize("recipe", TORCHAO_RECIPES)
@torch.no_grad()
def test_model_that_torchao_quantized_is_saved_and_accelerated_unchanged(recipe, has_plan, tmp_path):
    quantize_model, dtype_name, kernel = TORCHAO_RECIPES[recipe]
    quantize_model(model := create_model(has_plan=has_plan))
    weights = [layer.weight.dequantize() for layer in model[::2]]
    astra_fx.save(model, tmp_path / "packed.safetensors")
    assert type(model[0].weight).__module__.startswith("torchao")
    loaded = astra_fx.load(create_model(), tmp_path / "packed.safetensors")
    quantize_(configured := copy.deepcopy(model), SemiStructuredConfig())
    for result in (loaded, configured, astra_fx.accelerate(model, force=True)):
        torch.testing.assert_close([layer.weight.dequantize() for layer in result[::2]], weights, atol=0, rtol=1e-6)
        row = astra_fx.report(result)["2.weight"]
        assert (row.int8, row.float8) == (dtype_name == "int8", dtype_name == "float8")
    for result in (configured, model):
        assert astra_fx.report(result)["0.weight"].kernel == kernel
        assert utils.compute_relative_error(result[:4](X), loaded[:4](X)) < 0.02
        assert "kernel=" in repr(result)


def test_torchao_weight_that_no_kernel_takes_is_kept():
    TORCHAO_RECIPES["int8 weight-only"][0](model := create_model())
    weight, description = model[0].weight, repr(model)
    assert "runs dense" in str(astra_fx.report(astra_fx.accelerate(model)))
    assert model[0].weight is weight
    assert repr(model) == description


@torch.no_grad()
def test_int8_weight_from_torchao_keeps_its_minimum_value_on_cuda_kernels(cuda_device):
    model = create_model().to(cuda_device, torch.bfloat16)
    TORCHAO_RECIPES["int8"][0](model)
    assert model[0].weight.qdata.min() == -128
    x = X.to(cuda_device, torch.bfloat16)
    expected = model[0](x)
    quantize_(model, SemiStructuredConfig())
    assert astra_fx.report(model)["0.weight"].kernel == "cuSPARSELt int8"
    assert utils.compute_relative_error(model[0](x), expected) < 0.02
