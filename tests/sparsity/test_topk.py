import random

import pytest
import torch

from astra_fx.sparsity.topk import compute_topk_mask, find_topk_boundary


@pytest.mark.parametrize(
    ("size", "kappa"), [(2, 1), (4, 1), (4, 2), (4, 3), (6, 2), (16, 9), (17, 1), (300, 31), (300, 299)]
)
@pytest.mark.parametrize("levels", [1, 3, 10**6])
def test_compute_topk_mask_matches_a_stable_sort(size, kappa, levels):
    score = torch.randint(levels, (5, size, 3, 1)).float() / 8
    ordered, order = score.sort(dim=1, descending=True, stable=True)
    torch.testing.assert_close(
        torch.cat(find_topk_boundary(score, kappa), 1), ordered[:, kappa - 1 : kappa + 1], rtol=2e-6, atol=0
    )
    assert compute_topk_mask(score, kappa).equal(
        torch.zeros_like(score, dtype=torch.bool).scatter(1, order[:, :kappa], True)
    )


@pytest.mark.parametrize("seed", range(30))
def test_find_topk_boundary_is_exact_for_large_scopes_with_ties(seed):
    choice = random.Random(seed).choice
    torch.manual_seed(seed)
    size = choice([32_768, 50_001])
    score = torch.rand(choice([1, 2]), size, choice([1, 2]), 1) * choice([1.0, 3.0, 1000.0])
    score = choice([score, score.floor(), score * (score > score.mean() * 1.8), score.sort(1).values])
    kappa = choice([1, size // 10, size // 2, size - 1, int((score[0, :, 0] > 0).sum().clamp(1, size - 1))])
    ordered = score.sort(1, descending=True).values
    upper, lower = find_topk_boundary(score, kappa)
    assert upper.equal(ordered[:, kappa - 1 : kappa])
    assert lower.equal(ordered[:, kappa : kappa + 1])
