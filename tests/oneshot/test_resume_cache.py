"""Tests of the resume cache's key and integrity check."""

import collections
import types

import pytest
import torch

import astra_fx
from astra_fx.oneshot.resume_cache import compute_fingerprint
from tests import models, utils


@pytest.mark.parametrize(
    "wrap_batch",
    [
        lambda x: x.numpy(),
        lambda x: collections.UserDict(x=x),
        lambda x: x.tolist(),
        lambda x: types.SimpleNamespace(x=x.numpy()),
    ],
    ids=["numpy", "mapping", "list", "object"],
)
def test_compute_fingerprint_distinguishes_batches_of_any_type(wrap_batch):
    x = torch.randn(4, 4)
    assert compute_fingerprint(wrap_batch(x)) == compute_fingerprint(wrap_batch(x.clone()))
    assert compute_fingerprint(wrap_batch(x)) != compute_fingerprint(wrap_batch(x + 1))


@pytest.mark.parametrize("corrupt_bytes", [lambda data: data[:-4] + b"AAAA", lambda data: data[:50]])
def test_prune_recomputes_corrupt_cache_entry(corrupt_bytes, tmp_path):
    first, second = models.create_mlp(), models.create_mlp()
    astra_fx.prune(first, [models.create_correlated_inputs()], journal=tmp_path)
    for file in tmp_path.iterdir():
        file.write_bytes(corrupt_bytes(file.read_bytes()))
    astra_fx.prune(second, [models.create_correlated_inputs()], journal=tmp_path)
    assert utils.has_same_state(first, second)


def test_compute_fingerprint_covers_every_element_of_large_parameter():
    parameter = torch.nn.Parameter(torch.zeros(2**21 + 2))
    original_fingerprint = compute_fingerprint(parameter)
    parameter.data[1] = 1
    assert compute_fingerprint(parameter) != original_fingerprint


@pytest.mark.parametrize("change", ["buffer", "attribute", "forward", "opaque_forward", "nothing"])
def test_journal_is_reused_only_if_nothing_changed(change, tmp_path):
    scales = torch.ones(2, 16)

    def forward(model, batch):
        inputs = batch[1] * scales[1] if batch[0] else batch[1]  # The first batch, which is traced, never changes.
        return model[2:](model[:2](inputs)) if change == "opaque_forward" else model(inputs)

    def prune_model(journal, *, is_changed):
        model = models.create_mlp().insert(1, torch.nn.BatchNorm1d(32))
        if is_changed and change == "buffer":
            model[1].running_var.uniform_(0.05, 4)
        if is_changed and change == "attribute":
            model[1].eps = 5.0
        if is_changed and change.endswith("forward"):
            scales[1] = torch.arange(16)
        astra_fx.prune(
            model, list(enumerate(models.create_correlated_inputs().chunk(2))), forward=forward, journal=journal, tune=0
        )
        return model

    prune_model(tmp_path, is_changed=False)
    file_count = len(list(tmp_path.iterdir()))
    assert utils.has_same_state(prune_model(tmp_path, is_changed=True), prune_model(None, is_changed=True))
    assert len(list(tmp_path.iterdir())) == file_count * (1 if change == "nothing" else 2)
