"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import functools

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.kernels.cuda import runtime, scaling
from astra_fx.sparsity.qparams import quantize_rows
from tests import utils
from tests.cuda_mocks import FLOAT8

triton = pytest.importorskip("triton")


@functools.cache
def interpret(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


@pytest.fixture
def device(cuda_device, monkeypatch):
    if cuda_device == "cpu":
        monkeypatch.setattr(runtime, "has_triton", lambda device: True)
        # TRITON_INTERPRET has no effect once Triton is imported.
        monkeypatch.setattr(
            triton.JITFunction, "run", lambda self, *args, **kwargs: interpret(self.fn).run(*args, **kwargs)
        )
        monkeypatch.setattr(
            triton.JITFunction, "__call__", lambda self, *args, **kwargs: interpret(self.fn)(*args, **kwargs)
        )
    return torch.empty(0, device=cuda_device).device


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy warns about the NaNs.
@pytest.mark.parametrize("column_count", [96, 4128])
@pytest.mark.parametrize("dtype", [torch.int8, FLOAT8], ids=str)
def test_kernels_match_the_torch_operators(device, dtype, column_count):
    if dtype == FLOAT8 and (device.type == "cpu" or runtime.get_capability(device) < (8, 9)):
        pytest.skip("float8 needs compute capability 8.9, and the interpreter rounds it incorrectly")
    x = torch.randn(column_count, 5).to(device, torch.float16).T
    x[2], x[3, -1], x[4, 0] = 0, torch.nan, torch.inf
    scales, bias = torch.rand(column_count).to(device) + 0.5, torch.randn(2 * column_count).to(x)[::2]
    values, token_scales = scaling.load_kernels().quantize_tokens(x, scales, dtype)
    expected_values, expected_scales = quantize_rows(x[:3] * scales, dtype)
    torch.testing.assert_close(token_scales[:3], expected_scales)
    assert token_scales[3:].isnan().all()
    assert utils.compute_relative_error(values[:3].float(), expected_values.float()) < 0.005
    for addend in (None, bias):
        y = scaling.load_kernels().scale_product(values[:3].half(), token_scales, scales, addend, torch.float32)
        expected = values[:3].float() * expected_scales[:, None] * scales
        torch.testing.assert_close(y, expected if addend is None else expected + addend)


@pytest.mark.parametrize("is_broken", [False, True])
@torch.no_grad()
def test_eager_layer_launches_the_kernels_unless_they_fail_their_check(device, is_broken, monkeypatch):
    kernel, calls = scaling.load_kernels().scale_product, []

    def record_call(*arguments):
        calls.append(arguments[0].shape)
        return kernel(*arguments) * (-1 if is_broken else 1)

    monkeypatch.setattr(scaling.load_kernels(), "scale_product", record_call)
    monkeypatch.setattr(scaling, "_failures", {})
    layer, x = utils.prune_by_magnitude_(nn.Linear(64, 32), "weight").to(device), torch.randn(3, 64).to(device)
    astra_fx.quantize(layer, [torch.randn(64, 64)])
    expected = layer(x)
    assert utils.compute_relative_error(astra_fx.accelerate(layer, force=True)(x), expected) < 0.02
    assert ((3, 32) in calls) != is_broken
    assert ("Triton was dropped: its result differs" in str(astra_fx.report(layer))) == is_broken
