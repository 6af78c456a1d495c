import pytest
import torch
import torch.nn.functional as F

from astra_fx.training.distillation.attention import UnfusedAttention
from tests import utils


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "scale": 0.5}, {"attn_mask": torch.arange(6)[None] < 4}, {"attn_mask": torch.eye(6) * -3}],
)
def test_unfused_attention_matches_fused_attention(options):
    inputs = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 8)
    expected = F.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
    with torch.autocast("cpu"), UnfusedAttention(), utils.OperatorRecorder() as operators:
        actual = F.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
    assert "bmm" in operators.names
    assert utils.compute_relative_error(actual, expected) < 0.02
