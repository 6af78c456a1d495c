import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.calibration.batches import get_output_mask
from astra_fx.model.plan import get_plan
from astra_fx.oneshot.masked_adam import MaskedAdam, TrainableParameters
from astra_fx.training.distillation.distill import compute_default_lr
from astra_fx.training.distillation.loss import DistillationLoss
from astra_fx.training.distillation.trainer import DistillationTrainer
from tests import models, utils


def compute_probability_distance(model, teacher, batch):
    return float(
        (
            utils.compute_output(model, batch).float().softmax(-1)
            - utils.compute_output(teacher, batch).float().softmax(-1)
        )
        .detach()
        .norm()
    )


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("gpt2", torch.float32), ("llama", torch.bfloat16), ("resnet", torch.float32), ("bare", torch.float32)],
)
def test_distill_reduces_error_and_keeps_support(name, dtype):
    teacher, batch = models.create_model(name)
    batch = {"pixel_values": torch.randn(32, 3, 16, 16)} if name == "resnet" else batch  # Four are too few.
    model, original_teacher = copy.deepcopy(teacher.to(dtype).eval()), copy.deepcopy(teacher)
    astra_fx.prune(model, [batch], method="magnitude")
    before, zeros = (
        compute_probability_distance(model, teacher, batch),
        [p == 0 for p in model.parameters() if p.dim() > 1],
    )
    assert astra_fx.distill(model, teacher, iter([batch]), steps=40) is model
    assert compute_probability_distance(model, teacher, batch) < 0.7 * before
    assert astra_fx.verify(model)
    assert all((p == 0).equal(z) for p, z in zip((p for p in model.parameters() if p.dim() > 1), zeros, strict=True))
    assert utils.has_same_state(teacher, original_teacher)
    assert b"astra_fx" not in pickle.dumps(model)
    assert {(p.dtype, p.grad, p.requires_grad) for p in model.parameters()} == {(dtype, None, True)}


@pytest.mark.parametrize("method", ["astra", "srste"])
def test_distill_continues_active_search(method):
    model = astra_fx.sparsify(models.create_mlp(), method=method)
    assert astra_fx.verify(astra_fx.distill(model, models.create_mlp(), [models.create_batch()[0]], steps=40))


def test_distill_rolls_back_when_loss_increases():
    model, x = models.create_mlp(), models.create_batch()[0]
    astra_fx.prune(model, [x])
    before = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="undone"):
        astra_fx.distill(model, models.create_mlp(), [x], steps=3, lr=10.0)
    assert utils.has_same_state(model, before)


def test_distill_rolls_back_when_overfitting():
    rows = torch.eye(16).split(1)  # The batches are orthogonal, so only the bias generalizes.
    teacher = torch.nn.Linear(16, 64)
    model = utils.prune_by_magnitude_(copy.deepcopy(teacher), "weight")
    teacher.bias.data += 1
    for held_out in range(0, 16, 4):
        teacher.weight.data[:, held_out] -= 1
    with pytest.warns(UserWarning, match="undone"):
        astra_fx.distill(model, teacher, rows, steps=16, lr=0.1)


def test_distill_retries_lower_lr_when_default_increases_loss(monkeypatch):
    monkeypatch.setattr("astra_fx.training.distillation.loss.HIDDEN_LOSS_WEIGHT", 0.0)
    teacher, x, totals = models.create_mlp(), models.create_batch(row_count=1024)[0], set()
    with torch.no_grad():  # The teacher is almost 2:4, so the default learning rate is far too high.
        sparse = utils.prune_by_magnitude_(models.create_mlp(), "0.weight", "2.weight")
        teacher[2].weight.lerp_(sparse[2].weight, 0.999)
        teacher[0].weight.copy_(sparse[0].weight)
    before = (sparse(x) - teacher(x)).norm()
    astra_fx.distill(sparse, teacher, [x], steps=40, progress=lambda step_count, total: totals.add(total))
    assert totals == {40, 80}
    assert (sparse(x) - teacher(x)).norm() < before


def test_get_output_mask_ignores_encoder_padding():
    model, ids = models.create_model("t5")[0], torch.ones(1, 3, dtype=torch.long)
    inputs = {"input_ids": ids, "attention_mask": torch.tensor([[1, 0, 0]])}
    assert get_output_mask(model, ((), {**inputs, "decoder_input_ids": ids})) is None
    assert get_output_mask(model, ((), {**inputs, "labels": torch.tensor([[4, 5, -100]])})).tolist() == [
        [True, True, False]
    ]


def test_distill_rejects_invalid_arguments_without_modifying_model():
    model, x = models.create_mlp(), models.create_batch()[0]
    with pytest.raises(ValueError, match="no sparse weight"):
        astra_fx.distill(model, models.create_mlp(), [x], steps=5)
    astra_fx.prune(model, [x])
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="lr: expected a positive"):
        astra_fx.distill(model, models.create_mlp(), [x], steps=5, lr=0)
    for teacher, data, message in [
        (model, x, "shares its weights"),
        (models.create_mlp(), x * torch.nan, "batch 0"),
        (models.create_mlp(out_features=2), x, "teacher's output"),
    ]:
        with pytest.raises((ValueError, FloatingPointError), match=message):
            astra_fx.distill(model, teacher, [data], steps=5)
    assert utils.has_same_state(model, before)
    assert b"astra_fx" not in pickle.dumps(model)


def test_distill_trains_biases():
    model, teacher = (utils.prune_by_magnitude_(models.create_mlp(), "0.weight") for _ in range(2))
    teacher[4].bias.data += 0.02
    astra_fx.distill(model, teacher, [models.create_batch()[0]], steps=40)
    assert (model[4].bias - teacher[4].bias).norm() < 0.03


@pytest.mark.parametrize("forward", [None, lambda model, batch: model(batch["input_ids"], batch["attention_mask"])])
def test_distill_ignores_padded_tokens(forward, monkeypatch):
    results = []
    for padding_id in (3, 9):
        teacher, batch = models.create_model("llama")
        astra_fx.prune(model := copy.deepcopy(teacher), [batch], method="magnitude")
        batch["input_ids"][:, 8:] = padding_id
        batch["attention_mask"] = (torch.arange(12) < 8).long().expand(4, -1)
        monkeypatch.setattr("astra_fx.training.distillation.trainer._is_significant_improvement", lambda *_: True)
        results.append(astra_fx.distill(model, teacher, [batch], steps=10, forward=forward))
    torch.testing.assert_close(*(model.state_dict() for model in results))


def test_distill_rolls_back_insignificant_gain(monkeypatch):
    model, validation_losses = (
        utils.prune_by_magnitude_(models.create_mlp(), "0.weight"),
        iter([[1.0, 1.0, 1.0], [0.1, 1.5, 1.3]]),
    )
    monkeypatch.setattr(DistillationLoss, "compute_example_losses", lambda *_: next(validation_losses))
    with pytest.warns(UserWarning, match="no gain beyond noise"):
        astra_fx.distill(model, models.create_mlp(), [models.create_batch()[0]], steps=5)
    assert utils.has_same_state(model, utils.prune_by_magnitude_(models.create_mlp(), "0.weight"))


def test_distill_stacks_single_examples_and_excludes_validation_batches():
    model, rows, training_inputs = utils.prune_by_magnitude_(models.create_mlp(), "0.weight"), torch.randn(50, 16), []
    model.register_forward_pre_hook(
        lambda _, args: training_inputs.append(args[0]) if torch.is_grad_enabled() else None
    )
    astra_fx.distill(model, models.create_mlp(), rows.split(1), steps=40)
    assert {len(batch) for batch in training_inputs} == {4}
    assert len(torch.cat(training_inputs).unique(dim=0)) == 40


def test_distill_uses_hidden_states_for_classifier(monkeypatch):
    def measure_validation_error():
        teacher = models.create_model("vit")[0].eval()
        for name, weight in teacher.named_parameters():
            weight.data *= 5 if "layer" in name and weight.dim() == 2 else 1
        astra_fx.prune(model := copy.deepcopy(teacher), data[:1], method="magnitude")
        with warnings.catch_warnings(action="ignore"):
            astra_fx.distill(model, teacher, data[:40], steps=100)
        return utils.compute_squared_error(model, teacher, data[40:])

    data = models.create_batches("vit", 60)
    error_with_hidden_loss = measure_validation_error()
    monkeypatch.setattr("astra_fx.training.distillation.loss.HIDDEN_LOSS_WEIGHT", 0.0)
    assert error_with_hidden_loss < 0.9 * measure_validation_error()


def test_masked_adam_preserves_small_float16_gradients():
    weight, x = torch.nn.Parameter(torch.ones(4, 4).half()), torch.ones(4).half()
    optimizer = MaskedAdam(TrainableParameters([weight]), 0.1, 1)
    optimizer.step(lambda scale: ((weight @ x).float().sum() * 1e-9 * scale).backward(), 0)
    assert (weight < 0.99).all()


@pytest.mark.parametrize("repeat_count", [1, 10])
def test_distill_splits_single_batch_by_examples(repeat_count):
    model, x, inputs = (
        utils.prune_by_magnitude_(models.create_mlp(), "0.weight"),
        models.create_batch(row_count=50)[0],
        {True: set(), False: set()},
    )
    model.register_forward_pre_hook(lambda _, args: inputs[torch.is_grad_enabled()].update(args[0][:, 0].tolist()))
    astra_fx.distill(model, models.create_mlp(), [x] * repeat_count, steps=40)
    assert (len(inputs[True]), len(inputs[False])) == (40, 10)
    assert inputs[True].isdisjoint(inputs[False])


@pytest.mark.parametrize("batch", [{"x": torch.ones(1, 16)}, {"x": torch.ones(2, 16), "lengths": [3, 4]}])
def test_distill_rejects_unsplittable_single_batch(batch):
    model = utils.prune_by_magnitude_(models.create_mlp(), "0.weight")
    with pytest.raises(ValueError, match="one batch that cannot be split"):
        astra_fx.distill(
            model, models.create_mlp(), [batch], steps=5, forward=lambda network, batch: network(batch["x"])
        )


def test_distill_preserves_int8_through_save(tmp_path):
    model, batches = (
        utils.prune_by_magnitude_(models.create_mlp(), "0.weight"),
        [models.create_batch(seed)[0] for seed in range(6)],
    )
    astra_fx.quantize(model, batches[:5], exclude="4")
    error_before = utils.compute_relative_error(model(batches[5]), models.create_mlp()(batches[5]))
    astra_fx.save(astra_fx.distill(model, models.create_mlp(), batches[:5], steps=40), tmp_path / "packed.safetensors")
    loaded = astra_fx.load(models.create_mlp(), tmp_path / "packed.safetensors")
    assert [row.int8 for row in astra_fx.report(loaded).rows] == [True, True, False]
    assert utils.compute_relative_error(loaded(batches[5]), models.create_mlp()(batches[5])) < error_before


def test_distill_rollback_restores_int8_weights_and_qparams():
    model, x = utils.prune_by_magnitude_(models.create_mlp(), "0.weight"), models.create_batch()[0]
    astra_fx.quantize(model, [x])
    before = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="undone"):
        astra_fx.distill(model, models.create_mlp(), [x], steps=3, lr=10.0)
    assert utils.has_same_state(model, before)
    assert get_plan(model) == get_plan(before)


def test_distill_lowers_default_lr_for_rotated_model(monkeypatch):
    learning_rates = []
    monkeypatch.setattr(
        DistillationTrainer, "train_with_rollback", lambda _, rates: not learning_rates.append(rates[0])
    )
    for rotate in (None, 8):
        model, x = models.create_mlp(), models.create_batch()[0]
        astra_fx.prune(model, [x], rotate=rotate, tune=0)
        astra_fx.distill(model, models.create_mlp(), [x], steps=40)
    assert learning_rates[1] == pytest.approx(learning_rates[0] / 3)


def test_default_lr_is_lower_for_convolutions_of_equal_size():
    learning_rates = []
    for layer in (nn.Linear(16, 16), nn.Conv1d(16, 16, 1)):
        model = nn.Sequential(layer)
        astra_fx.prune(model, [torch.randn(4, 16, 16)], method="magnitude", include="0")
        learning_rates.append(compute_default_lr(model, get_plan(model), 40, is_close_to_teacher=False))
    assert learning_rates[1] == pytest.approx(learning_rates[0] / 3)
