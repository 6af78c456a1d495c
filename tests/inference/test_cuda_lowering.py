"""The operators that a compiled model runs around each CUDA matmul."""

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.inference.fusion.nodes import find_calls, get_arguments
from astra_fx.kernels.cuda import runtime, tuning
from astra_fx.kernels.cuda.gemm import cuda_gemm
from tests import models, utils
from tests.cuda_mocks import FLOAT8
from tests.inference.fusion.harness import RecordingBackend, list_operators


class GatedBlock(nn.Module):
    """Three siblings read the norm, one of them narrower, as the key is under grouped-query attention."""

    def __init__(self):
        super().__init__()
        self.norm, self.down = nn.RMSNorm(128), nn.Linear(128, 128)
        self.gate, self.up, self.narrow = (nn.Linear(128, size, bias=False) for size in (128, 128, 64))

    def forward(self, x):
        normalized = self.norm(x)
        y = x + self.down(nn.functional.silu(self.gate(normalized)) * self.up(normalized))
        return y[..., :64] + self.narrow(normalized)


def pack_model(model, inputs, dtype, **prune_options):
    if dtype == FLOAT8 and runtime.get_capability(next(model.parameters()).device) < (8, 9):
        pytest.skip("float8 needs compute capability 8.9")
    astra_fx.prune(model.eval().bfloat16(), [inputs], tune=0, **prune_options)
    if dtype:
        astra_fx.quantize(model, [inputs], dtype=dtype)
    return astra_fx.accelerate(model, force=True)


def list_gemms(graph):
    return [get_arguments(node) for node in find_calls(graph, cuda_gemm)]


@pytest.mark.parametrize("dtype", [torch.int8, FLOAT8], ids=str)
@torch.no_grad()
def test_siblings_share_one_quantized_input_at_any_token_count(cuda_device, dtype):
    backend, x = RecordingBackend(), torch.randn(2, 64, 128).to(cuda_device, torch.bfloat16)
    model = pack_model(GatedBlock().to(cuda_device), x, dtype, method="magnitude", include="*")
    compiled = backend.compile(model)
    torch._dynamo.mark_dynamic(x, 1)
    for inputs in (x, x[:, :7].contiguous()):
        assert utils.compute_relative_error(compiled(inputs), model(inputs)) < 0.02
    [graph] = backend.graphs
    gemms = list_gemms(graph)
    assert (len(gemms), len({gemm["x"] for gemm in gemms})) == (4, 2)
    has_epilogue = "torchao" in astra_fx.report(model)["up.weight"].kernel
    assert all((gemm["token_scales"] is not None) == has_epilogue for gemm in gemms)
    assert any(gemm["bias"] is not None for gemm in gemms) == has_epilogue


@torch.no_grad()
def test_bias_and_relu_run_in_the_half_kernel(cuda_device):
    model = utils.prune_by_magnitude_(nn.Sequential(nn.Linear(64, 64), nn.ReLU()), "0.weight")
    backend, x = RecordingBackend(), torch.randn(2, 5, 64).to(cuda_device, torch.float16)
    expected = model.to(x)(x)
    torch.testing.assert_close(backend.compile(astra_fx.accelerate(model, force=True))(x), expected, atol=2e-3, rtol=0)
    [gemm] = list_gemms(backend.graphs[0])
    assert gemm["has_relu"]
    assert gemm["bias"] is not None
    assert not {"add", "relu"} & set(list_operators(backend.graphs[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.int8, FLOAT8], ids=str)
@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("bert", {"rotate": 32})], ids=["llama", "rotated"])
@torch.no_grad()
def test_inductor_with_cuda_graphs_matches_eager(name, options, dtype, monkeypatch):
    monkeypatch.setattr(tuning, "MIN_TUNED_NUMEL", 0)
    model, inputs = models.create_model(name, hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    input_ids = inputs["input_ids"].cuda()
    model = astra_fx.accelerate(
        pack_model(model.base_model.cuda(), input_ids, dtype, **options), force=True, merge=True
    )
    torch.compiler.reset()
    compiled = torch.compile(model, backend="astra", mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        input_ids = input_ids.roll(1)
        assert utils.compute_relative_error(compiled(input_ids, use_cache=False)[0], model(input_ids)[0]) < 0.06
