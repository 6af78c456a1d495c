"""Tests of ``prune(accept=...)``."""

import copy
import pickle

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.oneshot.accuracy_control import DENSE_FALLBACK_REASON
from tests import models, utils


def create_model_with_sensitive_layer():
    """Return a model whose layers are nearly 2:4 sparse, except for layer 3."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12)), nn.Linear(32, 4))
    for index, layer in enumerate(model[:12]):
        nn.init.normal_(layer.weight, std=0.25)
        if index != 3:
            utils.apply_n_m_mask_(layer.weight, "2:4").data += 0.003 * torch.randn(32, 32)
    return model


def test_accept_keeps_sensitive_layer_dense_within_five_trials(tmp_path):
    dense, model, x, calls = (
        create_model_with_sensitive_layer(),
        create_model_with_sensitive_layer(),
        torch.randn(1024, 32),
        [],
    )

    def compute_error(candidate):
        return utils.compute_relative_error(candidate(x), dense(x))

    report = astra_fx.prune(
        model,
        [x],
        correction=0,
        accept=lambda candidate: calls.append(1) or compute_error(candidate) < 0.05,
        metric=compute_error,
    )
    assert [row.name for row in report.rows if row.skipped == DENSE_FALLBACK_REASON] == ["3.weight"]
    assert model[3].weight.equal(dense[3].weight)
    assert compute_error(model) < 0.05
    assert len(astra_fx.verify(model).sparse) == 11
    assert len(calls) == len(report.summary["trials"]) <= 5
    assert [trial["accepted"] for trial in report.summary["trials"]] == [
        trial["metric"] < 0.05 for trial in report.summary["trials"]
    ]
    assert "refused" in str(report)
    report.plot(tmp_path / "with.png")
    astra_fx.report(model).plot(tmp_path / "without.png")
    assert (tmp_path / "with.png").stat().st_size > (tmp_path / "without.png").stat().st_size


def test_accept_keeps_layer_with_largest_savings_sparse():
    dense, x = (
        nn.Sequential(nn.Linear(16, 256), nn.Linear(256, 256), nn.Linear(256, 16), nn.Linear(16, 4)),
        torch.randn(512, 16),
    )
    report = astra_fx.prune(
        dense, [x], method="magnitude", accept=lambda candidate: len(astra_fx.verify(candidate).sparse) == 1
    )
    assert [row.name for row in report.rows if row.pattern] == ["1.weight"]


def test_accept_of_first_trial_matches_unconstrained_prune():
    model, expected, data = models.create_mlp(), models.create_mlp(), [models.create_correlated_inputs()]
    assert len(astra_fx.prune(model, data, accept=lambda _: torch.tensor(True)).summary["trials"]) == 1
    astra_fx.prune(expected, data)
    assert utils.has_same_state(model, expected)


@pytest.mark.parametrize("options", [{}, {"rotate": 8}, {"permute": True}], ids=str)
@pytest.mark.parametrize(
    ("accept", "error"),
    [(lambda _: False, astra_fx.NotAccepted), (lambda _: 0.9, TypeError), (lambda _: 1 / 0, ZeroDivisionError)],
)
def test_prune_restores_model_when_accept_rejects_or_fails(options, accept, error):
    (model, inputs), (dense, _) = models.create_model("bert"), models.create_model("bert")
    with pytest.raises(error):
        astra_fx.prune(model, [inputs], accept=accept, **options)
    assert utils.has_same_state(model, dense)
    assert b"astra" not in pickle.dumps(model)


@pytest.mark.parametrize("name", ["bert", "llama", "resnet"])
def test_accept_receives_models_that_round_trip_through_save(name, tmp_path):
    (dense, inputs), outputs = models.create_model(name), {}
    model = copy.deepcopy(models.randomize_biases(dense))

    def is_accepted(candidate):
        astra_fx.save(candidate, tmp_path / "trial")
        assert utils.compute_output(astra_fx.load(copy.deepcopy(dense), tmp_path / "trial"), inputs).equal(
            utils.compute_output(candidate, inputs)
        )
        outputs[coverage := astra_fx.report(candidate).coverage] = utils.compute_output(candidate, inputs)
        return coverage < 0.7 * max(outputs)

    report = astra_fx.prune(model, [inputs], rotate=None if name == "resnet" else 8, accept=is_accepted)
    assert report.coverage == max(coverage for coverage in outputs if coverage < 0.7 * max(outputs))
    assert utils.compute_output(model, inputs).equal(outputs[report.coverage])


def quantize_and_accelerate(model):
    astra_fx.quantize(model, [models.create_correlated_inputs()])
    astra_fx.accelerate(model, force=True)


CALLBACKS = {
    "accelerate": lambda model: astra_fx.accelerate(model, force=True),
    "quantize": quantize_and_accelerate,
    "cast": lambda model: model.bfloat16().requires_grad_(False),
}


@pytest.mark.parametrize("callback", CALLBACKS)
def test_prune_discards_changes_made_by_accept(callback):
    model, expected = models.create_mlp(), models.create_mlp()
    parameters, decisions, expected_decisions = list(model.parameters()), [True, False], [True, False]

    def is_accepted(candidate):
        CALLBACKS[callback](candidate)
        return decisions.pop()

    astra_fx.prune(model, [models.create_correlated_inputs()], accept=is_accepted, tune=0)
    astra_fx.prune(expected, [models.create_correlated_inputs()], accept=lambda _: expected_decisions.pop(), tune=0)
    assert not decisions
    assert utils.has_same_state(model, expected)
    assert repr(model) == repr(expected)
    assert all(new is old and new.requires_grad for new, old in zip(model.parameters(), parameters, strict=True))


@pytest.mark.parametrize("rotate", [None, 8])
@pytest.mark.parametrize("failing_call", [2, 3], ids=["trial", "final"])
def test_prune_restores_dense_model_after_error_in_metric(rotate, failing_call):
    model, calls = models.create_mlp(), []

    def compute_metric(candidate):
        calls.append(astra_fx.accelerate(candidate, force=True) if calls else None)
        if len(calls) == failing_call:
            raise KeyError("metric failed")
        return 0.0

    with pytest.raises(KeyError, match="metric failed"):
        astra_fx.prune(
            model,
            [models.create_correlated_inputs()],
            accept=lambda _: True,
            metric=compute_metric,
            rotate=rotate,
            tune=0,
        )
    assert utils.has_same_state(model, models.create_mlp())
    assert [vars(layer).keys() for layer in model] == [vars(layer).keys() for layer in models.create_mlp()]


def test_accept_rejects_shared_budget_and_active_search():
    with pytest.raises(ValueError, match="shares its budget"):
        astra_fx.prune(models.create_mlp(), [models.create_correlated_inputs()], "50%/global", accept=bool)
    with pytest.raises(ValueError, match="finalize first"):
        astra_fx.prune(astra_fx.sparsify(models.create_mlp()), [models.create_correlated_inputs()], accept=bool)
