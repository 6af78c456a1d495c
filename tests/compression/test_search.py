import copy

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.training.distillation.trainer import DistillationTrainer
from tests import models, utils

pytestmark = pytest.mark.usefixtures("fixed_timings")
BATCHES = list(models.create_correlated_inputs(640, 32).split(64))
VALIDATION_INPUTS, BATCHES = BATCHES[0], BATCHES[1:]


class TwoBranches(nn.Module):
    """Two MLPs of equal cost, of which the second contributes little to the output."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.major, self.minor = (nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(2))
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.major(x) + 0.01 * self.minor(x))


def compute_error(model):
    return float(utils.compute_relative_error(model(VALIDATION_INPUTS), TwoBranches()(VALIDATION_INPUTS)))


def run_search(model, max_error=0.05, **options):
    options = {"accept": lambda trial: compute_error(trial) < max_error, "distill_steps": 60} | options
    return astra_fx.prune(model, iter(BATCHES), "auto", **options)


def test_prune_auto_keeps_fastest_accepted_trial_and_narrows_insensitive_mlp_most(tmp_path):
    model = TwoBranches()
    report = run_search(model, metric=compute_error)
    trials = report.summary["trials"]
    assert report.summary["kernel_speedup"] == max(trial["speedup"] for trial in trials if trial["accepted"]) > 1.8
    assert {trial["stage"] for trial in trials} == {"one shot", "tuned", "distilled"}
    assert report.summary["sparse_metric"] == compute_error(model) < 0.05
    assert model.minor[0].out_features == 16 < model.major[0].out_features
    assert (report["minor.2.weight"].pattern, report["minor.2.weight"].shape) == ("4:16", (32, 16))
    assert astra_fx.verify(model)
    assert "shrunk from 32x64" in str(report)
    assert f"kernel speedup {trials[0]['speedup']:.2f}: one shot" in str(report)
    pytest.importorskip("matplotlib")
    report.plot(tmp_path / "trials.svg")
    assert "Quality against speedup" in (tmp_path / "trials.svg").read_text()


def test_prune_auto_leaves_excluded_layers_and_their_mlp_width_unchanged():
    model = TwoBranches()
    report = run_search(model, accept=lambda trial: True, exclude="minor.2")
    assert model.minor[2].weight.equal(TwoBranches().minor[2].weight)
    assert (model.major[0].out_features, report["minor.0.weight"].pattern) == (16, "4:16")


def test_prune_auto_resumes_with_stored_timings_and_distillations(tmp_path, fixed_timings, monkeypatch):
    expected, model, train_calls = TwoBranches(), TwoBranches(), []
    trial_count = len(run_search(expected).summary["trials"])
    remaining_trials = iter(range(trial_count - 1))

    def accept_until_last_trial(trial):
        if next(remaining_trials, None) is None:
            raise KeyboardInterrupt
        return compute_error(trial) < 0.05

    with pytest.raises(KeyboardInterrupt):
        run_search(model, accept=accept_until_last_trial, journal=tmp_path)
    assert utils.has_same_state(model, TwoBranches())
    fixed_timings.clear()
    monkeypatch.setattr(DistillationTrainer, "train_student", lambda *arguments: train_calls.append(arguments))
    run_search(model, journal=tmp_path)
    assert (fixed_timings, train_calls) == ([], [])
    assert utils.has_same_state(model, expected)


def test_prune_auto_raises_and_keeps_model_if_no_trial_is_accepted():
    model = TwoBranches()
    with pytest.raises(astra_fx.NotAccepted, match="no model was accepted") as error:
        run_search(model, max_error=0.0, distill_steps=0)
    assert {trial["stage"] for trial in error.value.trials} == {"one shot", "tuned"}
    assert utils.has_same_state(model, TwoBranches())
    assert not astra_fx.verify(model)


def test_prune_auto_skips_long_distillation_if_short_one_gains_nothing(monkeypatch):
    step_counts = []
    monkeypatch.setattr(DistillationTrainer, "train_student", lambda self, *_: step_counts.append(self.total_steps))
    trials = run_search(TwoBranches(), distill_steps=300).summary["trials"]
    assert (step_counts, {trial["stage"] for trial in trials}) == ([40], {"one shot", "tuned"})


def test_prune_auto_assigns_patterns_to_convolutions():
    model, x = (
        nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 2, 1)),
        torch.randn(4, 16, 8, 8),
    )
    astra_fx.prune(model, [x], "auto", accept=lambda trial: True)
    assert astra_fx.verify(model).sparse == {"0.weight": "4:16", "2.weight": "4:16"}


def test_prune_auto_recovers_convolutions_with_sequential_pipeline():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 2, 1))
    with pytest.raises(astra_fx.NotAccepted) as error:
        astra_fx.prune(model, [torch.randn(4, 16, 8, 8)], "auto", accept=lambda trial: False, distill_steps=0)
    assert error.value.trials[-1]["stage"] == "tuned"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accept": None}, "requires accept"),
        ({"rotate": 8}, "got method='astra', rotate=8"),
        ({"kernel_dtype": torch.float16}, "kernel_dtype: expected torch.int8"),
        ({"distill_steps": -1}, "distill_steps: expected a non-negative"),
        ({"device": "cuda"}, "cannot offload"),
        ({"forward": lambda model, x: model(x).detach()}, "without no_grad or detach"),
    ],
)
def test_prune_auto_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        run_search(TwoBranches(), **options)


def test_prune_rejects_auto_on_pruned_model_and_auto_options_with_other_patterns():
    model = TwoBranches()
    with pytest.raises(ValueError, match="require pattern='auto', got pattern='2:4'"):
        astra_fx.prune(copy.deepcopy(model), BATCHES, "2:4", distill_steps=10)
    astra_fx.prune(model, BATCHES, method="magnitude")
    with pytest.raises(ValueError, match="requires a dense model"):
        run_search(model)
