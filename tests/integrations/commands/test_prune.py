import json
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

import astra_fx
from astra_fx.cli import main
from astra_fx.integrations.output_directory import OutputDirectory
from astra_fx.oneshot.target_pruner import TargetPruner
from tests.integrations.checkpoints import SHORT_RUN_OPTIONS, create_sentences, save_bert, save_checkpoint, write_jsonl


def test_prune_writes_checkpoint_in_original_dtype_with_tokenizer_and_report(qwen_directory, pruned_directory):
    model = transformers.AutoModelForCausalLM.from_pretrained(pruned_directory, dtype="auto")
    assert model.dtype == torch.bfloat16
    assert len(astra_fx.verify(model).sparse) == 14
    assert transformers.AutoTokenizer.from_pretrained(pruned_directory)("w0").input_ids == [3]
    assert (pruned_directory / "config.json").read_text() == (qwen_directory / "config.json").read_text()
    report = json.loads((pruned_directory / "astra_fx_report.json").read_text())
    assert report["settings"]["pattern"] == "2:4"
    assert report["data"]["windows"] == 6
    assert len(report["data"]["fingerprint"]) == 16
    assert report["perplexity"]["before"] != report["perplexity"]["after"]
    assert sum(row["error"] is not None for row in report["weights"]) == 14
    assert not list(pruned_directory.parent.glob("*partial"))


def test_prune_generates_calibration_text_without_data(qwen_directory, run_cli, tmp_path):
    result = run_cli(
        "prune",
        qwen_directory,
        "--out",
        tmp_path / "a" / "b",
        "--pattern",
        "1:4",
        "--distill-steps",
        3,
        *SHORT_RUN_OPTIONS,
    )
    assert result["data"]["source"] == "sampled from the model"
    assert set(run_cli("inspect", tmp_path / "a" / "b")["sparse"].values()) == {"1:4"}


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_prune_requires_data_for_non_causal_model_and_accepts_short_file(name, run_cli, tmp_path):
    model_directory = save_checkpoint(tmp_path / "model", name, torch.float32)
    assert "pass --data" in run_cli("prune", model_directory, "--out", tmp_path / "out", exit_code=2)
    (tmp_path / "short.txt").write_text("w1 w2 w3 w4 w5 w6")
    assert (
        run_cli("prune", model_directory, "--out", tmp_path / "out", "--data", tmp_path / "short.txt")["perplexity"]
        is None
    )
    assert astra_fx.verify(tmp_path / "out")


def test_prune_resumes_from_last_completed_target_after_sigterm(
    qwen_directory, text_path, pruned_directory, run_cli, tmp_path, monkeypatch
):
    arguments = [
        "prune",
        str(qwen_directory),
        "--out",
        str(tmp_path / "out"),
        "--data",
        str(text_path),
        *SHORT_RUN_OPTIONS,
    ]
    script = f"""
import os, sys, torch
from astra_fx import cli
from astra_fx.oneshot.resume_cache import ResumeCache
torch.set_num_threads(1)
write_entry = ResumeCache.write_entry
ResumeCache.write_entry = lambda *args: (write_entry(*args), os.kill(os.getpid(), {int(signal.SIGTERM)}))
cli.main(sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode
    assert not (tmp_path / "out").exists()
    pruned_paths, prune_weights = [], TargetPruner.prune_weights
    monkeypatch.setattr(
        TargetPruner,
        "prune_weights",
        lambda self, calls: pruned_paths.append(self.target.path) or prune_weights(self, calls),
    )
    run_cli(*arguments)
    assert pruned_paths == ["model.layers.1"]
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == (
        pruned_directory / "model.safetensors"
    ).read_bytes()


def test_invalid_arguments_print_no_traceback_and_write_nothing(
    qwen_directory, text_path, pruned_directory, run_cli, tmp_path
):
    (tmp_path / "empty.txt").write_text("\n\n")
    (tmp_path / "file").touch()
    output_option, original_contents = (
        ["--out", tmp_path / "out"],
        {file: file.read_bytes() for file in qwen_directory.iterdir()},
    )
    for arguments, message in [
        (["prune", qwen_directory, "--out", qwen_directory], "never written to"),
        (["prune", qwen_directory, "--out", pruned_directory], "not an empty directory"),
        (["prune", qwen_directory, "--out", tmp_path / "file" / "out"], "cannot write"),
        (["prune", qwen_directory, *output_option, "--pattern", "4:2"], "0 < N < M"),
        (["prune", qwen_directory, *output_option, "--data", tmp_path / "none.txt"], "does not exist"),
        (["prune", qwen_directory, *output_option, "--data", tmp_path / "empty.txt"], "is empty"),
        (["prune", qwen_directory, *output_option, "--exclude", "q_proj"], "Did you mean"),
        (["prune", tmp_path / "none", *output_option], "not a directory"),
        (["inspect", tmp_path], "no config.json"),
        (["eval", qwen_directory], "requires --data"),
        (["export", qwen_directory, "--out", tmp_path / "dense.onnx"], "no sparse weight"),
        (["export", pruned_directory, "--out", pruned_directory / "model.safetensors"], "never overwritten"),
        (["export", pruned_directory, "--out", tmp_path / "model.pt"], "must end in"),
    ]:
        error = run_cli(*arguments, exit_code=2)
        assert message in error
        assert "Traceback" not in error
    assert sorted(file.name for file in tmp_path.iterdir()) == ["empty.txt", "file"]
    assert {file: file.read_bytes() for file in qwen_directory.iterdir()} == original_contents


def test_prune_rejects_locked_output_directory(qwen_directory, text_path, run_cli, tmp_path):
    with OutputDirectory(tmp_path / "out", qwen_directory).acquire_lock():
        assert "another run" in run_cli(
            "prune", qwen_directory, "--out", tmp_path / "out", "--data", text_path, exit_code=2
        )
    assert not list(tmp_path.iterdir())


def test_max_drop_leaves_layers_dense_and_reports_metric_of_saved_checkpoint(run_cli, tmp_path):
    model_directory, test_path = (
        save_bert(tmp_path / "dense", "Model"),
        write_jsonl(tmp_path / "test.jsonl", create_sentences(60, 1)),
    )
    data = ["--data", write_jsonl(tmp_path / "data.jsonl", create_sentences(400)), "--eval-data", test_path]
    options = ["--pattern", "1:4", "--int8", "--max-drop", 2, "--distill-steps", 2]
    result = run_cli("prune", model_directory, "--out", tmp_path / "out", *data, *options)
    quality, *_ = result["quality"]
    assert not result["trials"][0]["accepted"]
    assert 0 < result["coverage"] < result["trials"][0]["coverage"]
    assert quality["records"] == 60
    assert quality["drop"] <= 2
    assert run_cli("eval", tmp_path / "out", "--data", test_path)["cosine"] == pytest.approx(quality["after"])


def test_float8_writes_a_packed_directory(run_cli, tmp_path):
    arguments = ["prune", save_bert(tmp_path / "dense", "Model"), "--out", tmp_path / "out", "--float8"]
    arguments += ["--data", write_jsonl(tmp_path / "data.jsonl", create_sentences(50)), "--distill-steps", 0]
    result = run_cli(*arguments, "--method", "magnitude", exit_code=None)
    assert (result["settings"]["float8"], result["settings"]["int8"]) == (True, False)
    rows = [row for row in astra_fx.report(astra_fx.from_pretrained(tmp_path / "out")).rows if row.pattern]
    assert {(row.float8, row.int8) for row in rows} == {(True, False)}


def test_auto_pattern_writes_narrowed_packed_directory_within_max_drop(run_cli, tmp_path, fixed_timings):
    test_path, output_directory = write_jsonl(tmp_path / "test.jsonl", create_sentences(30, 1)), tmp_path / "out"
    data = ["--data", write_jsonl(tmp_path / "data.jsonl", create_sentences(150)), "--eval-data", test_path]
    arguments = ["prune", save_bert(tmp_path / "dense", "Model"), "--out", output_directory, *data, "--pattern", "auto"]
    assert "requires --max-drop" in run_cli(*arguments, exit_code=2)
    assert "combined with --float8" in run_cli(*arguments, "--max-drop", 10, "--float8", exit_code=2)
    result = run_cli(*arguments, "--int8", "--max-drop", 10, "--distill-steps", 2)
    quality, *_ = result["quality"]
    assert (quality["records"], result["settings"]["pattern"]) == (30, "auto")
    assert result["trace"] == "traced"
    assert result["kernel_speedup"] == max(trial["speedup"] for trial in result["trials"] if trial["accepted"])
    assert transformers.AutoConfig.from_pretrained(output_directory).intermediate_size < 64
    assert run_cli("eval", output_directory, "--data", test_path)["cosine"] == pytest.approx(quality["after"])
    assert run_cli("inspect", output_directory)["sparse"]
    run_cli("export", output_directory, "--out", tmp_path / "packed.safetensors")


def test_max_drop_writes_nothing_if_unattainable(qwen_directory, run_cli, tmp_path):
    model_directory = save_bert(tmp_path / "dense", "Model")
    data = ["--data", write_jsonl(tmp_path / "data.jsonl", [{"text": text} for text in create_sentences(50)])]
    result = run_cli(
        "prune", model_directory, "--out", tmp_path / "out", *data, "--max-drop", 0, "--distill-steps", 0, exit_code=1
    )
    assert result["quality"][0]["drop"] > 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data.jsonl", "dense"]


def test_prune_exits_with_1_above_drop_threshold(run_cli, tmp_path):
    data = ["--data", write_jsonl(tmp_path / "data.jsonl", [{"text": text} for text in create_sentences(100)])]
    options = ["--pattern", "1:32", "--method", "magnitude"]
    result = run_cli(
        "prune", save_bert(tmp_path / "dense", "Model"), "--out", tmp_path / "out", *data, *options, exit_code=1
    )
    assert result["lost_its_task"]


def test_prune_reports_unmeasured_quality_without_test_split(tmp_path, capsys):
    (tmp_path / "one.txt").write_text("w1 w2 w3")
    options = ["--out", str(tmp_path / "out"), "--data", str(tmp_path / "one.txt")]
    assert main(["prune", str(save_bert(tmp_path / "dense")), *options]) == 0
    assert "quality was not measured" in capsys.readouterr().out


def test_calibration_size_scales_with_widest_layer(run_cli, tmp_path):
    data = ["--data", write_jsonl(tmp_path / "data.jsonl", create_sentences(1000))]  # Seven tokens each, on average.
    result = run_cli(
        "prune", save_bert(tmp_path / "dense", num_hidden_layers=2), "--out", tmp_path / "out", *data, exit_code=None
    )
    assert result["data"]["windows"] * 7 / (6 * 64) == pytest.approx(1.25, abs=0.5)


@pytest.mark.parametrize(("max_drop", "steps"), [(50, 0), (2, 2)])
def test_max_drop_distills_only_if_pruned_model_exceeds_it(run_cli, tmp_path, monkeypatch, max_drop, steps):
    monkeypatch.setattr("astra_fx.integrations.commands.prune.MAX_DROP_DISTILL_STEPS", 2)
    data = [
        "--data",
        write_jsonl(tmp_path / "data.jsonl", create_sentences(400)),
        "--pattern",
        "1:4",
        "--max-drop",
        max_drop,
    ]
    result = run_cli("prune", save_bert(tmp_path / "dense", "Model"), "--out", tmp_path / "out", *data)
    assert result["settings"]["distill_steps"] == steps
    assert result["trials"][0]["accepted"] == (not steps)


def test_output_has_no_training_data_paths_or_example_values(run_cli, tmp_path):
    model_directory, output_directory = save_bert(tmp_path / "dense"), tmp_path / "out"
    expected_names = {file.name for file in model_directory.iterdir()} | {
        "astra_fx_report.json",
        "LICENSE",
        "README.md",
    }
    for name in ("train.log", "trainer_state.json", "README.md", "LICENSE"):
        (model_directory / name).write_text("")
    for name in ("tokenizer.json", "model.safetensors"):
        (model_directory / name).chmod(0o600)
    data_path = write_jsonl(
        model_directory / "data.jsonl", [{"text": text, "label": "secret"} for text in create_sentences(20)]
    )
    result = run_cli("prune", model_directory, "--data", data_path, "--out", output_directory, "--int8", exit_code=None)
    assert "secret" in str(result["notes"])
    modes = {file.name: file.stat().st_mode for file in output_directory.iterdir()}
    assert set(modes) == expected_names - {"model.safetensors"} | {"model.astra.safetensors"}
    assert sys.platform == "win32" or not (modes["tokenizer.json"] | modes["model.astra.safetensors"]) & 0o077
    report = "".join((output_directory / name).read_text() for name in ("astra_fx_report.json", "README.md"))
    assert "secret" not in report
    assert tmp_path.name not in report


def test_existing_output_directory_is_filled_in_place(qwen_directory, tmp_path):
    """A mount point cannot be replaced, and its parent may be read-only."""
    (output_directory := tmp_path / "volume").mkdir()
    (output_directory / "lost+found").mkdir()
    inode, output = output_directory.stat().st_ino, OutputDirectory(output_directory, qwen_directory)
    with output.acquire_lock():
        assert list(tmp_path.iterdir()) == [output_directory]
        model = transformers.AutoModelForCausalLM.from_pretrained(qwen_directory)
        output.commit_checkpoint(output.stage_checkpoint(model, "checkpoint", model.dtype, is_packed=False), {}, "")
    assert output_directory.stat().st_ino == inode
    expected_names = {file.name for file in qwen_directory.iterdir()} | {
        "astra_fx_report.json",
        "README.md",
        "lost+found",
    }
    assert {file.name for file in output_directory.iterdir()} == expected_names


def test_max_drop_requires_enough_labels_above_chance(run_cli, tmp_path):
    model_directory, texts = save_bert(tmp_path / "dense"), create_sentences(300)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory)
    inputs = transformers.AutoTokenizer.from_pretrained(model_directory)(texts, padding=True, return_tensors="pt")
    model.classifier.bias.data -= model(**inputs).logits.median(0).values.detach()
    model.save_pretrained(model_directory)
    labels = model(**inputs).logits.argmax(-1).tolist()

    def prune_with_labels(is_inverted, max_drop, exit_code):
        records = [{"text": text, "label": label ^ is_inverted} for text, label in zip(texts, labels, strict=True)]
        options = [
            "--data",
            write_jsonl(tmp_path / "data.jsonl", records),
            "--max-drop",
            max_drop,
            "--method",
            "magnitude",
        ]
        return run_cli("prune", model_directory, "--out", tmp_path / "out", *options, exit_code=exit_code)

    assert "at least 100 validation and test examples" in prune_with_labels(False, 1, exit_code=2)
    assert "not measurably above chance" in prune_with_labels(True, 90, exit_code=2)
    assert prune_with_labels(False, 90, exit_code=0)["quality"][0]["before"] == 1


@pytest.mark.parametrize(("labels", "message"), [(["spam"], "has the label 'spam'"), ([0, None], "has no label")])
def test_max_drop_rejects_invalid_labels(run_cli, tmp_path, labels, message):
    records = [{"text": text, "label": labels[index % len(labels)]} for index, text in enumerate(create_sentences(60))]
    options = ["--data", write_jsonl(tmp_path / "data.jsonl", records), "--max-drop", 90, "--method", "magnitude"]
    assert message in run_cli("prune", save_bert(tmp_path / "dense"), "--out", tmp_path / "out", *options, exit_code=2)
    assert not (tmp_path / "out").exists()


def test_int8_checkpoint_keeps_bfloat16_dtype(qwen_directory, text_path, run_cli, tmp_path):
    options = ["--data", text_path, *SHORT_RUN_OPTIONS, "--method", "wanda", "--int8"]
    run_cli("prune", qwen_directory, "--out", tmp_path / "out", *options)
    model = astra_fx.from_pretrained(tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"
    assert model(torch.tensor([[3, 4]])).logits.dtype == torch.bfloat16
    run_cli("export", tmp_path / "out", "--out", tmp_path / "exported.safetensors")
    int8_names = [
        {name for name in load_file(path) if name.endswith("::row_scales")}
        for path in (tmp_path / "out" / "model.astra.safetensors", tmp_path / "exported.safetensors")
    ]
    assert len(int8_names[0]) >= 14
    assert int8_names[0] == int8_names[1]
