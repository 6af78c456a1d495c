"""Rolling back in-place changes."""

import pytest
import torch

from astra_fx._utils.snapshot import TensorSnapshot


def test_restore_on_error_restores_only_after_an_exception():
    value = torch.tensor(3.0)
    with pytest.raises(KeyboardInterrupt), TensorSnapshot([value]).restore_on_error():
        value.zero_()
        raise KeyboardInterrupt
    assert value == 3
    with TensorSnapshot([value]).restore_on_error():
        value.zero_()
    assert value == 0
