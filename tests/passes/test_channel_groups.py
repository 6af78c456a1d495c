"""Channel groups contain every tensor that must be permuted together."""

import copy

import pytest
import torch

from astra_fx.passes.capture import capture_graph
from astra_fx.passes.channel_groups import find_channel_groups, select_channels
from tests import models, utils


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "vit", "resnet", "encoder", "whisper"])
def test_select_channels_preserves_outputs_when_permuting_any_group(name):
    model, inputs = models.create_model(name)
    expected = utils.compute_output(models.randomize_biases(model), inputs)
    original = copy.deepcopy(model)
    groups = find_channel_groups(model, capture_graph(model, ((), inputs)))
    for group in groups:
        select_channels(model, group.members, torch.randperm(group.size))
    assert len(groups) >= 2
    assert not utils.has_same_state(model, original)
    torch.testing.assert_close(utils.compute_output(model, inputs), expected, atol=1e-4, rtol=1e-4)
