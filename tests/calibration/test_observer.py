"""Tests that each weight is calibrated on its actual matmul inputs."""

import copy

import pytest
import torch
from torch import nn

import astra_fx
from tests import models, utils


def test_observed_inputs_match_normal_forward():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(16, 16)

        def forward(self, pair, mask, unused=None):
            return self.linear(pair[0].mul_(mask) + pair[1]).tanh(), None

    class IrregularModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block() for _ in range(3))

        def forward(self, x):
            for index, block in enumerate(self.blocks):
                x = 2 * block((x.clone(), x.flip(0)), torch.arange(16) % 3 != index, unused=None)[0].roll(1, 1)
            return x

    model, x = IrregularModel(), models.create_correlated_inputs()
    expected = copy.deepcopy(model)
    astra_fx.prune(model, [x], method="sparsegpt", include=[f"blocks.{i}.linear" for i in range(3)])
    for block in expected.blocks:
        layer_inputs = []
        with (
            block.linear.register_forward_pre_hook(
                lambda _, args, layer_inputs=layer_inputs: layer_inputs.append(args[0])
            ),
            torch.no_grad(),
        ):
            expected(x)
            block.linear.weight.copy_(
                astra_fx.prune_layer(block.linear.weight, layer_inputs[0].T @ layer_inputs[0] / 256, method="sparsegpt")
            )
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(8, 6, 3, stride=2, padding=1), (40, 8, 11)),
        (lambda: nn.Conv2d(8, 6, (3, 2), dilation=2, padding="same", groups=2), (20, 8, 7, 6)),
        (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (20, 4, 5, 5)),
        (lambda: nn.Conv3d(4, 6, 2), (20, 4, 4, 4, 4)),
    ],
)
def test_reported_convolution_error_matches_measured_error(layer, shape):
    model, x = layer(), torch.randn(shape).cumsum(-1)
    model.bias = None
    dense_output = model(x).detach()
    error = astra_fx.prune(model, [x])["weight"].error
    assert error == pytest.approx(
        float((model(x).detach() - dense_output).square().sum() / dense_output.square().sum()), rel=1e-3
    )


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_prune_calibrates_experts_separately_and_reports_unused_ones(experts):
    def prune_moe(experts):
        model, _ = models.create_model("moe", num_hidden_layers=1, num_local_experts=16, experts_implementation=experts)
        return model, astra_fx.prune(model, [{"input_ids": torch.tensor([[5, 6, 7]])}], method="wanda")

    (model, report), (reference, _) = prune_moe(experts), prune_moe("eager")
    row = report["model.layers.0.mlp.experts.down_proj"]
    assert any("no data reached matrices" in note for note in row.notes)
    assert utils.has_same_state(model, reference)
    assert ((model.get_parameter(row.name) != 0).flatten(1).float().mean(1) == 0.5).all()
