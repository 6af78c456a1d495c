"""The sequence of states that a search passes through during training."""

import itertools

import pytest
import torch

import astra_fx
from astra_fx.training.state_machine import get_training_state
from tests import models, utils


def create_pruned_mlp():
    return utils.prune_by_magnitude_(models.create_mlp(), "0.weight", "2.weight")


def compute_loss_without_forward(model, inputs):
    """Return a loss that calls no module, so that no batch can be recorded."""
    return (inputs @ model[0].weight.T @ model[2].weight.T).square().mean()


@pytest.mark.parametrize(
    ("create_model", "calls_model", "expected"),
    [
        (models.create_mlp, True, ["SEARCHING", "FROZEN"]),
        (models.create_trained_mlp, True, ["AWAITING_ONE_SHOT", "FROZEN"]),
        (models.create_trained_mlp, False, ["AWAITING_ONE_SHOT", "SEARCHING", "FROZEN"]),
        (create_pruned_mlp, True, ["FROZEN"]),
    ],
    ids=["from scratch", "pretrained", "pretrained without batches", "already sparse"],
)
def test_search_passes_through_expected_states(create_model, calls_model, expected):
    model, inputs = astra_fx.sparsify(create_model(), steps=60), models.create_batch()[0]
    optimizer, states = torch.optim.AdamW(model.parameters(), 1e-2), [get_training_state(model[0].search)]
    for _ in range(60):
        optimizer.zero_grad()
        (model(inputs).square().mean() if calls_model else compute_loss_without_forward(model, inputs)).backward()
        optimizer.step()
        states.append(get_training_state(model[0].search))
    assert [state.name for state, _ in itertools.groupby(states)] == ["UNINITIALIZED", *expected]
