"""Distinguishing trained weights from newly initialized ones."""

import pytest
import torch
from torch import nn

from astra_fx.sparsity.pretrained_detection import is_likely_trained
from tests import models


def initialize_fused_(weight):
    for part, std in zip(weight.chunk(3), (0.02, 0.2, 0.005), strict=False):
        part.normal_(std=std)


INITS = [
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.orthogonal_,
    nn.init.kaiming_uniform_,
    nn.init.trunc_normal_,
    nn.init.zeros_,
    nn.init.ones_,
    initialize_fused_,
]


@pytest.mark.parametrize("init", INITS, ids=lambda init: init.__name__)
@pytest.mark.parametrize("shape", [(1, 40), (8, 16), (48, 16), (32, 32), (768, 256), (64, 1024), (32, 16, 3, 3)])
def test_is_likely_trained_rejects_common_initializations(init, shape):
    weight = torch.empty(shape)
    for _ in range(10):
        init(weight)
        assert not is_likely_trained(weight)


def test_is_likely_trained_accepts_a_trained_weight():
    assert is_likely_trained(models.create_trained_mlp()[2].weight)
    assert is_likely_trained(models.create_trained_mlp()[2].weight.bfloat16().T)


def test_is_likely_trained_accepts_below_chance_correlation():
    assert is_likely_trained(nn.init.orthogonal_(torch.empty(128, 256)) + torch.randn(128, 256) / 20)
