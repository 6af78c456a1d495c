import pytest
import torch

from astra_fx.kernels.cpu import isa, packing
from astra_fx.kernels.cpu.packing_format import CORRECTION_BYTES, PackingFormat, compute_weight_layout
from astra_fx.quantization.rounding import compute_pair_bounded_scales, compute_row_scales
from tests import utils


@pytest.mark.skipif(not isa.get_host_isa(), reason="the kernel cannot serve this CPU")
@pytest.mark.parametrize(
    ("pattern", "format_name"),
    [("2:4", "int8_4_8_avx2"), ("4:16", "int8_4_16_avx2"), ("8:16", "int8_8_16_avx2"), (None, "int8_4_4_avx2")],
)
def test_pair_bounded_scales_need_no_corrections(pattern, format_name):
    matrix, packing_format = torch.randn(64, 256), PackingFormat.parse(format_name)
    matrix += 0.1 * matrix.sign()  # A weight that rounds to zero changes the pairs of an 8:16 window.
    if pattern:
        utils.apply_n_m_mask_(matrix, pattern)

    def count_corrections(scales):
        data = packing.pack_matrix((matrix / scales[:, None]).round(), packing_format, scales, torch.ones(256))
        return (data.nbytes - compute_weight_layout(packing_format.info, 64, 256).corrections) // CORRECTION_BYTES

    assert count_corrections(compute_row_scales(matrix)) > 10
    assert count_corrections(compute_pair_bounded_scales(matrix)) == 0


@pytest.mark.parametrize("column_count", [1, 71, 256])
def test_pair_bound_costs_at_most_one_bit(column_count):
    matrix = torch.randn(8, column_count)
    ratios = compute_pair_bounded_scales(matrix) / compute_row_scales(matrix)
    assert 1 <= ratios.min() <= ratios.max() <= 2
