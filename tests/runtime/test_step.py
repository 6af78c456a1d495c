"""The step, compared with a reference implementation and with sparsekit's operators."""

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.runtime import step


def compute_reference_step(w, g, curvature, lam, *, size, kappa, alpha, beta, rate, spare, position):
    """Return the weight and lambda after one step of the formulas, using a sort."""
    score = (g - alpha * w).abs().view(-1, size)
    sorted_scores = score.sort(descending=True).values
    psi = torch.lerp(sorted_scores[:, kappa], sorted_scores[:, kappa - 1], position)
    lam = (1 - beta) * lam + beta * psi
    penalty = lam[:, None] * ((score <= sorted_scores[:, kappa, None]) if spare else torch.ones_like(score))
    return w.sign() * (w.abs() - rate * penalty.view_as(w) / curvature).clamp_min(0), lam


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(
    ("pattern", "size", "kappa", "spare", "position"),
    [("2:4", 4, 2, True, 0.0), ("2:4", 4, 2, False, 0.5), ("4:8", 8, 4, True, 1.0), ("75%/row", 40, 10, True, 0.25)],
)
@pytest.mark.parametrize("optimizer_name", ["adam", "sgd"])
def test_step_matches_reference(compiled, pattern, size, kappa, spare, position, optimizer_name):
    layer = nn.Linear(40, 7, bias=False)
    settings = {"alpha": 0.7, "spare": spare, "position": position}
    astra_fx.sparsify(layer, pattern, warmup=0, freeze=None, every=1, beta="published", compile=compiled, **settings)
    reference, lam = nn.Parameter(layer.weight.detach().clone()), torch.zeros(280 // size)
    create_optimizer = {
        "adam": lambda p: torch.optim.Adam([p], 0.05),
        "sgd": lambda p: torch.optim.SGD([p], 0.05, 0.8, 0.1),
    }[optimizer_name]
    optimizer, reference_optimizer = create_optimizer(layer.weight), create_optimizer(reference)
    for t in range(1, 6):
        layer.weight.grad = torch.randn(7, 40)
        reference.grad = layer.weight.grad.clone()
        optimizer.step()
        reference_optimizer.step()
        state, curvature = reference_optimizer.state[reference], (1 - 0.8) / (1 - 0.1)
        if optimizer_name == "adam":
            g = state["exp_avg"] / (1 - 0.9**t)
            curvature = (state["exp_avg_sq"] / (1 - 0.999**t)).sqrt() + 1e-8
        else:
            g = state["momentum_buffer"] * curvature
        expected, lam = compute_reference_step(
            reference.data, g, curvature, lam, size=size, kappa=kappa, beta=1 / (t + 99), rate=0.05, **settings
        )
        torch.testing.assert_close(layer.search.lam.flatten(), lam, rtol=1e-4, atol=1e-7)
        # Spared searches keep their thresholds in bfloat16.
        torch.testing.assert_close(
            reference - layer.weight, reference - expected, rtol=2e-2 if spare else 1e-4, atol=1e-7
        )
        reference.data.copy_(layer.weight)


@pytest.mark.parametrize("block", [(1, 1), (2, 4)])
def test_step_matches_sparsekit(block):
    sparsekit = pytest.importorskip("sparsekit")
    layer = nn.Linear(32, 8, bias=False)
    reference = nn.Parameter(layer.weight.detach().clone())
    scope, reference_scope = (
        sparsekit.ScopeSpec(sparsekit.BlockSpec(sparsekit.View.from_existing(p), block), (1, 4))
        for p in (layer.weight, reference)
    )
    astra_fx.sparsify(layer, scope, warmup=0, freeze=None, every=1, alpha=2.0, beta=1.0, spare=False)
    gradient = torch.randn(8, 32).exp()
    for parameter in (layer.weight, reference):
        parameter.grad = gradient.clone()
        torch.optim.Adam([parameter], 0.05).step()
    lam = reference_scope.kth_largest({reference_scope.block: gradient - 2.0 * reference.data}, 3)
    reference_scope.soft_threshold(0.05 * lam, conditioners={reference_scope.block: gradient + 1e-8}, max_iter=60)
    torch.testing.assert_close(layer.search.lam.flatten(), lam.flatten())
    torch.testing.assert_close(layer.weight, reference, atol=1e-5, rtol=1e-4)


def test_shrink_blocks_satisfies_optimality_condition():
    w = torch.randn(1, 500, 1, 8)
    curvature = torch.randn(1, 500, 1, 8).mul(2).exp()
    threshold = torch.rand(1, 500, 1, 1) * 40
    z = step.shrink_blocks(w, curvature, threshold, torch.tensor([1.0, 0.0]))
    is_nonzero = (z.norm(dim=3) > 0).squeeze()
    assert 50 < is_nonzero.sum() < 450
    assert is_nonzero.equal(((curvature * w).norm(dim=3) > threshold[..., 0]).squeeze())
    residual = (curvature * (z - w) + threshold * z / z.norm(dim=3, keepdim=True)).norm(dim=3) / threshold[..., 0]
    assert residual.squeeze()[is_nonzero].max() < 1e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shrink_weight_is_unbiased_below_dtype_resolution(dtype):
    w, thresholds = torch.tensor([1.0, -1.0, 1.0], dtype=dtype), torch.tensor([1.0, 1.0, 0.0])
    for t in range(1000):
        w = step.shrink_weight(w, thresholds, torch.tensor([1e-4, t * 0.6180339887 % 1]))
    torch.testing.assert_close(w.float(), torch.tensor([0.9, -0.9, 1.0]), atol=0.01, rtol=0)
