"""Lowering of specs, with sparsekit's operators as the reference."""

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.sparsity.scopes import compute_support
from tests import models

sk = pytest.importorskip("sparsekit")


def create_block_spec(parameter, shape):
    return sk.BlockSpec(sk.View.from_existing(parameter), shape)


SPECS = {
    "2:4": lambda a, b: sk.ScopeSpec(create_block_spec(a, (1, 1)), (1, 4)),
    "short scope": lambda a, b: sk.ScopeSpec(create_block_spec(a, (2, 2)), (2,)),
    "strided view": lambda a, b: sk.ScopeSpec(sk.BlockSpec(sk.View(a, (32, 8, 2), (16, 1, 8)), (1, 1, 2)), (1, 4, 1)),
    "coupled scopes": lambda a, b: sk.ScopeCoupling(
        [sk.ScopeSpec(create_block_spec(a, (1, 2)), (1, 8)), sk.ScopeSpec(create_block_spec(b, (8, 1)), (4, 1))],
        [(0, 1), (1, 0)],
    ),
    "coupled blocks": lambda a, b: sk.ScopeSpec(
        sk.BlockCoupling([create_block_spec(a, (1, 16)), create_block_spec(b, (32, 1))], [(0, 1), (1, 0)]), (8, 1)
    ),
}


@pytest.mark.parametrize("spec_name", SPECS)
def test_to_layouts_matches_sparsekit_hard_threshold(spec_name):
    spec = SPECS[spec_name](nn.Parameter(torch.randn(32, 16)), nn.Parameter(torch.randn(32, 32) / 2))
    tensors, layouts = zip(*astra_fx.Keep(spec, 2).to_layouts("pool"), strict=True)
    masks = compute_support(layouts, [tensor.detach().abs() for tensor in tensors])
    spec.hard_threshold(nnz=2)
    for tensor, mask in zip(tensors, masks, strict=True):
        assert mask.equal(tensor != 0)


@pytest.mark.parametrize("spec_name", SPECS)
def test_sparsify_trains_to_the_pattern_of_a_spec(spec_name):
    model = models.create_mlp()
    spec = SPECS[spec_name](model[0].weight, model[2].weight)
    astra_fx.sparsify(model, astra_fx.Keep(spec, 2), steps=60, compile=False)
    models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), 60)
    assert astra_fx.verify(astra_fx.finalize(model))
    assert ((spec.block_norms(None) != 0).sum(-1) == 2).all()


def test_sparsify_rejects_invalid_specs():
    model = models.create_mlp()
    with pytest.raises(ValueError, match="not a parameter of this model"):
        astra_fx.sparsify(model, SPECS["2:4"](nn.Parameter(torch.ones(4, 4)), None))
    with pytest.raises(ValueError, match="exactly once"):
        astra_fx.sparsify(model, sk.ScopeSpec(sk.BlockSpec(sk.View(model[0].weight, (32, 8), (16, 1)), (1, 1)), (1, 4)))
    with pytest.raises(ValueError, match="between 1 and 3"):
        astra_fx.sparsify(model, astra_fx.Keep(SPECS["2:4"](model[0].weight, None), 4))
