import sys
import time

import pytest
import torch
from torch import nn

from astra_fx.compression import kernel_timing
from astra_fx.inference.autotune import TensorSpec
from astra_fx.kernels.cpu import isa
from astra_fx.sparsity.layouts import Axes


@pytest.mark.skipif(not isa.get_host_isa(), reason="the CPU kernels need AVX2")
def test_measure_layer_seconds_runs_each_int8_format_once_and_drops_slow_patterns(monkeypatch):
    def get_seconds(run, device):
        assert run().shape == (4, 48)
        packing_format = run.func.__self__.descriptor.spec.packing_format
        return 0.3 if "_4_16_" in packing_format else 0.6 if "_4_8_" in packing_format else 1.0

    monkeypatch.setattr(kernel_timing, "_measure_call_seconds", get_seconds)
    layer, input_spec = nn.Linear(64, 96), TensorSpec((4, 64), (64, 1), torch.float32)
    seconds = kernel_timing.measure_layer_seconds(layer, Axes((48, 64), 1), input_spec, is_int8=True)
    assert seconds == {"dense": 1.0, "4:8": 0.6, "4:16": 0.3}
    assert (type(layer), layer.weight.shape) == (nn.Linear, (96, 64))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows uses wall time")
def test_measure_call_seconds_excludes_time_off_the_cpu():
    assert kernel_timing._measure_call_seconds(lambda: time.sleep(0.05), torch.device("cpu")) < 0.025
