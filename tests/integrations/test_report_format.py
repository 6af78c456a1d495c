"""The keys of the report file and of ``--json``, which are part of the released interface."""

import json

import pytest

from astra_fx.integrations.report_format import REPORT_FILE, encode_task_name, read_report
from astra_fx.integrations.tasks.speech import AudioClassification, AudioFeatureExtraction


def test_report_file_has_released_keys(pruned_directory):
    report = json.loads((pruned_directory / REPORT_FILE).read_text())
    assert " ".join(report).startswith(
        "version astra_fx dense_model task settings data quality lost_its_task notes perplexity agreement coverage "
        "sparsity trace "
    )
    expected_settings = "pattern method include exclude int8 float8 rotate max_drop distill_steps length"
    assert " ".join(report["settings"]) == expected_settings
    assert list(report["data"]) == ["source", "windows", "fingerprint"]
    assert list(report["quality"][0]) == ["measure", "records", "before", "after", "drop", "margin"]


def test_json_output_has_released_keys(qwen_directory, pruned_directory, text_path, run_cli, tmp_path):
    eval_output = run_cli("eval", pruned_directory, "--data", text_path, "--dense", qwen_directory)
    assert list(eval_output) == ["perplexity", "task", "records", "notes", "quality", "margins"]
    assert list(run_cli("inspect", pruned_directory)) == ["ok", "sparse", "dense", "failures"]
    assert list(run_cli("export", pruned_directory, "--out", tmp_path / "packed.safetensors")) == ["path", "bytes"]


def test_encode_task_name_keeps_released_audio_names():
    assert encode_task_name(AudioClassification.name) == "sound classification"
    assert encode_task_name(AudioFeatureExtraction.name) == "sound features"


@pytest.mark.parametrize("key", ["version", "settings", "weights"])
def test_read_report_rejects_missing_key(pruned_directory, tmp_path, key):
    report = json.loads((pruned_directory / REPORT_FILE).read_text())
    del report[key]
    (tmp_path / REPORT_FILE).write_text(json.dumps(report))
    with pytest.raises(ValueError, match=f"cannot read .*'{key}'"):
        read_report(tmp_path)
