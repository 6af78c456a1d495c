import copy

import pytest
import torch
from torch import nn

import astra_fx
from tests import models, utils


def train_sparse_mlp(update_count, **arguments):
    model = astra_fx.sparsify(models.create_mlp(), **arguments)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    models.train_mlp(model, optimizer, update_count)
    return model, optimizer


@pytest.mark.parametrize("steps", [1, 35])
def test_finalize_rejects_unconverged_search_and_allows_more_training(steps):
    model, optimizer = train_sparse_mlp(steps, steps=100)
    before = copy.deepcopy(model)
    with pytest.raises(astra_fx.NotConverged, match=r"finalize\(model, data\)"):
        astra_fx.finalize(model)
    assert utils.has_same_state(model, before)
    models.train_mlp(model, optimizer, 100 - steps)
    assert astra_fx.verify(astra_fx.finalize(model))


def test_finalize_rejects_untrained_model():
    with pytest.raises(astra_fx.NotConverged, match="after 0 updates"):
        astra_fx.finalize(astra_fx.sparsify(models.create_mlp()))
    with pytest.raises(ValueError, match="no plan"):
        astra_fx.finalize(models.create_mlp())


def test_finalize_rejects_dense_weights_loaded_after_freeze():
    model, _ = train_sparse_mlp(40, steps=40)
    model.load_state_dict(models.create_mlp().state_dict())
    with pytest.raises(astra_fx.NotConverged):
        astra_fx.finalize(model)
    assert utils.has_same_state(model, models.create_mlp())


def test_finalize_detaches_from_optimizer():
    model, optimizer = train_sparse_mlp(40, steps=40)
    astra_fx.finalize(astra_fx.finalize(model))
    assert not model[0].weight[model[0].weight == 0].signbit().any()
    models.train_mlp(model, optimizer, 1)
    assert not astra_fx.verify(model)
    assert "astra_fx" not in optimizer.state_dict()["param_groups"][0]


def test_export_rejects_ema_until_copy_pattern(tmp_path):
    model = astra_fx.sparsify(models.create_mlp(), steps=60)
    ema = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    models.train_mlp(
        model, torch.optim.Adam(model.parameters(), 1e-2), 60, on_step=lambda: ema.update_parameters(model)
    )
    with pytest.raises(ValueError, match="copy_pattern"):
        astra_fx.export_onnx(ema, models.create_batch()[0], tmp_path / "ema.onnx")
    unmasked_values = ema.module[0].weight[model[0].weight != 0].clone()
    assert astra_fx.verify(astra_fx.copy_pattern(model, ema))
    assert ema.module[0].weight[model[0].weight != 0].equal(unmasked_values)
    with pytest.raises(ValueError, match="must be a copy"):
        astra_fx.copy_pattern(model, models.create_convnet())


def test_finalize_with_data_refits_unconverged_search():
    model, x = astra_fx.sparsify(models.create_mlp(), steps=1000), models.create_correlated_inputs()
    models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), 30)
    dense = copy.deepcopy(model)
    magnitude_pruned = utils.prune_by_magnitude_(copy.deepcopy(model), "0.weight", "2.weight")
    assert astra_fx.verify(astra_fx.finalize(model, [x]))
    assert type(model[0]) is nn.Linear
    assert utils.compute_squared_error(model, dense, [{"input": x}]) < 0.3 * utils.compute_squared_error(
        magnitude_pruned, dense, [{"input": x}]
    )


def test_finalize_leaves_no_negative_zeros():
    model = astra_fx.sparsify(models.create_mlp(), include="0")
    model[0].weight.data[:, ::2] = -1e-6
    assert not astra_fx.finalize(model)[0].weight[:, ::2].signbit().any()
