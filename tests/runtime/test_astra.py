"""ASTRA on sparse regression, and its schedule."""

import itertools

import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso
from torch import nn

import astra_fx
from astra_fx.runtime import schedule
from astra_fx.runtime.history import record_sample
from tests import models, utils


def run_regression(steps, momentum, pattern="87.5%/row", **settings):
    """Train on a planted support of five of forty weights, or of two of every four."""
    torch.manual_seed(1)
    x, planted = torch.randn(400, 40), torch.zeros(40)
    indices = torch.arange(40).view(10, 4).gather(1, torch.rand(10, 4).argsort()[:, :2]).flatten()
    indices = indices if pattern == "2:4" else indices[::4]
    planted[indices] = torch.randn(len(indices)).sign() * (1 + torch.rand(len(indices)))
    y = x @ planted + 0.3 * torch.randn(400)
    model = astra_fx.sparsify(nn.Linear(40, 1, bias=False), pattern, **settings)
    optimizer = torch.optim.SGD(model.parameters(), 0.2 * (1 - momentum), momentum)
    for _ in range(steps):
        optimizer.zero_grad()
        ((model(x)[:, 0] - y).square().mean() / 2).backward()
        optimizer.step()
    return model, optimizer, x, y, planted


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("pattern", ["2:4", "87.5%/row"])
def test_search_recovers_planted_support_with_defaults(momentum, pattern):
    model, _, _, _, planted = run_regression(300, momentum, pattern)
    assert model.search.state.frozen
    assert (model.weight[0] != 0).equal(planted != 0)
    torch.testing.assert_close(model.weight[0], planted, atol=0.06, rtol=0)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("spare", [True, False])
def test_lambda_reaches_fixed_point_and_certificate_holds(momentum, spare):
    model, _optimizer, x, y, planted = run_regression(
        1500, momentum, warmup=0, freeze=None, alpha=1.0, beta=0.01, spare=spare
    )
    row, weight = astra_fx.report(model)["weight"], model.weight.detach()[0]
    gradient = x.T @ (x @ weight - y) / len(x)
    scores = (gradient - (weight - 0.2 * gradient)).abs()  # The score uses the weight after the step.
    assert row.lam == pytest.approx(float(scores.sort().values[-6]), rel=0.02)
    assert (weight.abs() > 1e-3).equal(planted != 0), row.certificate
    assert row.certificate["holds"], row.certificate


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_search_without_spare_matches_lasso(momentum):
    model, _optimizer, x, y, _ = run_regression(
        1500, momentum, warmup=0, freeze=None, alpha=1.0, beta=0.01, spare=False
    )
    lasso = Lasso(alpha=float(model.search.lam), fit_intercept=False, tol=1e-10).fit(x.double(), y.double())
    np.testing.assert_allclose(model.weight.detach()[0], lasso.coef_, atol=1e-4)


def test_certificate_fails_for_unconverged_run():
    model, _optimizer, *_ = run_regression(5, 0.9, warmup=0, freeze=None, alpha=1.0, beta=0.01)
    certificate = astra_fx.report(model)["weight"].certificate
    assert not certificate["holds"]
    assert certificate["gap"] > 1
    assert certificate["within_kappa"] == 0


@pytest.mark.parametrize("steps", [None, 12, 200])
@pytest.mark.parametrize("pattern", ["2:4", "1:4", "4:8", "90%", "90%/global", "75%/row", "75%/4x4", "50%/channel"])
def test_search_runs_all_phases_and_freezes_before_end(steps, pattern):
    model = astra_fx.sparsify(models.create_mlp(), pattern, steps=steps)
    phases, step_count = [], steps or 200
    models.train_mlp(
        model,
        torch.optim.Adam(model.parameters(), 1e-2),
        step_count,
        on_step=lambda: phases.append(model[2].search.phase),
    )
    assert list(dict.fromkeys(phases)) == ["warm-up", "search", "frozen"]
    assert phases.index("frozen") < 0.9 * step_count
    assert astra_fx.verify(model)


def test_freeze_masks_has_negligible_pruned_norm_without_steps():
    model = astra_fx.sparsify(models.create_mlp())
    search, pruned_norm_ratios = model[2].search, []
    freeze_masks = search.freeze_masks
    search.freeze_masks = lambda masks: (
        pruned_norm_ratios.append(search.weights.compute_pruned_norm_ratio(masks)),
        freeze_masks(masks),
    )
    models.train_mlp(model, torch.optim.SGD(model.parameters(), 0.3, 0.9), 300)
    assert len(pruned_norm_ratios) == 1
    assert pruned_norm_ratios[0] <= 0.01


def test_search_converges_before_deadline_in_bfloat16():
    model = astra_fx.sparsify(models.create_mlp().bfloat16(), steps=1000)
    loss = models.train_mlp(model, torch.optim.AdamW(model.parameters(), 2e-3), 850)
    assert astra_fx.verify(model)
    assert loss < 0.03


def test_search_state_uses_three_bytes_per_weight():
    model = astra_fx.sparsify(models.create_mlp(), steps=100)
    models.train_mlp(model, torch.optim.AdamW(model.parameters()), 50)
    search = model[2].search
    assert (
        search.lam.nbytes + sum(tensor.nbytes for tensor in search.weights[0].state.values())
        == 3 * model[2].weight.numel()
    )


def test_overdue_search_doubles_threshold_scale_until_converged():
    model = astra_fx.sparsify(models.create_mlp(), alpha=1e-3, beta=0.1)  # At this alpha, pruned weights barely shrink.
    models.train_mlp(model, torch.optim.SGD(model.parameters(), 0.1), 250)
    assert model[2].search.state.frozen


def test_alpha_ramp_stabilizes_support(monkeypatch):
    def count_late_support_changes():
        model, supports = astra_fx.sparsify(models.create_mlp(), steps=400, freeze=None), []
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        models.train_mlp(model, optimizer, 300, on_step=lambda: supports.append(model[2].search.compute_support()[0]))
        return sum(int((old != new).sum()) for old, new in itertools.pairwise(supports[-60:]))

    change_count = count_late_support_changes()
    monkeypatch.setattr(schedule, "FINAL_ALPHA_SCALE", schedule.INITIAL_ALPHA_SCALE)
    assert change_count < count_late_support_changes() / 2


def test_unconverged_search_falls_back_to_one_shot_at_deadline():
    model = astra_fx.sparsify(models.create_mlp(), steps=40, alpha=1e-9, beta=1e-9)
    models.train_mlp(model, torch.optim.SGD(model.parameters(), 1e-3), 36)
    assert utils.get_start_modes(model) == ["one shot"] * 2
    assert astra_fx.verify(model)


def test_search_does_not_overshrink_when_lr_increases():
    model = astra_fx.sparsify(models.create_mlp(), steps=4000, warmup=0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
    models.train_mlp(model, optimizer, 64)
    optimizer.param_groups[0]["lr"] = 1e-3
    models.train_mlp(model, optimizer, 32)
    assert model[2].search.weights.compute_pruned_norm_ratio(model[2].search.compute_support()) > 0.1


def test_search_sums_small_shrinks(monkeypatch):
    model, shrinks = astra_fx.sparsify(models.create_mlp(), steps=2000, warmup=0, include="0"), []
    monkeypatch.setattr(model[0].search, "shrink_weight", lambda *_: shrinks.append(1))
    models.train_mlp(model, torch.optim.AdamW(model.parameters()), 64)
    assert len(shrinks) == 8


def test_plan_shrink_shrinks_before_threshold_update_in_long_search():
    search_schedule = schedule.SearchSchedule(schedule.Settings(), 10_000)
    assert [
        count
        for count in range(search_schedule.threshold_interval)
        if search_schedule.plan_shrink(search_schedule.freeze_step, count)[1]
    ] == [0, 8, 16, 24, 31]


def test_threshold_scale_ramp_shrinks_weights_gradually():
    model = astra_fx.sparsify(models.create_mlp(), steps=1000, warmup=0)
    models.train_mlp(model, torch.optim.AdamW(model.parameters(), 1e-3), 100)
    assert model[2].search.weights.compute_pruned_norm_ratio(model[2].search.compute_support()) > 0.15


def test_record_sample_downsamples_long_history():
    history = []
    for step_count in range(1000):
        record_sample(history, step_count, 0.0, torch.ones(4), None)
    assert len(history) <= 320
    assert history[-1].step_count == 999
