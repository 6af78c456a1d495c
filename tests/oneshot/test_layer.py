import sys

import pytest
import torch

import astra_fx
from astra_fx.oneshot.solvers.admm import AdmmSolver, refit_on_support
from astra_fx.oneshot.solvers.problem import Problem
from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.patterns import Pattern
from tests import utils


@pytest.fixture
def layer():
    x = torch.randn(2000, 288) @ (torch.randn(288, 288) * torch.arange(1, 289)[:, None] ** -0.7) * torch.rand(288).exp()
    return torch.randn(48, 288), x.T @ x / len(x), x


def compute_error(pruned, weight, hessian):
    return float(((pruned - weight) @ hessian * (pruned - weight)).sum())


def test_prune_layer_ranks_methods_and_preserves_arguments(layer):
    weight, hessian, _ = layer
    originals = weight.clone(), hessian.clone()
    results = [
        astra_fx.prune_layer(weight, hessian, method=method) for method in ("astra", "sparsegpt", "wanda", "magnitude")
    ]
    errors = [compute_error(result, weight, hessian) for result in results]
    assert all(map(utils.is_2_4, results))
    assert errors == sorted(errors)
    assert errors[0] < 0.8 * errors[1]
    assert weight.equal(originals[0])
    assert hessian.equal(originals[1])


@pytest.mark.parametrize("pattern", ["2:4", "4:8"])
def test_sparsegpt_matches_sparsekit(layer, pattern):
    reference = pytest.importorskip("sparsekit.pruners.sparsegpt").sparsegpt
    weight, hessian, _ = layer
    baseline = reference(weight.clone(), hessian.clone(), scope_size=int(pattern[-1]))
    actual = astra_fx.prune_layer(weight, hessian, pattern, method="sparsegpt")
    assert ((actual - baseline).abs().amax(1) > 2e-3).sum() <= 2  # Rounding can flip a near tie, and with it a row.
    assert compute_error(actual, weight, hessian) == pytest.approx(compute_error(baseline, weight, hessian), rel=5e-3)


def test_obs_has_lower_error_than_wanda(layer):
    pytest.importorskip("sparsekit")
    weight, hessian = layer[0][:16, :64], layer[1][:64, :64]
    actual, baseline = (astra_fx.prune_layer(weight, hessian, method=method) for method in ("obs", "wanda"))
    assert utils.is_2_4(actual)
    assert compute_error(actual, weight, hessian) < 0.7 * compute_error(baseline, weight, hessian)


@pytest.mark.parametrize(
    ("options", "max_error_ratio"),
    [
        ({"products": torch.bfloat16}, 1.03),
        ({"products": torch.float16}, 1.03),
        ({"conditioner": "block"}, 1.05),
        ({"conditioner": "diagonal"}, 1.3),
    ],
)
def test_prune_layer_error_is_bounded_with_approximate_options(layer, options, max_error_ratio):
    weight, hessian = layer[0] * 1e3, layer[1] * 1e6
    exact = astra_fx.prune_layer(weight, hessian, products=torch.float32)
    assert compute_error(
        astra_fx.prune_layer(weight, hessian, **options), weight, hessian
    ) < max_error_ratio * compute_error(exact, weight, hessian)


@pytest.mark.parametrize("pattern", ["70%", "70%/row"])
def test_prune_layer_beats_sparsegpt_on_unstructured_patterns(layer, pattern):
    weight, hessian, _ = layer
    actual, baseline = (
        astra_fx.prune_layer(weight, hessian, pattern, method=method) for method in ("astra", "sparsegpt")
    )
    assert actual.count_nonzero() == baseline.count_nonzero() <= 0.3 * weight.numel()
    assert compute_error(actual, weight, hessian) < 0.9 * compute_error(baseline, weight, hessian)


def test_prune_layer_recovers_sparse_weight_from_target():
    x, expected = torch.randn(500, 16), utils.prune_by_magnitude_(torch.nn.Linear(16, 8), "weight").weight.detach()
    hessian = x.T @ x / 500
    actual = astra_fx.prune_layer(torch.randn(8, 16) / 10, hessian, target=expected @ hessian)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def create_problem(weight, hessian, **fields):
    axes = Axes(tuple(weight.shape), 1)
    return Problem(weight[None], hessian[None], axes, Pattern.parse("2:4").to_layout(axes), **fields)


def test_refit_on_support_matches_least_squares(layer):
    weight, hessian, x = layer
    mask = torch.rand_like(weight) < 0.5
    fitted = refit_on_support(create_problem(weight, hessian, damping=0.0, damping_floor=0.0), mask[None])[0]
    exact = torch.zeros_like(weight)
    for row in range(len(weight)):
        exact[row, mask[row]] = torch.linalg.lstsq(x[:, mask[row]], x @ weight[row]).solution
    assert not fitted[~mask].any()
    assert compute_error(fitted, weight, hessian) == pytest.approx(compute_error(exact, weight, hessian), rel=1e-3)


def test_admm_sensitivity_reduces_weighted_error(layer):
    weight, hessian, _ = layer
    projection = torch.randn(8, 48)
    baseline, weighted = (
        AdmmSolver()(create_problem(weight, hessian, sensitivity=sensitivity))[0]
        for sensitivity in (None, (projection.T @ projection)[None])
    )
    assert compute_error(projection @ weighted, projection @ weight, hessian) < 0.6 * compute_error(
        projection @ baseline, projection @ weight, hessian
    )


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((torch.ones(4, 8), torch.eye(4)), {}, r"\[in, in\] hessian"),
        ((torch.ones(4, 6), torch.eye(6)), {}, "in_features=6"),
        ((torch.ones(4, 8), torch.eye(8) * torch.nan), {}, "hessian holds a NaN"),
        ((torch.ones(4, 8), torch.eye(8) - 2 * torch.eye(8).flip(0)), {}, "not positive semi-definite"),
        ((torch.ones(4, 8), torch.eye(8)), {"conditioner": "none"}, "unknown conditioner"),
        ((torch.ones(4, 8), torch.eye(8)), {"method": "best"}, "unknown method"),
    ],
)
def test_prune_layer_rejects_invalid_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        astra_fx.prune_layer(*arguments, **options)


@pytest.mark.gpu
def test_prune_layer_on_cuda_matches_cpu(layer):
    weight, hessian, _ = layer
    on_gpu = astra_fx.prune_layer(weight.cuda(), hessian.cuda()).cpu()
    assert compute_error(on_gpu, weight, hessian) < 1.05 * compute_error(
        astra_fx.prune_layer(weight, hessian), weight, hessian
    )


def test_admm_refit_reduces_error(layer):
    weight, hessian, _ = layer
    refitted, without_refit = (
        astra_fx.prune_layer(weight, hessian, iterations=4, refit_steps=steps) for steps in (3, 0)
    )
    assert compute_error(refitted, weight, hessian) < 0.9 * compute_error(without_refit, weight, hessian)


def test_prune_layer_clamps_solution_to_float16_range():
    assert astra_fx.prune_layer(torch.full((4, 4), 6e4).half(), torch.ones(4, 4)).isfinite().all()


def test_obs_without_sparsekit_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sparsekit", None)
    with pytest.raises(ImportError, match=r"astra-fx\[sparsekit\]"):
        astra_fx.prune_layer(torch.ones(4, 8), torch.eye(8), method="obs")
