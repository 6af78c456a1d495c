import copy
import subprocess
import sys

import pytest
import torch

import astra_fx
from astra_fx.model.plan import get_plan, set_plan
from astra_fx.model.weight_stats import WeightStats
from tests import models, utils

peft = pytest.importorskip("peft")


def train_model(model, inputs, steps):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        optimizer.step()


@pytest.mark.parametrize(("name", "targets"), [("llama", ["q_proj", "down_proj"]), ("gpt2", ["c_attn", "c_proj"])])
@pytest.mark.parametrize("adapters_first", [True, False])
def test_merge_and_unload_preserves_sparsity_and_outputs(name, targets, adapters_first):
    sparse_model, inputs = models.create_model(name)
    train_model(astra_fx.sparsify(sparse_model, method="asp", warmup=0), inputs, 1)
    model, _ = models.create_model(name)
    model.load_state_dict(sparse_model.state_dict())
    config = peft.LoraConfig(r=4, target_modules=targets, fan_in_fan_out=name == "gpt2")
    if adapters_first:
        model = astra_fx.sparsify(peft.get_peft_model(model, config), method="fixed")
    else:
        model = peft.get_peft_model(astra_fx.sparsify(model, method="fixed"), config)
    initial_output = utils.compute_output(model.eval(), inputs)
    train_model(model, inputs, 10)
    trained = utils.compute_output(model, inputs)
    merged = astra_fx.finalize(model.merge_and_unload())
    assert len(astra_fx.verify(merged).sparse) == len(astra_fx.verify(sparse_model).sparse)
    assert astra_fx.verify(merged)
    torch.testing.assert_close(utils.compute_output(merged, inputs), trained, atol=1e-5, rtol=1e-4)
    assert (trained - initial_output).norm() > 0.05 * initial_output.norm()


def test_sparsify_rejects_a_search_on_a_dense_frozen_base():
    model = peft.get_peft_model(models.create_model("llama")[0], peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="dense and frozen under a LoRA adapter"):
        astra_fx.sparsify(model, method="gmp")


@pytest.mark.parametrize("adapters_first", [True, False])
def test_peft_rejects_a_masked_adapter_on_a_base_without_a_plan(tmp_path, adapters_first):
    def create_base():
        model, inputs = models.create_model("llama")
        return utils.prune_by_magnitude_(
            model, *(name for name, _ in model.named_parameters() if "proj" in name)
        ), inputs

    (model, inputs), config = create_base(), peft.LoraConfig(r=4, target_modules=["q_proj"])
    if adapters_first:
        model = astra_fx.sparsify(peft.get_peft_model(model, config), method="fixed")
    else:
        model = peft.get_peft_model(astra_fx.sparsify(model, method="fixed"), config)
    train_model(model, inputs, 5)
    model.save_pretrained(tmp_path)
    assert config.init_lora_weights is True
    assert not list(tmp_path.glob("base*"))
    with pytest.raises(ValueError, match=r"astra_fx\.sparsify\(base"):
        peft.PeftModel.from_pretrained(create_base()[0], tmp_path)
    loaded = peft.PeftModel.from_pretrained(astra_fx.sparsify(create_base()[0], method="fixed"), tmp_path)
    torch.testing.assert_close(utils.compute_output(loaded, inputs), utils.compute_output(model.eval(), inputs))


def test_load_enables_lora_masking_in_a_new_process(tmp_path):
    astra_fx.save(utils.prune_by_magnitude_(models.create_mlp(), "0.weight"), tmp_path / "file")
    script = (
        "import sys, astra_fx, peft; from tests import models, utils\n"
        "model = astra_fx.load(models.create_mlp(), sys.argv[1])\n"
        "model = peft.get_peft_model(model, peft.LoraConfig(target_modules=['0'], init_lora_weights=False))\n"
        "assert utils.is_2_4(model.merge_and_unload()[0].weight)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "file"]).returncode == 0


def create_adapter(base, directory, targets, **options):
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(copy.deepcopy(base), config)
    adapted.save_pretrained(directory)
    return adapted


@pytest.mark.parametrize("is_trainable", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
def test_peft_loads_a_standard_adapter_unmasked(tmp_path, is_trainable, use_dora):
    base, x = utils.prune_by_magnitude_(models.create_mlp(), "0.weight"), models.create_correlated_inputs()
    expected = create_adapter(base, tmp_path / "adapter", ["0"], use_dora=use_dora)(x)
    astra_fx.save(base, tmp_path / "base")
    base = astra_fx.load(models.create_mlp(), tmp_path / "base")
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=is_trainable)
    torch.testing.assert_close(model(x), expected)
    assert model.peft_config["default"].init_lora_weights is False
    torch.testing.assert_close(model.merge_and_unload()(x), expected)


def test_peft_loads_masked_and_standard_adapters_on_one_base(tmp_path):
    base, x = utils.prune_by_magnitude_(models.create_mlp(), "0.weight"), models.create_correlated_inputs()
    expected = {"standard": create_adapter(base, tmp_path / "standard", ["0"])(x)}
    astra_fx.save(base, tmp_path / "base")
    astra_fx.load(base, tmp_path / "base")
    expected["masked"] = create_adapter(base, tmp_path / "masked", ["0"])(x)
    model = peft.PeftModel.from_pretrained(astra_fx.accelerate(base, force=True), tmp_path / "masked", "masked")
    model.load_adapter(tmp_path / "standard", "standard")
    for name, output in expected.items():
        model.set_adapter(name)
        torch.testing.assert_close(model(x), output)


def test_prune_does_not_mask_a_trained_adapter_until_sparsify(tmp_path):
    model, x = create_adapter(models.create_mlp(), tmp_path / "adapter", ["0"]), models.create_correlated_inputs()
    astra_fx.prune(model, [x], tune=0)
    astra_fx.save(model, tmp_path / "model")
    loaded = astra_fx.load(create_adapter(models.create_mlp(), tmp_path / "other", ["0"]), tmp_path / "model")
    for candidate in (model, loaded):
        assert candidate.base_model.model[0].get_delta_weight("default").all()
    astra_fx.sparsify(model, method="fixed")
    assert utils.is_2_4(model.base_model.model[0].get_delta_weight("default"))


@pytest.mark.parametrize("rotate", [None, 8])
@pytest.mark.parametrize("target", ["0", "2"], ids=["outputs", "inputs"])
def test_peft_rejects_an_adapter_for_the_unpermuted_basis(tmp_path, rotate, target):
    model, x = models.create_mlp(), models.create_correlated_inputs()
    create_adapter(model, tmp_path / "original", [target])
    astra_fx.prune(model, [x], permute=True, rotate=rotate, tune=0)
    astra_fx.save(model, tmp_path / "model")
    expected = create_adapter(model, tmp_path / "new", [target])(x)
    for base in (model, astra_fx.load(models.create_mlp(), tmp_path / "model")):
        with pytest.raises(ValueError, match="changed the basis"):
            peft.PeftModel.from_pretrained(base, tmp_path / "original")
    loaded = peft.PeftModel.from_pretrained(astra_fx.load(models.create_mlp(), tmp_path / "model"), tmp_path / "new")
    torch.testing.assert_close(loaded(x), expected)


def test_peft_rejects_an_adapter_on_a_stored_model_with_a_folded_rotation(tmp_path):
    model = models.create_mlp()
    create_adapter(model, tmp_path / "adapter", ["0"])
    astra_fx.prune(model, [models.create_correlated_inputs()], tune=0)
    folded = WeightStats(rotation_skip_reason="its rotation is folded into the layer before")
    set_plan(model, {"2.weight": get_plan(model)["2.weight"].with_stats(folded)})
    astra_fx.save(model, tmp_path / "model")
    with pytest.raises(ValueError, match="changed the basis"):
        peft.PeftModel.from_pretrained(astra_fx.load(models.create_mlp(), tmp_path / "model"), tmp_path / "adapter")
