"""`sparsify` under transformers' Trainer."""

import itertools

import pytest
import torch
import transformers

import astra_fx
from astra_fx.runtime.sparse_module import get_searches
from tests import models, utils

pytest.importorskip("accelerate")


def sparsify_with_lora(model, pretrained, is_lora_first):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    if is_lora_first:
        return astra_fx.sparsify(peft.get_peft_model(model, config), pretrained=pretrained)
    return peft.get_peft_model(astra_fx.sparsify(model, pretrained=pretrained), config)


def create_trainer(directory, *, pretrained=None, lora=False, trainer_kwargs=None, **options):
    model, _ = models.create_model("llama")
    examples = [{"input_ids": token_ids, "labels": token_ids} for token_ids in torch.randint(64, (64, 12))]
    arguments = transformers.TrainingArguments(
        directory,
        num_train_epochs=5,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        logging_steps=10,
        save_steps=20,
        use_cpu=True,
        disable_tqdm=True,
        lr_scheduler_type="constant",
        **options,
    )
    if lora:
        model = sparsify_with_lora(model, pretrained, is_lora_first=lora == "first")
    else:
        astra_fx.sparsify(model, pretrained=pretrained)
    return transformers.Trainer(
        model, arguments, train_dataset=examples, eval_dataset=examples[:4], **trainer_kwargs or {}
    )


def test_trainer_provides_total_steps_logs_metrics_and_resumes(tmp_path):
    first = create_trainer(tmp_path)
    first.train()
    assert {search.steps for search in get_searches(first.model)} == {40}
    assert astra_fx.verify(tmp_path / "checkpoint-40")
    logs = [entry for entry in first.state.log_history if "loss" in entry]
    assert [logs[0]["astra/sparsity"], logs[-1]["astra/sparsity"]] == [0, 0.5]
    assert logs[1]["astra/lambda"] > 0

    second = create_trainer(tmp_path / "resumed")
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-20"))
    assert utils.has_same_state(first.model, second.model)


@pytest.mark.parametrize("patience", [None, 1])
def test_trainer_selects_only_sparse_checkpoint_as_best(tmp_path, patience):
    scores = itertools.count(0, -1)  # Each evaluation is worse than the one before.
    trainer_kwargs = {"compute_metrics": lambda _: {"score": next(scores)}}
    trainer_kwargs["callbacks"] = [transformers.EarlyStoppingCallback(patience)] if patience else []
    best_model_options = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 1}
    trainer = create_trainer(
        tmp_path, trainer_kwargs=trainer_kwargs, eval_strategy="steps", eval_steps=2, **best_model_options
    )
    trainer.args.save_steps = 2
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert astra_fx.verify(tmp_path / "final")
    assert astra_fx.verify(trainer.state.best_model_checkpoint)
    assert trainer.state.global_step == (trainer.state.best_global_step + 2 if patience else 40)


def test_trainer_warns_when_stopped_while_dense(tmp_path):
    class StopCallback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 5

    with pytest.warns(UserWarning, match="still dense"):
        create_trainer(tmp_path, trainer_kwargs={"callbacks": [StopCallback()]}).train()


@pytest.mark.filterwarnings("error:astra_fx")
@pytest.mark.parametrize(
    "options",
    [{}, {"bf16": True}, {"gradient_checkpointing": True}, {"torch_compile": True, "torch_compile_backend": "eager"}],
    ids=str,
)
def test_trainer_supports_one_shot_start(tmp_path, options):
    torch.compiler.reset()
    trainer = create_trainer(tmp_path, pretrained=True, **options)
    trainer.train()
    assert set(utils.get_start_modes(trainer.model)) == {"one shot"}
    assert len(astra_fx.verify(tmp_path / "checkpoint-20").sparse) == 14
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("lora", ["first", "last"])
def test_trainer_saves_and_resumes_lora_with_pruned_base(tmp_path, lora):
    peft = pytest.importorskip("peft")
    first, second = create_trainer(tmp_path, lora=lora), create_trainer(tmp_path / "resumed", lora=lora)
    first.train()
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-20"))
    assert utils.has_same_state(first.model, second.model)

    base, inputs = models.create_model("llama", seed=1)
    astra_fx.load(base, tmp_path / "checkpoint-40" / "base.astra.safetensors")
    merged = peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-40").merge_and_unload()
    assert len(astra_fx.verify(merged).sparse) == 14
    torch.testing.assert_close(utils.compute_output(merged, inputs), utils.compute_output(first.model.eval(), inputs))
