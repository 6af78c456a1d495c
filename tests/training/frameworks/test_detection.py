"""`sparsify`, under Accelerate and learning-rate schedulers."""

import weakref

import pytest
import torch

import astra_fx
from tests import models


def test_accelerate_provides_total_steps_and_logs_metrics(tmp_path):
    from transformers import get_linear_schedule_with_warmup

    accelerate = pytest.importorskip("accelerate")
    accelerator, log_entries = accelerate.Accelerator(cpu=True), []
    accelerator.log = log_entries.append
    model = astra_fx.sparsify(models.create_mlp())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    model, optimizer, scheduler = accelerator.prepare(
        model, optimizer, get_linear_schedule_with_warmup(optimizer, 4, 60)
    )
    models.train_mlp(model, optimizer, 60, on_step=lambda: (scheduler.step(), accelerator.log({"loss": 1})))
    assert abs(model[0].search.steps - 60) <= 1
    assert astra_fx.verify(model)
    assert log_entries[-1]["loss"] == 1
    assert log_entries[-1]["astra/sparsity"] == 0.5
    accelerator.save_state(tmp_path)
    model[0].search.state.step_count = 0
    accelerator.load_state(tmp_path)
    assert model[0].search.state.step_count >= 59


@pytest.mark.parametrize(("per_step", "steps"), [(True, 500), (False, None)])
def test_scheduler_provides_total_steps_only_if_stepped_per_update(per_step, steps):
    model = astra_fx.sparsify(models.create_mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=500)
    models.train_mlp(model, optimizer, 3, on_step=scheduler.step if per_step else None)
    assert model[0].search.steps == steps


def test_trainer_detection_keeps_no_local_variable_alive():
    model, tensor = astra_fx.sparsify(models.create_mlp()), torch.zeros(1)
    reference = weakref.ref(tensor)
    models.train_mlp(model, torch.optim.AdamW(model.parameters()), 1)
    del tensor
    assert reference() is None


def test_trainer_detection_does_not_modify_caller_locals():
    def train_model(learning_rate=1e-2):
        config = locals()
        model = astra_fx.sparsify(models.create_mlp())
        models.train_mlp(model, torch.optim.AdamW(model.parameters(), learning_rate), 2)
        return config

    assert train_model() == {"learning_rate": 1e-2}
