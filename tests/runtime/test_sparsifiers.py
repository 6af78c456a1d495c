import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.runtime import AlphaController, ASTRASparsifier, EMAController, IHTSparsifier, LambdaController
from tests import models, utils

sparsekit = pytest.importorskip("sparsekit")


def create_scope(linear):
    return sparsekit.ScopeSpec(
        sparsekit.BlockSpec(sparsekit.View.from_existing(linear.weight), (1, 1), "b"), (1, 4), "s"
    )


@pytest.mark.parametrize("size", [8, 512])
def test_astra_sparsifier_runs_published_snippet_at_any_size(size):
    linear = nn.Linear(size, size)
    optimizer, scope = torch.optim.SGD(linear.parameters(), 0.5), create_scope(linear)
    target = utils.prune_by_magnitude_(nn.Linear(size, size), "weight").weight.detach()
    astra = ASTRASparsifier(
        groups=[scope],
        kappas=[2],
        lambdas=LambdaController(),
        ema_grad=EMAController(rho=0.9),
        alphas=AlphaController(default=1.0),
        optimizer=optimizer,
    )
    for _ in range(60):
        linear.weight.grad = linear.weight.detach() - target - 0.05 * target.abs().mean()
        optimizer.step()
        astra.step()
    assert astra.lambdas.get(scope).shape == (size * size // 4,)
    assert astra.lambdas.get(scope).min() > 0
    assert linear.weight[target == 0].norm() < 0.5 * (0.05 * target.abs().mean()) * (size * size / 2) ** 0.5
    assert astra.certificates()[0]["gap"] < 1


@pytest.mark.parametrize("alpha", [0.5, torch.linspace(0.1, 2, 16)])
def test_astra_sparsifier_matches_sparsify(alpha):
    sparsifier_model, sparsify_model = models.create_mlp(), models.create_mlp()
    options = {"spare": False, "position": 0.5}
    optimizer = torch.optim.Adam(sparsifier_model.parameters(), 1e-2)
    scope = create_scope(sparsifier_model[0])
    alphas = AlphaController(9.0)
    alphas.set(scope.block, alpha)
    astra = ASTRASparsifier([scope], [2], LambdaController(beta=0.1), EMAController(0.8), alphas, optimizer, **options)
    models.train_mlp(sparsifier_model, optimizer, 20, on_step=astra.step)
    astra_fx.sparsify(
        sparsify_model, include="0", warmup=0, freeze=None, every=1, alpha=alpha, beta=0.1, rho=0.8, **options
    )
    models.train_mlp(sparsify_model, torch.optim.Adam(sparsify_model.parameters(), 1e-2), 20)
    assert utils.has_same_state(sparsifier_model, sparsify_model)
    assert (sparsify_model[0].weight == 0).any()


def test_iht_sparsifier_projects_freezes_and_unfreezes():
    model = models.create_mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    iht = IHTSparsifier([create_scope(model[2])], [1], optimizer)
    models.train_mlp(model, optimizer, 3, on_step=iht.step)
    support = model[2].weight != 0
    assert (support.view(-1, 4).sum(1) == 1).all()
    iht.freeze_support()
    models.train_mlp(model, optimizer, 20, on_step=iht.step)
    assert (model[2].weight != 0).equal(support)
    iht.unfreeze()
    models.train_mlp(model, optimizer, 20, on_step=iht.step)
    assert not (model[2].weight != 0).equal(support)
