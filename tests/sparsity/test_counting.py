import random

import pytest
import torch

from astra_fx.sparsity.counting import count_nonzeros, count_true, is_finite


@pytest.mark.parametrize("seed", range(10))
def test_count_true_matches_sum_for_any_shape_offset_and_strides(seed):
    choice = random.Random(seed).choice
    for _ in range(30):
        shape = [choice([1, 3, 4, 8]), choice([1, 2, 4, 12, 16, 255, 256, 300, 2048]), choice([1, 1, 5, 8])]
        mask = (torch.rand(8 + torch.Size(shape).numel()) < choice([0.0, 0.5, 1.0]))[choice([0, 1, 4, 8]) :]
        mask = mask[: torch.Size(shape).numel()].view(shape).permute(choice([(0, 1, 2), (2, 0, 1)]))
        for dim in range(3):
            assert count_true(mask, dim).long().equal(mask.sum(dim, keepdim=True))
        assert count_nonzeros(mask.to(choice([torch.float32, torch.bfloat16])).neg()) == mask.sum()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("non_finite", [torch.nan, torch.inf, -torch.inf])
def test_is_finite_detects_one_non_finite_value_at_any_index(dtype, non_finite):
    for index in (0, 17, 999):
        values = torch.randn(1000).to(dtype)
        assert is_finite(values)
        values[index] = non_finite
        assert not is_finite(values)


def test_is_finite_and_count_nonzeros_accept_an_empty_tensor():
    assert is_finite(torch.empty(0, 4))
    assert count_nonzeros(torch.empty(0, 4)) == 0
