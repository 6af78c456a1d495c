"""The table of other libraries' layers."""

import pytest

from astra_fx.model.architectures import infer_checkpoint_axes
from astra_fx.planning.rules import analyze_by_rules
from tests import models


@pytest.mark.parametrize("name", ["gpt2", "moe", "resnet", "t5"])
def test_infer_checkpoint_axes_matches_the_module_axes(name):
    model, _ = models.create_model(name)
    expected = {key: analysis.axes for key, analysis in analyze_by_rules(model).items() if analysis.axes}
    assert len(expected) > 5
    assert {
        key: infer_checkpoint_axes(key, axes.shape, model.config.model_type)[0] for key, axes in expected.items()
    } == expected
