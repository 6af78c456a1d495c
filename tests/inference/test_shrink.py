import copy

import pytest
import torch
from torch import nn

import astra_fx
from tests import models, utils


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "include"), [("llama", "*.gate_proj"), ("gpt2", "*.c_fc"), ("bert", "*.intermediate"), ("resnet", None)]
)
def test_shrink_reduces_parameter_count_and_preserves_outputs(name, include):
    (model, inputs), (_, new_inputs) = models.create_model(name), models.create_model(name, seed=1)
    astra_fx.prune(models.randomize_biases(model), [inputs], "50%/channel", include=include)
    masked = copy.deepcopy(model)
    assert astra_fx.shrink(model, inputs) is model
    assert count_parameters(model) <= count_parameters(masked) - 2 * 2 * 32 * 32
    torch.testing.assert_close(
        utils.compute_output(model, new_inputs), utils.compute_output(masked, new_inputs), atol=1e-4, rtol=1e-4
    )
    assert "shrunk from" in str(astra_fx.report(model))


@pytest.mark.parametrize(("include", "expected_size"), [("*.mlp.*_proj", 32), ("*.0.mlp.*_proj", 64)])
def test_shrink_updates_config_so_that_checkpoint_reloads(include, expected_size, tmp_path):
    model, batch = models.create_model("llama")
    shared_config = model.config
    astra_fx.prune(model, [batch], "50%/channel", include=include, exclude=["*.down_proj", "*.gate_proj"], tune=0)
    astra_fx.shrink(model, batch).save_pretrained(tmp_path)
    assert shared_config.intermediate_size == 64
    loaded = type(model).from_pretrained(tmp_path)
    assert (model.model.layers[0].mlp.up_proj.out_features, loaded.config.intermediate_size) == (32, expected_size)
    torch.testing.assert_close(utils.compute_output(loaded, batch), utils.compute_output(model, batch))


def test_shrink_keeps_one_constant_channel_before_padded_convolution():
    model, x = models.randomize_biases(models.create_convnet()), torch.randn(4, 3, 8, 8)
    astra_fx.prune(model, [x], "50%/channel", include=["*", "0"])
    expected = model(x + 1)
    astra_fx.shrink(model, x)
    assert (model[0].out_channels, model[1].num_features, model[3].out_channels, model[10].in_features) == (
        9,
        9,
        32,
        16,
    )
    torch.testing.assert_close(model(x + 1), expected)
    model.train()(x).sum().backward()


def test_shrink_rolls_back_when_forward_hard_codes_size():
    class FixedSizeModel(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)).view(-1, 32))

    model, x = FixedSizeModel(*models.create_mlp()[:3]), models.create_batch()[0]
    astra_fx.prune(model, [x], "50%/channel", include="0")
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError):
        astra_fx.shrink(model, x)
    assert utils.has_same_state(model, before)
    assert model[0].out_features == 32


def test_shrink_raises_when_no_channel_is_removable():
    model, inputs = models.create_model("branching")
    astra_fx.prune(model, [inputs], "50%/channel")
    for network, example in ((model, inputs), (models.create_mlp(), models.create_batch()[0])):
        with pytest.raises(ValueError, match="no channel to remove"):
            astra_fx.shrink(network, example)


def test_shrink_keeps_and_reports_channels_that_padding_changes():
    pooled = (nn.Conv2d(8, 8, 1), nn.Sigmoid(), nn.AvgPool2d(3, 1, padding=1))
    model, x = nn.Sequential(*pooled, nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 2, 1)), torch.randn(4, 8, 6, 6)
    astra_fx.prune(model, [x], "50%/channel")
    expected = model(x)
    utils.assert_output_close(astra_fx.shrink(model, x), x, expected)
    assert (model[0].out_channels, model[3].out_channels) == (8, 4)
    assert "not shrunk" in astra_fx.report(model)["0.weight"].notes[-1]
