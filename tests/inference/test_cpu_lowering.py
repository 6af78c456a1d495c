"""How many native calls a model becomes."""

import pytest
import torch

import astra_fx
from astra_fx.kernels.packed_tensor import PackedTensor
from tests import models, utils
from tests.inference.fusion.harness import (
    RecordingBackend,
    describe_programs,
    list_operators,
    list_programs,
    requires_cpu_kernels,
)

pytestmark = requires_cpu_kernels


@torch.no_grad()
def test_encoder_is_one_program_at_any_size():
    backend, model = RecordingBackend(), astra_fx.accelerate(models.create_quantized_model("bert")[0], force=True).bert
    compiled = backend.compile(model)
    for batch_size, length in [(4, 12), (3, 9), (2, 30), (7, 5)]:
        mask = (torch.arange(length) < 4 + torch.arange(batch_size)[:, None]).long()
        inputs = torch.randint(3, 64, (batch_size, length)), mask
        assert utils.compute_relative_error(compiled(*inputs)[0], model(*inputs)[0]) < 0.01
    encoder = ["norm", *[3, "attention", 1, "norm", 1, 1, "norm"] * 2]
    assert [describe_programs(graph) for graph in backend.graphs] == [[encoder, [1]]] * 2  # Static, then dynamic.
    assert list_operators(backend.graphs[1]).count("where") == 1
    assert list_programs(backend.graphs[1])[0][2].allow_int16


@torch.no_grad()
def test_resnet_body_is_one_program_and_propagates_nans():
    model, inputs = models.create_quantized_model("resnet")
    backend, model, pixels = RecordingBackend(), astra_fx.accelerate(model, force=True).resnet, inputs["pixel_values"]
    compiled = backend.compile(model)
    for x in (pixels, pixels.where(torch.rand(4, 3, 16, 16) < 0.999, torch.nan)):
        torch.testing.assert_close(compiled(x)[0], model(x)[0], atol=0.03, rtol=0.03, equal_nan=True, check_stride=True)
    assert sum(describe_programs(backend.graphs[0])[-1]) == 11
    assert not {"relu", "_native_batch_norm_legit_no_training"} & set(list_operators(backend.graphs[0]))


@pytest.mark.parametrize(
    ("name", "first_layer", "mlp"), [("llama", ["norm", 3], [1, 1, 1]), ("gpt2", ["norm", 1], [1, 1])]
)
@torch.no_grad()
def test_decoder_layer_is_one_program(name, first_layer, mlp):
    model, inputs = models.create_quantized_model(name)
    backend, model = RecordingBackend(), astra_fx.accelerate(model, force=True)
    inputs["attention_mask"] = torch.ones(4, 12, dtype=torch.long)
    assert (
        utils.compute_relative_error(
            utils.compute_output(backend.compile(model), inputs), utils.compute_output(model, inputs)
        )
        < 0.02
    )
    layer = ["attention", 1, "norm", *mlp]
    assert describe_programs(backend.graphs[0]) == [first_layer, layer + first_layer, [*layer, "norm", 1]]
    assert "tanh" not in list_operators(backend.graphs[0])
    assert isinstance(model.get_input_embeddings().weight, PackedTensor) == (name == "gpt2")


@torch.no_grad()
def test_single_query_attention_is_outside_the_programs():
    backend, model = RecordingBackend(), astra_fx.accelerate(models.create_quantized_model("llama")[0], force=True)
    inputs = {"input_ids": torch.tensor([[5], [7]])}
    actual, expected = utils.compute_output(backend.compile(model), inputs), utils.compute_output(model, inputs)
    assert utils.compute_relative_error(actual, expected) < 0.02
    assert list_operators(backend.graphs[0]).count("multi_head_attention") == 2
    assert describe_programs(backend.graphs[0])[1] == [1, "norm", 1, 1, 1, "norm", 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_siblings_transform_their_input_once(dtype):
    model, inputs = models.create_rotated_model(size=16)
    astra_fx.quantize(model.to(dtype), [inputs])
    expected, backend = utils.compute_output(model, inputs), RecordingBackend()
    assert (
        utils.compute_relative_error(
            utils.compute_output(backend.compile(astra_fx.accelerate(model, force=True)), inputs), expected
        )
        < 0.05
    )
    stages = [stage for program in describe_programs(backend.graphs[0]) for stage in program]
    assert (stages.count(3), stages.count(2), stages.count("attention")) == (2, 2, 2)
