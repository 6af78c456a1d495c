import functools
import gc
import math
import random
import sys

import numpy as np
import pytest
import torch

from tests.cuda_mocks import cuda_device, mock_cuda  # noqa: F401


@pytest.fixture(autouse=True)
def _seed_generators():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _freeze_heap():
    """Exclude the imported libraries and earlier tests' leftovers from collections, which would otherwise scan them."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def fixed_timings(monkeypatch):
    """Replace the measurements by multiplication counts, and return the list of the shapes that were timed."""
    timed_shapes = []

    def count_multiplications(layer, axes, input_spec, *, is_int8):
        timed_shapes.append(axes.shape)
        count = math.prod(axes.shape) * math.prod(input_spec.shape[:-1])
        return {"dense": count, "4:8": 0.6 * count, "4:16": 0.35 * count}

    monkeypatch.setattr("astra_fx.compression.candidates.measure_layer_seconds", count_multiplications)
    monkeypatch.setattr("astra_fx.compression.candidates.measure_attention_seconds", lambda *_: 1000.0)
    return timed_shapes


def pytest_collectstart(collector):
    torch.manual_seed(0)  # Tensors created at import time must not depend on the worker or on the import order.


def pytest_configure(config):
    torch.set_num_threads(1)  # The models are tiny, and the tests run in parallel.
    gc.set_threshold(50_000, 20, 20)


@functools.cache
def _cache_onnx_registry(module):
    """Each export would parse all of onnxscript's operators again, which is most of the time for a tiny model."""
    module.ONNXRegistry.from_torchlib = staticmethod(functools.cache(module.ONNXRegistry.from_torchlib))


def pytest_runtest_setup(item):
    if module := sys.modules.get("torch.onnx._internal.exporter._registration"):
        _cache_onnx_registry(module)
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    ):
        pytest.skip("needs a CUDA device of compute capability 8.0 or more")
