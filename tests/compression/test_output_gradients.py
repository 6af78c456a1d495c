import torch

from astra_fx.compression.output_gradients import GradientRows


def compute_sensitivity(gradients):
    return GradientRows(torch.zeros(len(gradients), 1), gradients).compute_validated_sensitivity()


def test_sensitivity_is_used_only_if_held_out_rows_share_its_directions():
    directions = torch.randn(2, 4, 64)
    first, second = torch.randn(2, 100, 4) @ directions
    assert torch.linalg.matrix_rank(compute_sensitivity(first), rtol=1e-4) == 4
    assert compute_sensitivity(torch.cat([first, second])) is None
    assert compute_sensitivity(torch.randn(200, 64)) is None


def test_sensitivity_of_one_row_or_of_zero_rows_is_not_used():
    assert compute_sensitivity(torch.randn(1, 8)) is None
    assert compute_sensitivity(torch.zeros(6, 8)) is None
