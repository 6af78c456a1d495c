"""The certificate holds for converged default runs, and for no others."""

import pytest
import torch
import torch.nn.functional as F

import astra_fx
from astra_fx.runtime.sparse_module import get_searches
from tests import models, utils

OPTIMIZERS = {
    "adamw": lambda params: torch.optim.AdamW(params, 1e-2),
    "sgd": lambda params: torch.optim.SGD(params, 0.1, 0.9, weight_decay=1e-4),
    "rmsprop": lambda params: torch.optim.RMSprop(params, 2e-3),
}


def run_training(
    step_count, steps=400, optimizer_name="adamw", create_model=models.create_mlp, row_count=32, **options
):
    model = astra_fx.sparsify(create_model(), steps=steps, **options)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    for step in range(step_count):
        x, y = models.create_batch(step, row_count=row_count)
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    return model, optimizer


def get_certificates(model):
    return [row.certificate for row in astra_fx.report(model).rows if row.pattern]


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
@pytest.mark.parametrize("create_model", [models.create_mlp, models.create_trained_mlp])
def test_certificate_holds_for_converged_default_run(optimizer_name, create_model):
    model, _optimizer = run_training(400, optimizer_name=optimizer_name, create_model=create_model)
    for certificate in get_certificates(astra_fx.finalize(model)):
        assert certificate["holds"], certificate


def test_certificate_fails_during_search():
    model, _optimizer = run_training(180)
    assert not any(certificate["holds"] for certificate in get_certificates(model))


def test_certificate_fails_while_loss_still_decreases():
    model, _optimizer = run_training(24, steps=24, row_count=4096, optimizer_name="sgd")
    assert astra_fx.verify(model)
    for certificate in get_certificates(model):
        assert certificate["kkt"] > 4 * certificate["noise"]
        assert not certificate["holds"]


def test_certificate_fails_after_premature_freeze():
    model, optimizer = run_training(180)
    for search in get_searches(model):
        search.freeze_masks(search.compute_support())
    models.train_mlp(model, optimizer, 400)
    assert not any(certificate["holds"] for certificate in get_certificates(model))


@pytest.mark.parametrize("factor", [1.0, 0.2, 5.0])
def test_certificate_fails_for_incorrect_lambda(factor):
    model, _optimizer = run_training(600, freeze=None)
    for search in get_searches(model):
        search.lam *= factor
    assert [certificate["holds"] for certificate in get_certificates(model)] == [factor == 1] * 2


@pytest.mark.parametrize(("step_count", "holds"), [(24, False), (1500, True)])
def test_certificate_uses_only_gradients_for_sparse_initialization(step_count, holds):
    def create_model():
        return utils.prune_by_magnitude_(models.create_mlp(), "0.weight", "2.weight")

    model, _optimizer = run_training(
        step_count, steps=step_count, optimizer_name="sgd", create_model=create_model, row_count=32 if holds else 4096
    )
    assert [certificate["holds"] for certificate in get_certificates(model)] == [holds] * 2
