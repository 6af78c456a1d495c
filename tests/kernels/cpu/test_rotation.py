"""The transform on the way into the CPU loop."""

import copy

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.model.rotated import Rotated
from tests import utils


def rotated_layer(size, dtype=torch.float32):
    layer = nn.Linear(192, 70)
    utils.apply_n_m_mask_(layer.weight, "2:4")
    Rotated.convert_layer(layer, nn.Parameter(torch.randn(192 // size, size, size) / size**0.5), 1)
    return layer.to(dtype)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("size", [8, 16, 48, 64])
@torch.no_grad()
def test_it_gives_the_unpacked_layers_output(kind, size, monkeypatch):
    layer = rotated_layer(size, torch.bfloat16 if kind == "bfloat16" else torch.float32)
    if kind == "int8":
        astra_fx.quantize(layer, [torch.randn(512, 192)])
    packed = astra_fx.accelerate(copy.deepcopy(layer), force=True)
    if size > 8:
        monkeypatch.setattr("astra_fx.kernels.cpu.gemm.multiply_block_diagonal", None)  # It has to be fused.
    for tokens in (1, 5, 6, 13, 150):
        x = torch.randn(tokens, 192).to(layer.transform.dtype)
        assert utils.compute_relative_error(packed(x), layer(x)) < (1e-5 if kind == "float32" else 0.02)
    x[3, 100] = torch.nan
    assert packed(x).isnan().any(1).nonzero().flatten().tolist() == [3]


def test_gradients_and_a_changed_transform_are_followed():
    layer, x = rotated_layer(16), torch.randn(4, 192)
    packed = astra_fx.accelerate(copy.deepcopy(layer), force=True)
    for own in (layer, packed):
        own.transform.data *= 2
        own(x).square().sum().backward()
    torch.testing.assert_close(packed.transform.grad, layer.transform.grad, rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        assert utils.compute_relative_error(packed(x), layer(x)) < 1e-5


def test_accelerate_times_the_transform():
    layer = astra_fx.accelerate(rotated_layer(64), torch.randn(64, 192), force=True)
    assert "to the time of their kernels" in str(astra_fx.report(layer))
