import pytest
import torch
import torch.nn.functional as F

import astra_fx
from tests import models, utils


def compute_2_4_mask(weight):
    groups = weight.detach().abs().view(-1, 4)
    return (groups >= groups.sort().values[:, 2:3]).view_as(weight)


@pytest.mark.parametrize("method", ["asp", "srste", "gmp", "iht"])
@pytest.mark.parametrize("pattern", ["2:4", "80%/global", "50%/4x4"])
def test_baseline_ends_exactly_sparse(method, pattern):
    model = astra_fx.sparsify(models.create_mlp(), pattern, method=method, steps=100)
    assert models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), 100) < 0.1
    assert astra_fx.verify(model)
    assert model[0].search.state.frozen


def test_asp_prunes_once_by_magnitude():
    model = astra_fx.sparsify(models.create_mlp(), method="asp", warmup=0, steps=30)
    models.train_mlp(model, torch.optim.Adam(model.parameters(), 3e-2), 30)
    assert (model[2].weight != 0).equal(compute_2_4_mask(models.create_mlp()[2].weight))


def test_gmp_follows_cubic_schedule():
    model = astra_fx.sparsify(models.create_mlp(), "80%", method="gmp", warmup=0, freeze=0.5, steps=40, every=1)
    models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), 10)
    assert astra_fx.report(model)["2.weight"].sparsity == pytest.approx(0.8 * (1 - 0.5**3), abs=0.003)


@pytest.mark.parametrize("closure", [False, True])
def test_srste_matches_straight_through_reference(closure):
    model = astra_fx.sparsify(torch.nn.Linear(16, 4, bias=False), method="srste", warmup=0, decay=0.1, steps=100)
    dense = model.weight.detach().clone().requires_grad_()
    optimizer, reference_optimizer = (torch.optim.SGD([weight], 0.3, 0.9) for weight in (model.weight, dense))
    for step in range(20):
        x, y = models.create_batch(step)
        masked = (dense * (compute_2_4_mask(dense) if step else 1)).detach().requires_grad_()  # Unmasked at step 0.
        F.mse_loss(x @ masked.T, y).backward()
        dense.grad = masked.grad + 0.1 * (dense - masked).detach()
        reference_optimizer.step()
        optimizer.zero_grad()
        if closure:
            optimizer.step(lambda x=x, y=y: F.mse_loss(model(x), y).backward())
        else:
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    torch.testing.assert_close(model.weight, dense * compute_2_4_mask(dense))


def test_fixed_mask_preserves_zeros_with_momentum_and_decay():
    model = utils.prune_by_magnitude_(models.create_mlp(), "2.weight")
    model[2].weight.data[:, :3] = 0
    initial_weight = model[2].weight.detach().clone()
    astra_fx.sparsify(model, method="fixed")
    models.train_mlp(model, torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01), 30)
    assert (model[2].weight == 0).equal(initial_weight == 0)
    assert not model[2].weight.equal(initial_weight)
    assert astra_fx.report(astra_fx.finalize(model))["0.weight"].skipped == "has no zeros"
