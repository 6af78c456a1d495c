import copy

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.training.batch_norm import use_batch_statistics
from astra_fx.training.input_recorder import RecordedCall
from tests import models, utils


def test_one_shot_start_ignores_stale_running_statistics():
    weights = []
    for running_mean in (0.0, 5.0):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 4))
        model[1].running_mean.fill_(running_mean)
        astra_fx.sparsify(model, steps=8, pretrained=True)
        models.train_mlp(model, torch.optim.AdamW(model.parameters(), 1e-5), 8)
        assert set(utils.get_start_modes(model)) == {"one shot"}
        weights.append(model[3].weight)
    assert weights[0].equal(weights[1])


@pytest.mark.parametrize("second_is_training", [True, False])
def test_use_batch_statistics_matches_train_mode_and_restores_buffers(second_is_training):
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    model[2].train(second_is_training)
    batch, original = torch.randn(8, 4, 3, 3) * 3 + 5, copy.deepcopy(model)
    expected = copy.deepcopy(model)(batch)
    with use_batch_statistics(model, [RecordedCall("", ((batch,), {}))]):
        torch.testing.assert_close(model.eval()(batch), expected)
    assert utils.has_same_state(model, original)
