"""Serving from many threads and from forked processes."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import astra_fx

SERVE_WHILE_LOADING = """
import copy, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import torch, astra_fx
from torch import nn

def create_model():
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)).eval().requires_grad_(False)

torch.manual_seed(0)
torch.set_num_threads(2)
model, batches = create_model(), [torch.randn(16 * (index + 1), 256) for index in range(8)]
astra_fx.prune(model, batches[-1:], method="magnitude", include=["0", "2"], tune=0)
astra_fx.quantize(model, batches[-1:])
astra_fx.save(model, sys.argv[1])
astra_fx.accelerate(model)
expected = [model(batch) for batch in batches]

def serve_request(index):
    served = model
    if index % 50 == 0:
        served = create_model()
        astra_fx.load(served, sys.argv[1])
        astra_fx.accelerate(served)
    return served(batches[index % 8]).equal(expected[index % 8])

with ThreadPoolExecutor(40) as executor:
    assert all(executor.map(serve_request, range(400)))
"""


@pytest.mark.parametrize("environment", [{}, {"MALLOC_ARENA_MAX": "1"}], ids=["default", "one arena"])
def test_40_threads_match_serial_outputs_while_models_load(environment, tmp_path):
    command = [sys.executable, "-c", SERVE_WHILE_LOADING, str(tmp_path / "model.astra.safetensors")]
    result = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_workspace_above_the_mmap_threshold():
    model = nn.Sequential(nn.Linear(147456, 16)).requires_grad_(False)
    model[0].weight.mul_(torch.tensor([1.0, 0.0, 1.0, 0.0]).repeat(147456 // 4))
    batch = torch.randn(64, 147456)
    expected = model(batch)
    torch.testing.assert_close(astra_fx.accelerate(model)(batch), expected, atol=1e-3, rtol=0)
