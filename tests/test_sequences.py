"""Seeded random sequences of the public calls. Each call meets its contract, or raises and changes nothing."""

import contextlib
import copy
import random

import pytest
import torch

import astra_fx
from tests import models, utils

INPUTS = models.create_batch(row_count=128)[0]


class ModelStateMachine:
    """A model, and its expected state after the calls so far."""

    def __init__(self, directory):
        self.model, self.path = models.create_mlp(), directory / "model.astra.safetensors"
        self.is_sparse = self.is_searching = self.is_accelerated = False
        self.saved_output = None

    def compute_output(self):
        return self.model(INPUTS).detach()

    @contextlib.contextmanager
    def assert_output_unchanged(self):
        before = self.compute_output()
        yield
        torch.testing.assert_close(self.compute_output(), before, atol=1e-5, rtol=1e-4)

    def try_call(self, call, is_allowed):
        """Run ``call``, which must raise unless ``is_allowed``. Return ``is_allowed``."""
        if is_allowed:
            call()
        else:
            with self.assert_output_unchanged(), pytest.raises((ValueError, astra_fx.NotConverged)):
                call()
        return is_allowed

    def run_prune(self):
        if self.try_call(lambda: astra_fx.prune(self.model, [INPUTS]), not self.is_accelerated):
            self.is_sparse, self.is_searching = True, False

    def run_sparsify(self):
        with self.assert_output_unchanged():
            self.is_searching |= self.try_call(lambda: astra_fx.sparsify(self.model, steps=40), not self.is_accelerated)

    def run_train(self):
        models.train_mlp(self.model, torch.optim.AdamW(self.model.parameters(), 1e-2), 40)
        self.is_sparse = self.is_searching or self.is_accelerated

    def run_save(self):
        with self.assert_output_unchanged():
            if self.try_call(lambda: astra_fx.save(self.model, self.path), self.is_sparse):
                self.saved_output = self.compute_output()

    def run_load(self):
        if self.saved_output is not None:
            astra_fx.load(self.model, self.path)
            torch.testing.assert_close(self.compute_output(), self.saved_output, atol=1e-5, rtol=1e-4)
            self.is_sparse = True

    def run_accelerate(self):
        with self.assert_output_unchanged():
            if self.try_call(lambda: astra_fx.accelerate(self.model, force=True), self.is_sparse):
                self.is_accelerated, self.is_searching = True, False

    def run_copy(self):
        with self.assert_output_unchanged():
            self.model = copy.deepcopy(self.model)

    def run_lora(self):
        if self.is_accelerated or not self.is_sparse:
            return
        peft = pytest.importorskip("peft")
        self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=2, target_modules=["0", "2"]))
        models.train_mlp(
            self.model, torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 1e-2), 5
        )
        with self.assert_output_unchanged():
            self.model = self.model.merge_and_unload().requires_grad_()


@pytest.mark.parametrize("seed", range(40))
def test_random_call_sequence_preserves_invariants(seed, tmp_path):
    machine = ModelStateMachine(tmp_path)
    calls = ["prune", "sparsify", "train", "save", "load", "lora", "accelerate", "copy"]
    sequence = random.Random(seed).choices(calls, weights=[3, 3, 3, 3, 3, 2, 2, 1], k=14)
    for call_count, call in enumerate(sequence, 1):
        getattr(machine, f"run_{call}")()
        assert bool(astra_fx.verify(machine.model)) == machine.is_sparse, sequence[:call_count]
        assert utils.is_2_4(machine.model.state_dict()["2.weight"]) == machine.is_sparse, sequence[:call_count]
