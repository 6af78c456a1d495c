"""The search works with any optimizer and any usage of it in the training loop."""

import copy
import io
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import astra_fx
from astra_fx.runtime.sparse_module import get_searches
from tests import models, utils


class Signum(torch.optim.Optimizer):
    """An optimizer that astra_fx has no reader for, with 8-bit state."""

    def __init__(self, params):
        super().__init__(params, {"lr": 5e-3})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                votes = self.state[p].get("votes", torch.zeros_like(p))
                self.state[p]["votes"] = (votes + p.grad.sign()).clamp(-3, 3).to(torch.int8)
                p.sub_(self.state[p]["votes"].float(), alpha=group["lr"] / 3)


def create_torchao_8bit_optimizer(params):
    from torchao.optim import AdamW8bit

    return AdamW8bit(params, 1e-2, block_size=32)


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.5),
    "momentum": lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=1e-4),
    "nesterov": lambda p: torch.optim.SGD(p, 0.05, 0.95, nesterov=True, foreach=True),
    "dampened": lambda p: torch.optim.SGD(p, 1.0, 0.9, 0.9),
    "adam": lambda p: torch.optim.Adam(p, 1e-2, amsgrad=True, weight_decay=1e-5),
    "adamw foreach": lambda p: torch.optim.AdamW(p, 1e-2, foreach=True),
    "adamw fused": lambda p: torch.optim.AdamW(p, torch.tensor(1e-2), fused=True),
    "muon": lambda p: torch.optim.Muon([w for w in p if w.dim() == 2], 0.02),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 2e-3),
    "adafactor": lambda p: torch.optim.Adafactor(p, 0.05),
    "unknown": Signum,
    "8-bit": create_torchao_8bit_optimizer,
}


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_search_outperforms_magnitude_pruning_with_any_optimizer(optimizer_name):
    dense, model = (
        models.create_mlp(),
        astra_fx.sparsify(models.create_mlp()),
    )  # Without steps there is no one-shot fallback.
    with torch.compiler.set_stance("force_eager"):
        losses = [
            models.train_mlp(module, OPTIMIZERS[optimizer_name](module.parameters()), 250) for module in (dense, model)
        ]
    assert all(search.state.frozen for search in get_searches(model))
    assert astra_fx.verify(model)
    x, y = models.create_batch(249)
    assert losses[1] < min(0.06, F.mse_loss(utils.prune_by_magnitude_(dense, "0.weight", "2.weight")(x), y) / 2)


def round_trip_state(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("stop_step", [2, 10, 19])
@pytest.mark.parametrize(
    ("optimizer_name", "options"),
    [
        ("adamw fused", {}),
        ("adamw fused", {"pattern": "80%/global", "every": 3}),
        ("momentum", {"pattern": "50%/4x4", "every": 3}),
        ("sgd", {"every": 3}),
        ("muon", {}),
        ("adam", {"method": "srste"}),
        ("adam", {"method": "gmp"}),
    ],
)
@pytest.mark.parametrize("passes_optimizer", [True, False])
def test_resumed_run_is_bit_identical(stop_step, optimizer_name, options, passes_optimizer):
    def create_run(seed):
        model = models.create_mlp(seed=seed)
        optimizer = OPTIMIZERS[optimizer_name](model.parameters())
        return astra_fx.sparsify(
            model, steps=20, optimizer=optimizer if passes_optimizer else None, **options
        ), optimizer

    uninterrupted_run, interrupted_run, resumed_run = create_run(0), create_run(0), create_run(1)
    models.train_mlp(*uninterrupted_run, 20)
    models.train_mlp(*interrupted_run, stop_step)
    for old, new in zip(interrupted_run, resumed_run, strict=True):
        new.load_state_dict(round_trip_state(old.state_dict()))
    models.train_mlp(*resumed_run, 20 - stop_step, start=stop_step)
    assert utils.has_same_state(uninterrupted_run[0], resumed_run[0])
    assert resumed_run[0][0].search.state.step_count == 20


def test_load_state_dict_rejects_different_pattern():
    model = astra_fx.sparsify(models.create_mlp(), steps=20)
    models.train_mlp(model, optimizer := torch.optim.Adam(model.parameters()), 10)
    other_model = models.create_mlp()
    astra_fx.sparsify(other_model, "1:4", optimizer=(other_optimizer := torch.optim.Adam(other_model.parameters())))
    with pytest.raises(ValueError, match=r"2:4.*0\.weight.*1:4"):
        other_optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("method", ["astra", "srste"])
def test_grad_scaler_overflow_changes_no_state(fused, method):
    model = astra_fx.sparsify(models.create_mlp(), steps=40, method=method)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(16):
        previous_model, state = copy.deepcopy(model), copy.deepcopy(model[0].search.state_dict())
        optimizer.zero_grad()
        x, y = models.create_batch(step)
        scaler.scale(F.mse_loss(model(x), y) * (torch.inf if step == 15 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert utils.has_same_state(model, previous_model)
    assert model[0].search.state.step_count == 15
    for key, value in model[0].search.state_dict().items():
        assert value == state[key] if isinstance(value, str) else value.equal(state[key])


@pytest.mark.parametrize(
    "variant", ["scheduler first", "closure", "accumulation", "subclass", "two optimizers", "maximize"]
)
def test_step_count_increments_once_per_update(variant):
    class Subclass(torch.optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    def run_training(variant):
        model = models.create_mlp()
        groups = [{"params": model[:2].parameters(), "lr": 2e-2}, {"params": model[2:].parameters(), "lr": 5e-3}]
        optimizer_class = Subclass if variant == "subclass" else torch.optim.Adam
        sign = -1 if variant == "maximize" else 1
        group_lists = [[group] for group in groups] if variant == "two optimizers" else [groups]
        optimizers = [optimizer_class(group_list, maximize=sign < 0) for group_list in group_lists]
        if variant != "scheduler first":
            astra_fx.sparsify(model, steps=40)
        schedulers = [lr_scheduler.CosineAnnealingLR(optimizer, 40) for optimizer in optimizers]
        if variant == "scheduler first":
            astra_fx.sparsify(model, steps=40, optimizer=optimizers[0])
        for step in range(22):

            def closure(step=step):
                model.zero_grad()
                x, y = models.create_batch(step)
                for _ in range(micro_batch_count := 2 if variant == "accumulation" else 1):
                    (sign * F.mse_loss(model(x), y) / micro_batch_count).backward()

            if variant != "closure":
                closure()
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step(closure if variant == "closure" else None)
                scheduler.step()
        return model

    reference = run_training(None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = run_training(variant)
    assert utils.has_same_state(model, reference)
    assert [search.state.step_count for search in get_searches(model)] == [22, 22]
    assert model[0].search.state.last_lr == pytest.approx(4 * model[2].search.state.last_lr)


def test_search_starts_when_layer_is_added_to_optimizer():
    model = astra_fx.sparsify(models.create_mlp(), steps=20)
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[2:].parameters(), 1e-2)
    models.train_mlp(model, optimizer, 20)
    assert model[0].weight.equal(models.create_mlp()[0].weight)
    assert utils.is_2_4(model[2].weight)
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
    models.train_mlp(model, optimizer, 20)
    assert astra_fx.verify(model)


def test_step_without_gradient_does_not_shrink():
    model = astra_fx.sparsify(models.create_mlp(), steps=40)
    models.train_mlp(model, optimizer := torch.optim.Adam(model.parameters(), 1e-2), 15)
    previous_model = copy.deepcopy(model)
    optimizer.zero_grad()
    optimizer.step()
    assert utils.has_same_state(model, previous_model)
    assert model[0].search.state.update_count == 15


def test_step_rejects_budget_shared_across_optimizers():
    model = astra_fx.sparsify(models.create_mlp(), "50%/global")
    with pytest.raises(RuntimeError, match="need one optimizer"):
        models.train_mlp(model, torch.optim.Adam(model[0].parameters()), 1)


def test_step_count_ignores_repeated_lbfgs_closure_calls():
    model, (x, y) = astra_fx.sparsify(nn.Linear(16, 4), steps=30), models.create_batch(row_count=200)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        return loss

    for _ in range(30):
        optimizer.step(closure)
    assert model.search.state.step_count == 30
    assert astra_fx.verify(model)


def test_pre_step_masks_gradient_for_non_elementwise_optimizer():
    model = astra_fx.sparsify(utils.prune_by_magnitude_(models.create_mlp(), "2.weight"), method="fixed")
    models.train_mlp(model, OPTIMIZERS["muon"](model.parameters()), 2)
    assert not model[2].weight.grad[model[2].weight == 0].any()


def test_search_continues_after_unpickling_in_new_process(tmp_path):
    torch.save(
        astra_fx.sparsify(models.create_mlp(), steps=40, example_inputs=models.create_batch()[0]), tmp_path / "model.pt"
    )
    script = (
        "import sys, torch; from tests import models, utils\n"
        "model = torch.load(sys.argv[1], weights_only=False)\n"
        "models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), 40); assert utils.is_2_4(model[0].weight)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"]).returncode == 0


def test_gradient_average_is_unchanged_by_nesterov_foreach():
    averages = []
    for foreach in (True, False):
        model = astra_fx.sparsify(models.create_mlp(), rho=0.9)
        models.train_mlp(model, torch.optim.SGD(model.parameters(), 0.01, 0.9, nesterov=True, foreach=foreach), 10)
        averages.append(model[0].search.weights[0].state["average"])
    torch.testing.assert_close(*averages)


def test_load_state_dict_rejects_newer_version():
    model = astra_fx.sparsify(models.create_mlp())
    state = model[0].search.state_dict()
    with pytest.raises(ValueError, match="version 4"):
        model[0].search.load_state_dict(
            {**state, "progress": state["progress"].replace('"version": 3', '"version": 4')}
        )


def test_step_raises_during_cuda_graph_capture(monkeypatch):
    model, other_model = astra_fx.sparsify(models.create_mlp()), models.create_mlp()
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    torch.optim.SGD(other_model.parameters()).step()
    with pytest.raises(RuntimeError, match="outside the graph"):
        torch.optim.SGD(model.parameters()).step()
