"""Calibration through ``forward=``, and of modules that are called several times."""

import copy

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.calibration.context import Calibration
from tests import models, utils


class RepeatedEncoder(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, inputs):
        return torch.cat([self.encoder(x) for x in inputs])


def create_disjoint_inputs():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(128, 16, generator=generator) * (torch.arange(16) % 4 == index) for index in range(4)]


def test_prune_calibrates_each_model_call_as_batch():
    model, expected, inputs = models.create_mlp(), models.create_mlp(), create_disjoint_inputs()
    batches = [inputs[:1], inputs[1:]]
    report = astra_fx.prune(model, batches, forward=lambda module, batch: [module(x) for x in batch])
    expected_report = astra_fx.prune(expected, inputs)
    assert utils.has_same_state(model, expected)
    assert report["0.weight"].error == expected_report["0.weight"].error > 0.01


@pytest.mark.parametrize("caller", ["model", "forward"])
def test_prune_calibrates_every_submodule_call(caller):
    encoder, expected, inputs = models.create_mlp(), models.create_mlp(), create_disjoint_inputs()
    if caller == "model":
        data, forward = [{"inputs": inputs}], None
    else:
        data, forward = [inputs[:1], inputs[1:]], lambda module, batch: [module.encoder(x) for x in batch]
    report = astra_fx.prune(RepeatedEncoder(encoder), data, forward=forward, tune=0)
    expected_report = astra_fx.prune(expected, inputs, tune=0)
    torch.testing.assert_close(encoder[0].weight, expected[0].weight, atol=1e-3, rtol=1e-3)
    assert report["encoder.0.weight"].error == pytest.approx(expected_report["0.weight"].error, rel=1e-2)


def test_prune_calibrates_both_towers_of_bi_encoder():
    class Towers(nn.ModuleDict):
        def forward(self, x, tower):
            return self[tower](x)

    model = Towers({"query": models.create_mlp(), "document": models.create_mlp(seed=1)})
    report = astra_fx.prune(
        model,
        [models.create_correlated_inputs()],
        forward=lambda module, x: module(x, "query") @ module(x, "document").T,
        tune=0,
    )
    assert (
        report["query.0.weight"].error
        == astra_fx.prune(models.create_mlp(), [models.create_correlated_inputs()], tune=0)["0.weight"].error
    )
    assert not any("no data" in note for row in report.rows for note in row.notes)
    assert report["document.0.weight"].sparsity == 0.5


def test_calibration_does_not_replay_stateful_forward():
    def forward(model, x):
        with model[0].register_forward_pre_hook(lambda _, args: args[0] * torch.arange(16)):
            return model(x)

    assert Calibration.from_data(models.create_mlp(), [models.create_correlated_inputs()], forward).has_opaque_forward


def call_with_autocast(model, batch):
    with torch.autocast("cpu"):
        return model(**batch)


PADDED_FORWARDS = {
    "keywords": lambda model, batch: model(**batch),
    "positional": lambda model, batch: model(batch["input_ids"], batch["attention_mask"]),
    "submodule": lambda model, batch: model.bert(**batch),
    "position_ids": lambda model, batch: model(**batch, position_ids=torch.arange(12)[None]),
    "autocast": call_with_autocast,
}


@pytest.mark.parametrize("forward", PADDED_FORWARDS)
def test_prune_with_forward_ignores_padding_values(forward):
    dense, inputs = models.create_model("bert", num_hidden_layers=1)
    mask = (torch.arange(12) < torch.tensor([12, 5, 5, 8])[:, None]).long()
    pruned_models = [copy.deepcopy(dense), copy.deepcopy(dense)]
    for padding_id, model in enumerate(pruned_models):
        batch = {"input_ids": inputs["input_ids"].where(mask.bool(), padding_id), "attention_mask": mask}
        astra_fx.prune(model, [batch], forward=PADDED_FORWARDS[forward], tune=0, iterations=2)
    assert utils.has_same_state(*pruned_models)


def test_calibration_removes_padding_from_positional_mapping():
    class Pipeline(nn.Sequential):
        def forward(self, features):
            features["embedding"] = super().forward(features["x"])
            return features

    model, row_counts = Pipeline(*models.create_mlp()), []
    batch = {"x": torch.ones(2, 3, 16), "attention_mask": torch.tensor([[1, 1, 1], [1, 0, 0]])}
    calibration = Calibration.from_data(model, [batch], lambda module, features: module(features)["embedding"])
    with model[0].register_forward_pre_hook(lambda _, args: row_counts.append(args[0].numel() // 16)):
        calibration.observe_matmuls({}, None)
    assert sum(row_counts) == 4


class MaskedSampler(nn.Linear):
    def forward(self, x, attention_mask, context=None):
        output = super().forward(x)
        return output + torch.randn_like(output)


@pytest.mark.parametrize(
    "mask", [[[1, 1, 1], [1, 0, 0]], [[0.0, 0.0, 0.0], [0.0, -1e9, -1e9]]], ids=["binary", "additive"]
)
def test_calibration_removes_padding_with_random_outputs(mask):
    batch = (torch.ones(2, 3, 16), torch.tensor(mask))
    calibration = Calibration.from_data(MaskedSampler(16, 4), [batch], lambda model, batch: model(*batch))
    assert [sample.call[0][0].call[1]["x"].shape[1] for sample in calibration.recorded.samples] == [3, 1]


@pytest.mark.parametrize(
    ("context", "forward"),
    [
        (torch.ones(5, 16), None),
        ([torch.ones(2, 16)], lambda model, batch: model(**batch)),
        (None, lambda model, batch: model(**batch) @ model.weight),
    ],
    ids=["row_count", "nested", "parameter"],
)
def test_prune_rejects_unremovable_padding(context, forward):
    batch = {"x": torch.ones(2, 3, 16), "attention_mask": torch.tensor([[1, 1, 1], [1, 0, 0]]), "context": context}
    with pytest.raises(ValueError, match="batch 0 has padding"):
        astra_fx.prune(MaskedSampler(16, 4), [batch], forward=forward)
