import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import astra_fx
from astra_fx.kernels.cpu import isa
from astra_fx.kernels.packed_tensor import PackedTensor
from tests import utils

pytestmark = pytest.mark.skipif(not isa.get_host_isa(), reason="the kernel cannot serve this CPU")


def create_layers(layer):
    dense = utils.prune_by_magnitude_(layer, "weight")
    return dense, astra_fx.accelerate(copy.deepcopy(dense), force=True)


@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": (1, 2)}, {"padding": "same", "dilation": 3}], ids=str)
def test_functional_convolution_runs_on_the_kernel(options, monkeypatch):
    (dense, packed), x = create_layers(nn.Conv2d(8, 6, (3, 2))), torch.randn(2, 8, 9, 9)
    monkeypatch.setattr(PackedTensor, "to_dense_tensor", None)
    torch.testing.assert_close(*(F.conv2d(x, layer.weight, layer.bias, **options) for layer in (packed, dense)))


def test_pointwise_convolution_survives_deepcopy_and_pickle():
    (_, packed), x = create_layers(nn.Conv2d(8, 6, 1)), torch.randn(2, 8, 5, 5)
    for duplicate in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert duplicate.weight.kernel_name == packed.weight.kernel_name
        assert duplicate(x).equal(packed(x))


def test_exported_program_propagates_gradients():
    (dense, packed), x = create_layers(nn.Linear(16, 8)), torch.randn(4, 16)
    exported = torch.export.export(packed.requires_grad_(False), (x,)).module()
    x.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(layer(x).square().sum(), x) for layer in (exported, dense)))


@pytest.mark.parametrize("factor", [0.01, 2, 10])
@torch.no_grad()
def test_int8_convolution_is_accurate_outside_the_calibration_range(factor):
    layer, x = (
        utils.prune_by_magnitude_(nn.Conv2d(16, 32, 3, padding=1, bias=False), "weight"),
        torch.randn(8, 16, 8, 8),
    )
    astra_fx.quantize(layer, [x])
    expected = layer(factor * x)
    assert 1e-4 < utils.compute_relative_error(astra_fx.accelerate(layer)(factor * x), expected) < 0.02
