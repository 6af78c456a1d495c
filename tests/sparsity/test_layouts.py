import random

import pytest
import torch

from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.patterns import Pattern
from astra_fx.sparsity.scopes import compute_support, find_pattern_violation


@pytest.mark.parametrize("seed", range(40))
def test_compute_support_keeps_kappa_and_an_extra_nonzero_is_a_violation(seed):
    choice = random.Random(seed).choice
    torch.manual_seed(seed)
    out_features, in_features = choice([4, 8, 12]), choice([8, 16, 40])
    axes = choice(
        [
            Axes((out_features, in_features), 1),
            Axes((in_features, out_features), 0),
            Axes((3, out_features, in_features), 2),
            Axes((3, in_features, out_features), 1),
            Axes((out_features, in_features, 3, 2), 1, is_conv=True, groups=2),
        ]
    )
    pattern = Pattern.parse(choice(["2:4", "1:4", "4:8", "3:8", "75%", "50%/row", "50%/2x4", "50%/channel"]))
    layout = pattern.to_layout(axes)
    weight = choice([torch.rand, torch.ones, lambda shape: torch.randint(1, 4, shape)])(axes.shape)
    weight = (weight + 0.5).to(choice([torch.float32, torch.bfloat16, torch.float16, torch.float64]))
    if choice([True, False]):
        weight = weight.transpose(0, -1).contiguous().transpose(0, -1)

    assert layout.from_tiles(layout.to_tiles(weight)).equal(weight)
    assert axes.from_matrices(axes.to_matrices(weight)).equal(weight)
    [mask] = compute_support([layout], [weight])
    assert int(mask.sum()) == round(pattern.density * weight.numel())
    sparse = weight * mask
    assert find_pattern_violation([layout], [sparse]) is None
    sparse[tuple(choice((~mask).nonzero()))] = 1
    assert f"is not {pattern.name}" in find_pattern_violation([layout], [sparse])


def test_find_pattern_violation_reports_the_position():
    weight = torch.zeros(4, 8)
    weight[2, 4:7] = 1
    layouts = [Pattern.parse("2:4").to_layout(Axes((4, 8), 1))]
    assert "[2, 4] keeps 3 of 4" in find_pattern_violation(layouts, [weight])
    weight[1, 3] = torch.nan
    assert "NaN or an infinity at [1, 3]" in find_pattern_violation(layouts, [weight])
