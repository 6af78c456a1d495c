"""Tests of the supported batch formats and of padding removal."""

import pytest
import torch

import astra_fx
from astra_fx.calibration.context import create_unpadded_samples
from tests import models, utils


@pytest.mark.parametrize(("name", "side"), [("llama", "left"), ("gpt2", "left"), ("bert", "right"), ("t5", "right")])
def test_prune_ignores_padded_tokens(name, side):
    (padded, inputs), (ragged, _) = models.create_model(name), models.create_model(name)
    mask = torch.arange(12) < torch.tensor([[12], [3], [8], [5]])
    mask = mask.flip(1) if side == "left" else mask
    astra_fx.prune(padded, [{**inputs, "attention_mask": mask.long()}])
    rows = [{key: value[i : i + 1] for key, value in inputs.items()} for i in range(4)]
    astra_fx.prune(
        ragged, [{**row, "input_ids": row["input_ids"][:, row_mask]} for row, row_mask in zip(rows, mask, strict=True)]
    )
    torch.testing.assert_close(padded.state_dict(), ragged.state_dict())


def test_prune_accepts_generator_and_large_max_positions():
    model, _ = models.create_model("llama", max_position_embeddings=10**6)
    astra_fx.prune(model, (batch["input_ids"] for batch in models.create_batches("llama", 2)))
    assert astra_fx.verify(model)


def test_prune_accepts_labeled_tuples_and_rejects_ambiguous_ones():
    expected, from_tuples, from_forward, x = (
        models.create_mlp(),
        models.create_mlp(),
        models.create_mlp(),
        models.create_correlated_inputs(),
    )
    astra_fx.prune(expected, [x])
    astra_fx.prune(from_tuples, [(x, torch.zeros(256))])
    astra_fx.prune(from_forward, [("id", x)], forward=lambda model, batch: model(batch[1]))
    assert utils.has_same_state(expected, from_tuples)
    assert utils.has_same_state(expected, from_forward)
    model, inputs = models.create_model("bert")
    with pytest.raises(ValueError, match="mappings of keyword arguments, or forward="):
        astra_fx.prune(model, [(inputs["input_ids"], torch.ones(4, 12))])


@pytest.mark.parametrize(
    ("data", "message"),
    [([], "empty"), (None, "iterable of batches"), (["some text"], "tokenized"), ("a.txt", "got str")],
)
def test_prune_rejects_invalid_data(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        astra_fx.prune(models.create_mlp(), data)


def test_create_unpadded_samples_stacks_rows_of_equal_length():
    model, inputs = models.create_model("bert")
    mask = (torch.arange(12) < torch.tensor([[12], [3], [3], [5]])).long()
    samples = create_unpadded_samples(model, [((), {**inputs, "attention_mask": mask})] * 2)
    assert [tuple(kwargs["input_ids"].shape) for _, (_, kwargs) in samples] == [(2, 12), (4, 3), (2, 5)]
    assert samples[0].batch == "0 or 1"
