import json

import pytest
import torch
import transformers

from tests import models
from tests.integrations.checkpoints import LINES, WORDS, save_bert, save_checkpoint


def test_eval_perplexity_matches_model_loss(qwen_directory, text_path, run_cli):
    model = transformers.AutoModelForCausalLM.from_pretrained(qwen_directory, dtype=torch.float32)
    tokens = torch.tensor([3 + WORDS.index(word) for line in LINES for word in line.split()]).view(-1, 40)
    expected = model(tokens, labels=tokens).loss.exp().item()
    assert run_cli("eval", qwen_directory, "--data", text_path, "--length", 40)["perplexity"] == pytest.approx(
        expected, rel=1e-4
    )


def test_eval_computes_accuracy_and_rejects_unknown_label(run_cli, tmp_path):
    model_directory, model = (
        save_checkpoint(tmp_path / "bert", "bert", torch.float32),
        models.create_model("bert")[0].eval(),
    )
    predictions = [int(model(torch.tensor([[3, 3 + index]])).logits.argmax()) for index in range(4)]
    labels = [float(predictions[0]), f"label_{predictions[1]}", str(predictions[2]), 1 - predictions[3]]
    rows = [json.dumps({"Text": f"w0 w{index}", "label": label}) for index, label in enumerate(labels)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    assert run_cli("eval", model_directory, "--data", tmp_path / "rows.jsonl")["accuracy"] == 0.75
    (tmp_path / "rows.jsonl").write_text('{"text": "w1", "label": "spam"}')
    assert "line 1 has the label 'spam'" in run_cli(
        "eval", model_directory, "--data", tmp_path / "rows.jsonl", exit_code=2
    )


def test_eval_runs_custom_harness_task(qwen_directory, run_cli, tmp_path):
    pytest.importorskip("lm_eval")
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"q": "w1 w2", "answer": i}) for i in (0, 1)))
    files = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)}
    task = {
        "task": "toy",
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "output_type": "multiple_choice",
    }
    task |= {
        "doc_to_text": "q",
        "doc_to_target": "answer",
        "doc_to_choice": ["w3", "w4"],
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "toy.yaml").write_text(json.dumps(task))
    assert run_cli("eval", qwen_directory, "--tasks", "toy", "--task-folder", tmp_path)["toy acc"] == 0.5


def test_eval_samples_sorted_file_uniformly_and_adds_note(run_cli, tmp_path):
    model_directory = save_bert(tmp_path / "bert")
    (tmp_path / "rows.csv").write_text("text,label\n" + "w1 w2,0\n" * 500 + "w1 w2,1\n" * 500)
    assert run_cli("eval", model_directory, "--data", tmp_path / "rows.csv")["accuracy"] == 0.5
    result = run_cli("eval", model_directory, "--data", tmp_path / "rows.csv", "--samples", 200)
    assert result["accuracy"] == pytest.approx(0.5, abs=0.1)
    assert result["margins"]["accuracy"] == pytest.approx(0.069, abs=0.002)
    assert "sample of 200" in result["notes"][0]


def test_eval_fails_without_labels_or_dense_model(pairs_path, run_cli, tmp_path):
    assert "no metric can be computed" in run_cli("eval", save_bert(tmp_path), "--data", pairs_path, exit_code=2)
