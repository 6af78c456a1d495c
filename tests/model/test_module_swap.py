"""A layer that another library replaces keeps its plan and its zeros."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import astra_fx
from tests import models, utils


class Wrapper(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.matrix, self.bias = layer.weight, layer.bias

    def forward(self, x):
        return F.linear(x, self.matrix, self.bias)


def prepare_qat(model):
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    quantize_(model, QATConfig(weight_config=IntxFakeQuantizeConfig(torch.int8, "per_channel"), step="prepare"))


def swap_by_setattr(model):
    model[2] = Wrapper(model[2])


def swap_in_modules_dict(model):
    model._modules["2"] = Wrapper(model[2])


@pytest.mark.parametrize("swap", [prepare_qat, swap_by_setattr, swap_in_modules_dict])
def test_module_swap_preserves_the_mask(swap):
    model = astra_fx.sparsify(utils.prune_by_magnitude_(models.create_mlp(), "2.weight"), method="fixed")
    weight = model[2].weight
    swap(model)
    gc.collect()
    models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), 5)
    assert utils.is_2_4(weight)
    assert len(astra_fx.verify(model).sparse) == 1
    if swap is not swap_in_modules_dict:
        assert [row.pattern for row in astra_fx.report(astra_fx.finalize(model)).rows] == [None, "2:4", None]
