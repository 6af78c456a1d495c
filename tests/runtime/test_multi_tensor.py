import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.runtime import multi_tensor
from tests import models, utils


@pytest.mark.parametrize("pattern", ["2:4", "75%", "50%/4x4"])
def test_run_batched_matches_unbatched_training(pattern, monkeypatch):
    sparse_models = []
    for devices in (set(), {"cpu"}):
        monkeypatch.setattr(multi_tensor, "BATCHED_DEVICE_TYPES", devices)
        sparse_models.append(model := astra_fx.sparsify(models.create_mlp(), pattern, steps=60))
        models.train_mlp(model, torch.optim.AdamW(model.parameters(), 1e-2), 60)
    unbatched, batched = sparse_models
    assert astra_fx.verify(batched)
    torch.testing.assert_close(batched.state_dict(), unbatched.state_dict())
    assert astra_fx.report(batched)["2.weight"].certificate == pytest.approx(
        astra_fx.report(unbatched)["2.weight"].certificate, rel=1e-3
    )


def test_launch_count_is_independent_of_depth(monkeypatch):
    monkeypatch.setattr(multi_tensor, "BATCHED_DEVICE_TYPES", {"cpu"})
    counts = []
    for depth in (4, 16):
        model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth)))
        astra_fx.sparsify(model, steps=10**5, warmup=0, every=1, compile=False)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        model(torch.randn(8, 16)).sum().backward()
        for _ in range(3):
            optimizer.step()
        with utils.OperatorRecorder() as operators:
            optimizer.step()
        counts.append(sum(name != "_local_scalar_dense" for name in operators.names))
    assert counts[0] == counts[1]
