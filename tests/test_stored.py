"""Files that a release wrote open with all their values in every later one. Never regenerate those in golden/.

``expected.safetensors`` has the inputs, the outputs and the state dicts that the releasing source computed from them.
"""

import json
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

import astra_fx
import astra_fx.inference.cpu
from astra_fx.export.onnx.record import WeightRecord, read_record
from astra_fx.integrations.report_format import read_report
from astra_fx.kernels.cpu import isa
from astra_fx.model.plan import deserialize_plan, serialize_plan
from astra_fx.model.rotated import keep_cores_in_state_dict
from astra_fx.serving.output_check import create_session
from tests import models, utils

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
EXPECTED = load_file(GOLDEN_DIRECTORY / "expected.safetensors")
requires_cpu_kernels = pytest.mark.skipif(not isa.get_host_isa(), reason="the CPU kernels do not support this CPU")
INT8_TOLERANCE = 1e-2
"""The kernels round int8 activations differently from the release: dynamically, also for convolutions."""


def assert_state_matches(model, name):
    prefix = f"{name}/state/"
    expected = {key.removeprefix(prefix): tensor for key, tensor in EXPECTED.items() if key.startswith(prefix)}
    with keep_cores_in_state_dict():
        torch.testing.assert_close(dict(model.state_dict()), expected, atol=0, rtol=0)


def assert_output_matches(model, name, tolerance=1e-5):
    assert utils.compute_relative_error(model(EXPECTED[f"{name}/input"]), EXPECTED[f"{name}/output"]) < tolerance


def test_load_reads_packed_file_version_1():
    model = astra_fx.load(models.create_mlp(hidden_features=8), GOLDEN_DIRECTORY / "packed-1.safetensors")
    expected = utils.prune_by_magnitude_(models.create_mlp(hidden_features=8, seed=1), "0.weight", "2.weight")
    assert utils.has_same_state(model, expected)
    assert astra_fx.report(model)["0.weight"].pattern == "2:4"


def test_load_reads_packed_file_version_2():
    model = astra_fx.load(models.create_mlp(hidden_features=8), GOLDEN_DIRECTORY / "packed-2.safetensors")
    original = utils.prune_by_magnitude_(models.create_mlp(hidden_features=8, seed=1), "0.weight", "2.weight")
    x = torch.randn(64, 16)
    assert 0 < utils.compute_relative_error(model(x), original(x)) < 0.03
    assert_state_matches(model, "packed-2")
    assert_output_matches(model, "packed-2")
    assert all(row.int8 for row in astra_fx.report(model).rows)
    assert astra_fx.verify(model)


def test_load_reads_packed_file_version_3():
    model = astra_fx.load(models.create_mlp(), GOLDEN_DIRECTORY / "packed-3.safetensors")
    x = models.create_correlated_inputs(seed=1)
    assert model[2].transform.shape == (4, 8, 8)
    assert 0 < utils.compute_relative_error(model(x), models.create_mlp(seed=1)(x)) < 0.2
    assert_state_matches(model, "packed-3")
    assert_output_matches(model, "packed-3")
    assert astra_fx.verify(model)


def resume_training(checkpoint):
    model = models.create_mlp(hidden_features=8)
    optimizer = torch.optim.AdamW(model.parameters())
    astra_fx.sparsify(model, optimizer=optimizer).load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    return model, optimizer


def test_optimizer_resumes_search_state_version_1():
    model, optimizer = resume_training(torch.load(GOLDEN_DIRECTORY / "training-1.pt", weights_only=True))
    search = model[0].search
    assert (search.state.step_count, search.steps, search.phase) == (20, 40, "search")
    assert search.lam.min() > 0
    models.train_mlp(model, optimizer, 20)
    assert astra_fx.verify(model)


@pytest.mark.parametrize(("phase", "step_count"), [("search", 20), ("frozen", 38)])
def test_optimizer_resumes_search_state_version_2(phase, step_count):
    checkpoints = torch.load(GOLDEN_DIRECTORY / "training-2.pt", weights_only=True)
    model, optimizer = resume_training(checkpoints[phase])
    assert (model[0].search.state.step_count, model[0].search.phase) == (step_count, phase)
    models.train_mlp(model, optimizer, 40 - step_count, start=step_count)
    torch.testing.assert_close(model.state_dict(), checkpoints["final"])


def test_deserialize_plan_reads_version_1():
    text = (GOLDEN_DIRECTORY / "plan-1.json").read_text("utf-8")
    plan = deserialize_plan(text)
    assert json.loads(serialize_plan(plan)) == json.loads(text)
    weight_plan, stats = plan["heads"], plan["heads"].stats
    assert (weight_plan.skip_reason, weight_plan.shared_input_id) == ("excluded", "input 1")
    assert (weight_plan.notes, weight_plan.axes.reduce_dim, weight_plan.axes.is_per_head) == (("a note",), 0, True)
    assert (stats.output_error, stats.rotation_overhead, stats.int8_error, stats.speedup) == (0.25, 0.125, 0.5, 0.75)
    assert (stats.calibration_fallback, stats.rotation_skip_reason) == ("magnitude", "tied")
    assert (stats.float_fallback_reason, stats.dense_fallback_reason) == ("too small", "no faster")
    assert plan["conv/0.weight"].axes.is_conv
    assert plan["search/0.weight"].stats.start_mode == "search"
    assert [plan[f"{prefix}/0.weight"].layout.pattern_type for prefix in ("search", "global")] == ["n:m", "ratio"]


def test_verify_reads_onnx_record_version_1():
    path = GOLDEN_DIRECTORY / "onnx-1.onnx"
    assert read_record(onnx.load(path)) == {"0.weight": WeightRecord("2:4"), "2.weight": WeightRecord("70%/global", 19)}
    result = astra_fx.verify(path)
    assert (result.sparse, result.dense) == ({"0.weight": "2:4", "2.weight": "70%/global"}, ["4.weight"])
    session = onnxruntime.InferenceSession(path)
    assert_output_matches(lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0]), "onnx-1")


@pytest.mark.parametrize("use_library", [False, pytest.param(True, marks=requires_cpu_kernels)])
def test_onnx_operator_set_version_1_runs(use_library):
    """The file has each operator, and each role and activation of ``PackedMatMul``."""
    path, tensors = GOLDEN_DIRECTORY / "onnx-opset-1.onnx", load_file(GOLDEN_DIRECTORY / "onnx-opset-1.safetensors")
    [output] = create_session(path, use_library=use_library).run(None, {"x": tensors["input"].numpy()})
    error = utils.compute_relative_error(torch.from_numpy(output), tensors["output"])
    assert (1e-4 < error < 0.03) if use_library else error < 1e-5
    assert len(astra_fx.verify(path).sparse) == 8


def test_read_report_reads_version_1():
    pattern, weight_patterns, dense_model = read_report(GOLDEN_DIRECTORY / "report-1")
    layers = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    assert pattern == "2:4"
    assert weight_patterns == {f"transformer.h.{index}.{layer}.weight": "2:4" for index in (0, 1) for layer in layers}
    assert Path(dense_model) == GOLDEN_DIRECTORY.resolve() / "dense"


def test_pickle_of_rotated_quantized_model_opens():
    model = torch.load(GOLDEN_DIRECTORY / "pickle-rotated.pt", weights_only=False)
    assert_state_matches(model, "pickle-rotated")
    assert_output_matches(model, "pickle-rotated")
    assert [(row.pattern, row.int8) for row in astra_fx.report(model).rows if row.pattern] == [("2:4", True)] * 2
    with pytest.warns(UserWarning, match="dense"):
        model.load_state_dict(model.state_dict())
    assert astra_fx.verify(model)


@requires_cpu_kernels
@pytest.mark.parametrize(
    ("variant", "kernel_names", "tolerance"),
    [
        ("float", ["CPU 2:4", "CPU 2:4", None], 1e-5),
        ("int8", ["CPU sparse int8", "CPU sparse int8", "CPU dense int8"], INT8_TOLERANCE),
        ("tied", ["CPU dense int8", "CPU sparse int8"], INT8_TOLERANCE),
    ],
)
def test_pickle_of_accelerated_model_opens_on_its_kernels(variant, kernel_names, tolerance):
    name = f"pickle-accelerated-{variant}"
    model = torch.load(GOLDEN_DIRECTORY / f"{name}.pt", weights_only=False)
    assert [row.kernel for row in astra_fx.report(model).rows] == kernel_names
    assert_state_matches(model, name)
    assert_output_matches(model, name, tolerance)
    if variant == "tied":
        assert model[3].weight is model[0].weight


@requires_cpu_kernels
@pytest.mark.parametrize(
    ("variant", "tolerance"),
    [("float", 1e-5), ("int8", INT8_TOLERANCE), ("int8-16-lanes", INT8_TOLERANCE), ("tied", INT8_TOLERANCE)],
)
def test_exported_program_runs(variant, tolerance):
    model = torch.export.load(GOLDEN_DIRECTORY / f"program-{variant}.pt2").module()
    for grad_mode in (torch.inference_mode, torch.enable_grad):
        with grad_mode():
            assert_output_matches(model, f"program-{variant}", tolerance)
    if variant != "int8-16-lanes":  # Its last layer runs on oneDNN where the CPU supports that.
        pickled_model = torch.load(GOLDEN_DIRECTORY / f"pickle-accelerated-{variant}.pt", weights_only=False)
        x = EXPECTED[f"program-{variant}/input"]
        torch.testing.assert_close(model(x), pickled_model(x))


def test_pickle_opens_without_importing_astra_fx_first():
    script = "import sys, torch; print(type(torch.load(sys.argv[1], weights_only=False)[0]).__name__)"
    command = [sys.executable, "-c", script, str(GOLDEN_DIRECTORY / "pickle-accelerated-float.pt")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout.strip() == ("PackedConv2d" if isa.get_host_isa() else "Conv2d"), result.stderr
