import pytest
import torch


def _run_with_fixed_duration(call, device):
    call()
    return 0.5


def test_bench_reports_forward_and_per_token_latency(pruned_directory, run_cli, monkeypatch):
    monkeypatch.setattr("astra_fx.integrations.commands.bench.measure_seconds", _run_with_fixed_duration)
    cases = run_cli("bench", pruned_directory, "--tokens", 4, "--no-compile", "--no-onnx")["cases"]
    assert [case["case"].split(",")[0] for case in cases] == ["forward", "each generated token"]
    assert [(case["dense_ms"], case["sparse_ms"]) for case in cases] == [(500, 500), (500 / 16, 500 / 16)]
    assert list(cases[0]) == ["case", "dense_ms", "sparse_ms", "packed_layers"]


@pytest.mark.parametrize("fast_dtype", [torch.bfloat16, torch.float32])
def test_bench_compares_packed_directory_with_dense_baselines(
    packed_directory, pairs_path, run_cli, monkeypatch, fast_dtype
):
    monkeypatch.setattr("astra_fx.integrations.commands.bench.get_fast_dtype", lambda device: fast_dtype)
    has_onnx = fast_dtype == torch.float32
    result = run_cli("bench", packed_directory, "--data", pairs_path, "--no-compile", *["--no-onnx"] * (not has_onnx))
    variants = result["forms"]
    int8_names = ["dense int8, onnxruntime", *["sparse, onnxruntime"] * has_onnx, "sparse"]
    assert list(variants) == ["dense float32", "dense bfloat16", *int8_names], result["notes"]
    assert variants["sparse"]["bytes"] == (packed_directory / "model.astra.safetensors").stat().st_size
    assert variants["dense float32"]["quality"] == 1
    assert all(0.8 < variants[name]["quality"] < 1 for name in int8_names)
    assert (variants["dense bfloat16"]["quality"] is not None) == (fast_dtype == torch.bfloat16)
