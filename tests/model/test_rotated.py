"""A rotated model keeps its outputs through copying, serialization and export."""

import copy
import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import astra_fx
from tests import models, utils

pytestmark = pytest.mark.filterwarnings("ignore:astra_fx. a rotated model's state dict")


def train_model(model, inputs, steps=5):
    astra_fx.sparsify(model, method="fixed", compile=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        utils.compute_output(model, inputs).square().mean().backward()
        optimizer.step()
    return astra_fx.finalize(model)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "encoder"])
def test_state_dict_contains_dense_weights_and_warns(name):
    (model, inputs), (unrotated, _) = models.create_rotated_model(name), models.create_model(name, seed=1)
    with pytest.warns(UserWarning, match="which are dense"):
        unrotated.load_state_dict(model.state_dict())
    assert list(model.state_dict()) == list(unrotated.state_dict())
    assert (
        utils.compute_relative_error(
            utils.compute_output(unrotated.eval(), inputs), utils.compute_output(model, inputs)
        )
        < 1e-5
    )


def test_save_pretrained_writes_an_unrotated_checkpoint(tmp_path):
    model, inputs = models.create_rotated_model()
    model.save_pretrained(tmp_path)
    assert (
        utils.compute_relative_error(type(model).from_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits)
        < 1e-5
    )


def test_weight_is_the_dense_equivalent_and_read_only():
    layer, x = models.create_rotated_model()[0].model.layers[0].mlp.down_proj, torch.randn(3, 64)
    torch.testing.assert_close(F.linear(x, layer.weight, layer.bias), layer(input=x))
    assert (layer.weight.shape, layer.weight.dtype) == ((32, 64), torch.float32)
    writes = [
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight.detach().zero_(),
        lambda: layer.weight.T[0].zero_(),
        lambda: operator.iadd(layer.weight, 1),
        lambda: nn.init.normal_(layer.weight),
        lambda: setattr(layer.weight, "data", x),
        lambda: setattr(layer, "weight", nn.Parameter(x)),
    ]
    for write in writes:
        with pytest.raises(RuntimeError, match="this layer is rotated"):
            write()


def test_merge_and_unload_raises_on_a_rotated_layer():
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(
        models.create_rotated_model()[0], LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    with pytest.raises(RuntimeError, match="this layer is rotated"):
        adapted.merge_and_unload()


def test_deepcopy_and_pickle_give_equal_independent_models():
    model, inputs = models.create_rotated_model()
    expected, copies = utils.compute_output(model, inputs), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    train_model(model, inputs)
    for model_copy in copies:
        assert utils.compute_output(model_copy, inputs).equal(expected)


def test_fixed_mask_training_updates_cores_and_transforms():
    (model, inputs), (start, _) = models.create_rotated_model(), models.create_rotated_model()
    before, after = (network.model.layers[0].mlp.up_proj for network in (start, train_model(model, inputs)))
    assert (after.core.weight == 0).equal(before.core.weight == 0)
    assert not after.core.weight.equal(before.core.weight)
    assert not after.transform.equal(before.transform)


def test_distill_trains_the_transforms(monkeypatch):
    monkeypatch.setattr("astra_fx.training.distillation.trainer._is_significant_improvement", lambda *_: True)
    (model, inputs), teacher = models.create_rotated_model(), models.randomize_biases(models.create_model("llama")[0])
    before = model.model.layers[0].self_attn.q_proj.transform.clone()
    astra_fx.distill(model, teacher, [inputs], steps=20)
    assert not model.model.layers[0].self_attn.q_proj.transform.equal(before)
    assert astra_fx.verify(model)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_load_state_dict_recovers_trained_transforms_and_sparse_cores(name):
    (trained, inputs), (resumed, _) = models.create_rotated_model(name), models.create_rotated_model(name)
    resumed.load_state_dict(train_model(trained, inputs).state_dict())
    assert astra_fx.verify(resumed)
    assert (
        utils.compute_relative_error(utils.compute_output(resumed, inputs), utils.compute_output(trained, inputs))
        < 1e-4
    )


def test_load_state_dict_loads_unrelated_weights_as_dense_cores():
    (model, inputs), (other, _) = models.create_rotated_model(), models.create_model("llama", seed=1)
    with pytest.warns(UserWarning, match="dense now"):
        model.load_state_dict(other.state_dict())
    assert utils.compute_relative_error(utils.compute_output(model, inputs), utils.compute_output(other, inputs)) < 1e-4
    assert not astra_fx.verify(model)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("target_type", ["unrotated", "rotated"])
def test_save_and_load_preserve_cores_and_transforms(int8, target_type, tmp_path):
    model, inputs = models.create_rotated_model()
    if int8:
        astra_fx.quantize(model, [inputs])
    astra_fx.save(model, tmp_path / "m.safetensors")
    target = (
        models.create_model("llama", seed=1)[0]
        if target_type == "unrotated"
        else models.create_rotated_model(size=4)[0]
    )
    astra_fx.load(target, tmp_path / "m.safetensors")
    assert utils.compute_output(target, inputs).equal(utils.compute_output(model, inputs))
    assert astra_fx.verify(tmp_path / "m.safetensors").sparse == astra_fx.verify(target).sparse
    assert astra_fx.report(target).summary == astra_fx.report(model).summary


def test_load_removes_rotations_for_an_unrotated_file_and_rolls_back_on_mismatch(tmp_path):
    (model, inputs), (unrotated, _), (mismatched, _) = (
        models.create_rotated_model(),
        models.create_model("llama"),
        models.create_model("llama", vocab_size=70),
    )
    astra_fx.save(model, tmp_path / "rotated")
    with pytest.raises(ValueError, match="does not fit"):
        astra_fx.load(mismatched, tmp_path / "rotated")
    assert utils.has_same_state(mismatched, models.create_model("llama", vocab_size=70)[0])
    astra_fx.prune(unrotated, [inputs], method="magnitude")
    astra_fx.save(unrotated, tmp_path / "unrotated")
    assert utils.has_same_state(astra_fx.load(model, tmp_path / "unrotated"), unrotated)
    assert b"astra_fx" not in pickle.dumps(model)


@pytest.mark.parametrize("int8", [False, True])
def test_export_onnx_keeps_the_cores_sparse(int8, tmp_path):
    model, inputs = models.create_rotated_model("bert")
    if int8:
        astra_fx.quantize(model, [inputs])
    result = astra_fx.verify(astra_fx.export_onnx(model, inputs, tmp_path / "m.onnx"))
    assert len(result.sparse) == len(astra_fx.verify(model).sparse)
