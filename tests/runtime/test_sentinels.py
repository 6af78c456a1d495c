"""A write through ``.data`` into a frozen weight is never masked, on any device."""

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.runtime import multi_tensor, sentinels
from tests import utils


@pytest.fixture(params=["cpu", "simulated", "simulated-batched", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The simulated devices run the code path of a GPU on the CPU."""
    if request.param.startswith("simulated"):
        monkeypatch.setattr(sentinels, "is_on_host", lambda tensor: False)
    if request.param == "simulated-batched":
        monkeypatch.setattr(multi_tensor, "BATCHED_DEVICE_TYPES", {"cpu"})
    return "cuda" if request.param == "cuda" else "cpu"


def create_frozen_run(device, layer_count=2, out_features=8, **options):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(12, out_features, bias=False) for _ in range(layer_count))
    for layer in model:
        utils.prune_by_magnitude_(layer, "weight")
    astra_fx.sparsify(model.to(device), steps=1000, compile=False, **options)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, fused=True)
    for _ in range(2):
        optimizer.step()
    assert all(layer.search.state.frozen for layer in model)
    return model, optimizer


@pytest.mark.parametrize("options", [{}, {"freeze": None}, {"out_features": 3}], ids=str)
def test_step_preserves_data_write_and_restarts_only_that_search(device, options):
    model, optimizer = create_frozen_run(device, **options)
    expected = torch.rand_like(model[0].weight) + 1
    model[0].weight.data.copy_(expected)
    for _ in range(sentinels.READ_INTERVAL):
        optimizer.step()
        assert model[0].weight.all()
        assert utils.is_2_4(model[1].weight)
    assert [layer.search.state.frozen for layer in model] == [False, True]
    torch.testing.assert_close(model[0].weight.detach(), expected, atol=0.2, rtol=0)


def test_report_detects_data_write_before_periodic_read(device):
    model, optimizer = create_frozen_run(device)
    model[0].weight.data.fill_(1)
    optimizer.step()
    assert [row.phase == "frozen" for row in astra_fx.report(model).rows] == [False, True]


@pytest.mark.parametrize("device", ["simulated-batched", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_gated_step_reads_no_value_and_has_constant_launch_count(device):
    launch_counts = []
    for layer_count in (4, 16):
        _model, optimizer = create_frozen_run(device, layer_count, method="fixed")
        with utils.OperatorRecorder() as operators:
            optimizer.step()
        assert "_local_scalar_dense" not in operators.names
        launch_counts.append(len(operators.names))
    assert launch_counts[0] == launch_counts[1]


def test_find_sentinel_index_skips_dense_rows():
    keep_mask = torch.ones(4, 3, 2, dtype=torch.bool)
    assert sentinels.find_sentinel_index(keep_mask) is None
    keep_mask[2, 1:] = False
    assert sentinels.find_sentinel_index(keep_mask) == (2, 1, 0)
