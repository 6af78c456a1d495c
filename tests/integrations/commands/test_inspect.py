import shutil

import torch
from safetensors.torch import load_file, save_file


def test_inspect_rejects_pickled_checkpoint(qwen_directory, run_cli, tmp_path):
    (tmp_path / "config.json").write_bytes((qwen_directory / "config.json").read_bytes())
    torch.save(load_file(qwen_directory / "model.safetensors"), tmp_path / "pytorch_model.bin")
    assert "safetensors" in run_cli("inspect", tmp_path, exit_code=2)


def test_inspect_shows_plan_or_verification_result(qwen_directory, pruned_directory, run_cli, tmp_path):
    assert run_cli("inspect", qwen_directory, exit_code=1)["plan"]["coverage"] > 0.8
    planned = run_cli("inspect", qwen_directory, "--plan", "--exclude", "*.mlp.*")["plan"]["weights"]
    assert sum(row["pattern"] == "2:4" for row in planned) == 8
    assert run_cli("inspect", pruned_directory)["ok"]
    assert not run_cli("inspect", pruned_directory, "--pattern", "1:4", exit_code=1)["ok"]
    for file in pruned_directory.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    state, name = load_file(pruned_directory / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    save_file({**state, name: state[name] + 1}, tmp_path / "model.safetensors")
    assert list(run_cli("inspect", tmp_path, exit_code=1)["failures"]) == [name]


def test_inspect_rejects_corrupt_or_newer_report(pruned_directory, run_cli, tmp_path):
    shutil.copytree(pruned_directory, tmp_path / "copy")
    for contents, message in [("{", "astra_fx_report.json"), ('{"version": 2}', "version 2"), ("[]", "cannot read")]:
        (tmp_path / "copy" / "astra_fx_report.json").write_text(contents)
        assert message in run_cli("inspect", tmp_path / "copy", exit_code=2)


def test_inspect_verifies_packed_directory(packed_directory, run_cli):
    assert set(run_cli("inspect", packed_directory)["sparse"].values()) == {"7:8"}
