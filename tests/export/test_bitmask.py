import random

import pytest
import torch

from astra_fx.export.bitmask import BitmaskTensor


@pytest.mark.parametrize("seed", range(20))
def test_round_trip_is_exact_for_any_shape_dtype_and_strides(seed):
    choose = random.Random(seed).choice
    shape = choose([(1, 1), (3, 7), (0, 4), (5, 4, 3), (601, 1001)])
    tensor = torch.randn(shape) * (torch.rand(shape) < choose([0.0, 0.1, 0.5, 1.0]))  # With negative zeros.
    tensor = tensor.to(choose([torch.float16, torch.bfloat16, torch.float32, torch.float64])).transpose(
        0, choose([0, 1])
    )
    packed = BitmaskTensor.from_dense(tensor)
    assert packed.unpack_mask().equal(tensor != 0)
    for dense in (packed.to_dense(), packed.to_dense(torch.ones(tensor.shape, dtype=tensor.dtype))):
        assert dense.equal(tensor)
        assert dense.signbit().equal(tensor < 0)


@pytest.mark.parametrize(
    ("mask", "values", "shape", "message"),
    [
        ([3], 2, [9], "cannot describe"),
        ([3], 2, [-2, -4], "cannot describe"),
        ([129], 2, [7], "beyond"),
        ([3], 3, [8], "expected 2 elements"),
    ],
)
def test_constructor_rejects_inconsistent_arguments(mask, values, shape, message):
    with pytest.raises(ValueError, match=message):
        BitmaskTensor(torch.tensor(mask, dtype=torch.uint8), torch.ones(values), shape)
