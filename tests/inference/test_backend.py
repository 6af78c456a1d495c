"""``torch.compile`` of accelerated models, with the ``astra`` backend and with others."""

# ruff: noqa: F811 - fixtures are imported
import copy
import io

import pytest
import torch
import torch.nn.functional as F

import astra_fx
from astra_fx.inference import backend
from astra_fx.kernels.packed_tensor import PackedTensor
from tests import models, utils
from tests.inference.fusion.harness import create_mlps, programs, requires_cpu_kernels, without_compiler  # noqa: F401

pytestmark = requires_cpu_kernels


@pytest.fixture(autouse=True)
def _reset_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize(("name", "compiler"), [("t5", "aot_eager"), ("qwen3", "astra"), ("resnet", "astra")])
@torch.no_grad()
def test_compiled_model_matches_dense_and_follows_its_weights(name, compiler, programs):
    dense, inputs = models.create_model(name)
    astra_fx.prune(models.randomize_biases(dense), [inputs], method="magnitude", tune=0)
    packed = astra_fx.accelerate(copy.deepcopy(dense), force=True)
    inputs |= {} if name == "resnet" else {"use_cache": False}  # torch 2.11 cannot trace the creation of T5's cache.
    compiled = torch.compile(packed, backend=compiler, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(
            utils.compute_output(compiled, inputs), utils.compute_output(dense, inputs), atol=2e-5, rtol=1e-4
        )
        packed.load_state_dict({key: 0.5 * value for key, value in dense.state_dict().items()})
        dense.load_state_dict(packed.state_dict())
    assert bool(programs) == (compiler == "astra")


@pytest.mark.usefixtures("without_compiler")
@torch.no_grad()
def test_fused_graph_runs_without_a_cpp_compiler(programs):
    dense, packed, x = create_mlps()
    compiled = torch.compile(lambda x: packed[2](F.gelu(packed[0](x))).tanh(), backend="astra", fullgraph=True)
    torch.testing.assert_close(compiled(x), dense[2](F.gelu(dense[0](x))).tanh())
    assert [len(program.instructions) for program in programs] == [2]


@pytest.mark.usefixtures("without_compiler")
@torch.no_grad()
def test_functional_linear_uses_the_packed_weight(programs):
    dense, packed, x = create_mlps()
    compiled = torch.compile(lambda x: F.linear(x, packed[0].weight).relu(), backend="astra", fullgraph=True)
    torch.testing.assert_close(compiled(x), F.linear(x, dense[0].weight).relu())
    assert [program.instructions[0].stage.activations for program in programs] == [("relu",)]


@pytest.mark.usefixtures("without_compiler")
def test_gradients_flow_through_a_compiled_model():
    dense, packed, x = create_mlps()
    compiled = torch.compile(packed, backend="astra", fullgraph=True)
    actual, expected = (
        torch.autograd.grad(function(x.requires_grad_()).square().sum(), (x, model[0].bias))
        for function, model in ((compiled, packed), (dense, dense))
    )
    torch.testing.assert_close(actual, expected)


def test_only_packed_graphs_without_gradients_are_fused():
    dense, packed, x = create_mlps()
    decisions = []

    def record_decision(module, _):
        decisions.append(backend._is_packed_inference_graph(module))
        return module

    for model, is_grad_enabled in ((packed, False), (packed, True), (dense, False)):
        with torch.set_grad_enabled(is_grad_enabled):
            torch.compile(model, backend=record_decision)(x)
    assert decisions == [True, False, False]


@pytest.mark.usefixtures("without_compiler")
def test_backend_completes_the_plan_in_training():
    model, x = astra_fx.sparsify(models.BareLinear(), steps=20, exclude="last"), torch.randn(8, 32)
    forward = torch.compile(model.forward, backend="astra")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(20):
        optimizer.zero_grad()
        forward(x).square().mean().backward()
        optimizer.step()
    assert utils.is_2_4(model.first)
    assert utils.is_2_4(model.second, axis=0)


@pytest.mark.usefixtures("without_compiler")
@torch.no_grad()
def test_no_guard_runs_python_for_a_packed_weight_and_a_replaced_weight_is_followed(monkeypatch):
    dense, packed, x = create_mlps()
    compiled = torch.compile(lambda x: packed(x), backend="astra", fullgraph=True)
    compiled(x)
    with monkeypatch.context() as patch:
        patch.setattr(PackedTensor, "__tensor_flatten__", lambda _: pytest.fail("a guard flattened a packed weight"))
        torch.testing.assert_close(compiled(x), dense(x))
    dense[0].weight *= 2
    for weight in (astra_fx.accelerate(copy.deepcopy(dense), force=True)[0].weight, dense[0].weight):
        packed[0]._parameters["weight"] = weight  # As functional_call does.
        torch.testing.assert_close(compiled(x), dense(x))


def test_exported_program_has_the_packed_size_reloads_and_has_gradients(tmp_path):
    model, x = models.create_mlp(512, 512).requires_grad_(False), torch.randn(8, 512)
    astra_fx.prune(model, [x], method="magnitude", tune=0)
    astra_fx.quantize(model, [x])
    path, file = tmp_path / "model.astra.safetensors", io.BytesIO()
    astra_fx.save(model, path)
    torch.export.save(torch.export.export(astra_fx.accelerate(model, force=True), (x,)), file)
    assert len(file.getvalue()) < 1.2 * path.stat().st_size
    reloaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert torch.equal(reloaded(x), model(x))
    actual, expected = (torch.autograd.grad(function(x.requires_grad_()).sum(), x) for function in (reloaded, model))
    torch.testing.assert_close(actual, expected)
