"""Start-mode selection, and one-shot pruning of searches that reach their deadline."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import astra_fx
from astra_fx._utils.progress import show_progress
from astra_fx.runtime.sparse_module import get_step_callbacks
from astra_fx.sparsity.pretrained_detection import is_likely_trained
from astra_fx.training import in_loop_pruning
from tests import models, utils


def create_adam(parameters, learning_rate=1e-3):
    return torch.optim.AdamW(parameters, learning_rate)


def fine_tune_model(steps=60, create_model=models.create_trained_mlp, **arguments):
    model = astra_fx.sparsify(create_model(), steps=steps, **arguments)
    models.train_mlp(model, create_adam(model.parameters()), steps)
    return model


def test_pretrained_model_starts_one_shot_and_reaches_lower_loss():
    model, searched_model = fine_tune_model(), fine_tune_model(pretrained=False)
    assert utils.get_start_modes(model) == ["one shot"] * 2
    assert utils.get_start_modes(searched_model) == ["search"] * 2
    assert "one shot" in str(astra_fx.report(astra_fx.finalize(model)))
    assert astra_fx.verify(model)
    assert models.compute_test_loss(model) < 0.7 * models.compute_test_loss(searched_model)


def test_start_mode_is_per_weight_unless_pretrained_is_set():
    def create_partly_reset_model():
        model = models.create_trained_mlp()
        model[2].reset_parameters()
        return model

    assert utils.get_start_modes(fine_tune_model(create_model=create_partly_reset_model)) == ["one shot", "search"]
    assert utils.get_start_modes(fine_tune_model(create_model=models.create_mlp, pretrained=True)) == ["one shot"] * 2


@pytest.mark.parametrize(
    ("create_base", "start_mode"),
    [(models.create_trained_mlp, "one shot"), (lambda: models.create_mlp(hidden_features=64), "search")],
)
def test_ambiguous_weight_uses_majority_start_mode(create_base, start_mode):
    def create_model():
        model, generator = create_base(), torch.Generator().manual_seed(0)
        rows = torch.randn(64, 16, generator=generator) + 0.28 * torch.randn(64, 1, generator=generator)
        model[0].weight.data = rows / 8
        assert not is_likely_trained(model[0].weight)
        return model

    assert utils.get_start_modes(fine_tune_model(create_model=create_model)) == [start_mode] * 2


def test_start_mode_uses_weights_loaded_after_sparsify():
    model = astra_fx.sparsify(models.create_mlp(hidden_features=64))
    model.load_state_dict(models.create_trained_mlp().state_dict())
    models.train_mlp(model, create_adam(model.parameters()), 32)
    assert astra_fx.verify(model)


def test_pruned_model_keeps_support_from_first_step():
    model = models.create_trained_mlp()
    astra_fx.prune(model, [models.create_batch()[0]])
    zeros = model[2].weight == 0
    models.train_mlp(astra_fx.sparsify(model, steps=1000), create_adam(model.parameters()), 3)
    assert (model[2].weight == 0).equal(zeros)
    assert utils.get_start_modes(model) == ["already sparse"] * 2


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.net, self.reentrant = models.create_trained_mlp(), reentrant

    def forward(self, x):
        return checkpoint(self.net, x.requires_grad_(), use_reentrant=self.reentrant)


@pytest.mark.filterwarnings("error:astra_fx", "ignore:None of the inputs")
@pytest.mark.parametrize(
    "loop", ["compile", "autocast", "accumulation", "reentrant", "checkpoint", "submodule", "closure"]
)
def test_one_shot_start_supports_loop_variant(loop):
    model = Checkpointed(loop == "reentrant") if loop in ("reentrant", "checkpoint") else models.create_trained_mlp()
    model = nn.Sequential(nn.Sequential(model)) if loop == "submodule" else model
    call = astra_fx.sparsify(model, steps=60)
    if loop == "compile":
        torch.compiler.reset()
        call = torch.compile(model, fullgraph=True, backend="aot_eager")
    call = model[0][0] if loop == "submodule" else call
    optimizer = create_adam(model.parameters())

    def run_backward():
        optimizer.zero_grad()
        for x, y in zip(
            *(part.chunk(4 if loop == "accumulation" else 1) for part in models.create_batch(step)), strict=True
        ):
            with torch.autocast("cpu", enabled=loop == "autocast"):
                loss = F.mse_loss(call(x.bfloat16() if loop == "autocast" else x).float(), y)
            loss.backward()

    for step in range(60):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            optimizer.step(run_backward if loop == "closure" else run_backward())
    assert utils.get_start_modes(model) == ["one shot"] * 2
    assert models.compute_test_loss(model) < 1.3 * models.compute_test_loss(fine_tune_model())


def test_one_shot_start_preserves_training_state():
    model = astra_fx.sparsify(models.create_trained_mlp(), steps=60)
    optimizer, state = create_adam(model.parameters()), torch.get_rng_state()
    while not astra_fx.verify(model):
        models.train_mlp(model, optimizer, 1)
    assert torch.get_rng_state().equal(state)
    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad and parameter.grad is not None for parameter in model.parameters())
    assert not optimizer.state[model[2].weight]["exp_avg"].any()
    assert optimizer.state[model[2].weight]["exp_avg_sq"].any()


def test_one_shot_start_updates_optimizer_weight_copy():
    class WeightCopyOptimizer(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                weight_copy = self.state[parameter].setdefault("z", parameter.detach().clone())
                parameter.copy_(weight_copy.sub_(parameter.grad, alpha=1e-3))

    model = astra_fx.sparsify(models.create_trained_mlp(), steps=60)
    optimizer = WeightCopyOptimizer(model.parameters(), {"lr": 1e-3})
    models.train_mlp(model, optimizer, 15)
    pruned_loss = models.compute_test_loss(model)
    assert astra_fx.verify(model)
    models.train_mlp(model, optimizer, 1)
    assert models.compute_test_loss(model) < 1.1 * pruned_loss


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_resumed_run_does_not_prune_twice(with_optimizer):
    def create_model_and_optimizer():
        model = astra_fx.sparsify(models.create_trained_mlp(), steps=60)
        return model, create_adam(model.parameters())

    first, second = create_model_and_optimizer(), create_model_and_optimizer()
    models.train_mlp(*first, 20)
    second[0].load_state_dict(first[0].state_dict())
    if with_optimizer:
        second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    for model, optimizer in (first, second):
        models.train_mlp(model, optimizer, 40, start=20)
    assert (first[0][2].weight == 0).equal(second[0][2].weight == 0)
    assert utils.has_same_state(first[0], second[0]) == with_optimizer


def test_in_loop_pruning_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(
        in_loop_pruning, "show_progress", lambda title, **options: show_progress(title, **options | {"delay": 0})
    )
    fine_tune_model()
    assert "pruning from the training batches: 100%" in capsys.readouterr().err


def test_input_buffer_is_bounded_and_not_pickled(monkeypatch):
    monkeypatch.setattr("astra_fx.training.input_recorder.MAX_BUFFER_BYTES", 5000)  # Two batches and a half.
    model = astra_fx.sparsify(models.create_trained_mlp(), steps=10_000)
    optimizer, input_buffer = create_adam(model.parameters()), get_step_callbacks(model)[-1].recorders.input_buffer
    models.train_mlp(model, optimizer, 2)
    assert len(input_buffer.calls) == 2
    assert models.create_batch(1)[0].numpy().tobytes() not in pickle.dumps((model, optimizer.state_dict()))
    models.train_mlp(model, optimizer, 1)
    assert astra_fx.verify(model)
    models.train_mlp(model, optimizer, 5)
    assert not input_buffer.calls


@pytest.mark.parametrize(
    ("steps", "row_count", "expected_step"), [(24, 4, 6), (150, 4, 32), (900, 4, 45), (400, 1024, 3)]
)
def test_recording_length_depends_on_total_steps_and_row_count(steps, row_count, expected_step):
    model = astra_fx.sparsify(models.create_trained_mlp(), steps=steps)
    optimizer, step_count = create_adam(model.parameters()), 0
    while not astra_fx.verify(model):
        model(models.create_batch(step_count, row_count=row_count)[0]).sum().backward()
        optimizer.step()
        step_count += 1
    assert step_count == expected_step


def test_failed_one_shot_falls_back_to_search():
    class TrainingOnly(nn.Sequential):
        def forward(self, x):
            assert self.training
            return super().forward(x)

    with pytest.warns(UserWarning) as warning_records:
        model = fine_tune_model(create_model=lambda: TrainingOnly(*models.create_trained_mlp()))
    assert any("could not prune" in str(warning.message) for warning in warning_records)
    assert utils.get_start_modes(model) == ["search at once"] * 2
    assert astra_fx.verify(model)


@pytest.mark.parametrize("change", ["unfreeze", "join", "freeze"])
def test_partly_trained_backbone_is_pruned_in_one_shot(change):
    def compute_final_loss(sparse):
        model = models.create_trained_mlp()
        backbone = model[:3].requires_grad_(change == "freeze")
        if sparse:
            astra_fx.sparsify(model, steps=400, pretrained=False)
        optimizer = create_adam((model[4] if change == "join" else model).parameters(), 1e-4)
        switch_step = 100 if change == "freeze" else 360
        models.train_mlp(model, optimizer, switch_step)
        backbone.requires_grad_(change != "freeze")
        if change == "join":
            optimizer.add_param_group({"params": backbone.parameters()})
        models.train_mlp(model, optimizer, 400 - switch_step, start=switch_step)
        return models.compute_test_loss(
            astra_fx.finalize(model) if sparse else utils.prune_by_magnitude_(model, "0.weight", "2.weight")
        )

    assert compute_final_loss(sparse=True) < 0.4 * compute_final_loss(sparse=False)


def test_unconverged_weight_without_batches_stays_dense_with_warning():
    model = astra_fx.sparsify(models.create_mlp(), steps=10, alpha=1e-9)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pytest.warns(UserWarning, match="still dense"):
        for _ in range(10):
            sum(parameter.sum() for parameter in model.parameters()).mul(1e-9).backward()
            optimizer.step()
    assert model[0].weight.all()
    with pytest.raises(astra_fx.NotConverged):
        astra_fx.finalize(model)


def test_frozen_submodule_is_not_modified():
    model = astra_fx.sparsify(models.create_trained_mlp(), steps=60)
    model[0].requires_grad_(False)
    models.train_mlp(model, create_adam(model.parameters()), 60)
    assert model[0].weight.equal(models.create_trained_mlp()[0].weight)


@pytest.mark.parametrize("load_method", ["load_state_dict", "assign", "data"])
@pytest.mark.parametrize("load_step", [200, 380])
def test_search_restarts_when_dense_checkpoint_is_loaded(load_method, load_step):
    model, early_model = (
        astra_fx.sparsify(models.create_mlp(hidden_features=64), steps=400),
        models.create_trained_mlp(),
    )
    optimizer = create_adam(model.parameters(), 1e-2)
    models.train_mlp(model, optimizer, load_step)
    if load_method == "data":
        for parameter, source in zip(model.parameters(), early_model.parameters(), strict=True):
            parameter.data.copy_(source)
    else:
        model.load_state_dict(copy.deepcopy(early_model.state_dict()), assign=load_method == "assign")
    optimizer = create_adam(model.parameters(), 1e-4)
    models.train_mlp(model, optimizer, 1)
    assert models.compute_test_loss(model) < 1.2 * models.compute_test_loss(early_model)
    models.train_mlp(model, optimizer, 399 - load_step)
    assert astra_fx.verify(model)
    assert models.compute_test_loss(model) < 0.6 * models.compute_test_loss(
        utils.prune_by_magnitude_(early_model, "0.weight", "2.weight")
    )


def test_report_and_finalize_detect_loaded_dense_weights():
    model = fine_tune_model(create_model=models.create_mlp)
    model.load_state_dict(models.create_mlp().state_dict())
    assert astra_fx.report(model)["0.weight"].phase != "frozen"
    with pytest.raises(astra_fx.NotConverged, match="about 24 more steps"):
        astra_fx.finalize(model)


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.RMSprop])
def test_search_recovers_from_nan_steps(optimizer_class):
    model = astra_fx.sparsify(models.create_mlp(), steps=100)
    optimizer = optimizer_class(model.parameters(), 3e-3)
    models.train_mlp(model, optimizer, 40)
    valid_state = copy.deepcopy(model.state_dict())
    for _ in range(6):
        (model(models.create_batch()[0]) * torch.nan).sum().backward()
        optimizer.step()
    model.load_state_dict(valid_state)
    assert models.train_mlp(model, optimizer_class(model.parameters(), 3e-3), 54) < 0.2
    assert astra_fx.verify(model)


def test_master_weight_optimizer_raises_in_first_steps():
    model = astra_fx.sparsify(models.create_mlp().bfloat16())
    master_weights = [parameter.detach().float() for parameter in model.parameters()]
    optimizer = create_adam(master_weights, 1e-2)
    with pytest.raises(RuntimeError, match="master copy"):
        for _ in range(4):
            model(models.create_batch()[0].bfloat16()).sum().backward()
            for master, parameter in zip(master_weights, model.parameters(), strict=True):
                master.grad, parameter.grad = parameter.grad.float(), None
            optimizer.step()
            for master, parameter in zip(master_weights, model.parameters(), strict=True):
                parameter.data.copy_(master)


def test_master_weight_detector_ignores_target_network_and_other_optimizers():
    model, other = astra_fx.sparsify(models.create_mlp(), steps=40), models.create_mlp()
    target, optimizer, other_optimizer = (
        copy.deepcopy(model),
        create_adam(model.parameters(), 1e-2),
        create_adam(other.parameters()),
    )
    for step in range(40):
        models.train_mlp(other, other_optimizer, 1)
        target(models.create_batch()[0]).sum().backward()
        models.train_mlp(model, optimizer, 1, start=step)
        target.load_state_dict(model.state_dict())
    assert astra_fx.verify(model)
