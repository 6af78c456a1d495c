import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import astra_fx
from astra_fx.cli import main
from astra_fx.kernels.cpu import isa
from tests import models, utils
from tests.integrations.checkpoints import create_sentences, create_tokenizer, save_bert

requires_library = pytest.mark.skipif(not isa.get_host_isa(), reason="the kernels cannot serve this CPU")
TEXTS = [*create_sentences(5), " ".join(create_sentences(20))]
"""The last one exceeds the pipeline's length limit."""


def test_export_writes_dynamic_shape_onnx_and_packed_file(pruned_directory, run_cli, tmp_path):
    for name in ("model.onnx", "packed.safetensors"):
        run_cli("export", pruned_directory, "--out", tmp_path / name)
        assert len(run_cli("inspect", tmp_path / name)["sparse"]) == 14
    tokens = torch.randint(64, (3, 21))
    feeds = {"input_ids": tokens.numpy(), "attention_mask": np.ones((3, 21), np.int64)}
    model = astra_fx.load(models.create_model("qwen3")[0], tmp_path / "packed.safetensors")
    [logits] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feeds)
    np.testing.assert_allclose(logits, model(tokens).logits.detach(), atol=1e-4)


@pytest.mark.parametrize("with_data", [False, True])
def test_export_keeps_cross_encoder_inputs_and_output_names(packed_directory, pairs_path, run_cli, tmp_path, with_data):
    run_cli("export", packed_directory, "--out", tmp_path / "model.onnx", *["--data", pairs_path] * with_data)
    inputs = create_tokenizer(has_pair_template=True)(
        create_sentences(9), create_sentences(9, 1), padding=True, return_tensors="pt"
    )
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    [logits] = session.run(["logits"], {key: tensor.numpy() for key, tensor in inputs.items()})
    assert (
        utils.compute_relative_error(
            torch.from_numpy(logits), astra_fx.from_pretrained(packed_directory)(**inputs).logits
        )
        < 0.1
    )


def test_export_to_float16_keeps_pattern(pruned_directory, run_cli, tmp_path):
    (tmp_path / "config.json").write_text("another program's file")
    run_cli("export", pruned_directory, "--out", tmp_path / "model.onnx", "--dtype", "float16")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", "model.onnx"]
    assert (tmp_path / "config.json").read_text() == "another program's file"
    weights = [tensor for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer if len(tensor.dims) == 2]
    assert {tensor.data_type for tensor in weights} == {onnx.TensorProto.FLOAT16}
    assert len(astra_fx.verify(tmp_path / "model.onnx").sparse) == 14


@pytest.fixture(scope="module")
def pipeline_directory(tmp_path_factory):
    """A plain 2:4 checkpoint with pooling that skips its prompt, a Dense layer and normalization."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    directory = tmp_path_factory.mktemp("pipeline")
    transformer = Transformer(str(save_bert(directory / "dense", "Model")), max_seq_length=24)
    weights = [name for name, weight in transformer.named_parameters() if ".layer." in name and weight.dim() == 2]
    modules = [utils.prune_by_magnitude_(transformer, *weights), Pooling(32, include_prompt=False)]
    prompts = {"prompts": {"query": "w1 w2 "}, "default_prompt_name": "query"}
    pipeline = SentenceTransformer(modules=[*modules, Dense(32, 16), Normalize()], **prompts)
    pipeline.save(str(directory / "sparse"), create_model_card=False)
    return directory / "sparse"


@pytest.fixture(scope="module")
def served_directory(pipeline_directory):
    directory = pipeline_directory.with_name("served")
    assert main(["export", str(pipeline_directory), "--out", f"{directory}/model.onnx", "--runtime=onnxruntime"]) == 0
    return directory


def test_export_writes_pipeline_output_for_tensorrt(pipeline_directory, tmp_path, capsys):
    assert main(["export", str(pipeline_directory), "--out", str(tmp_path / "model.onnx")]) == 0
    assert "'w1 w2 '" in capsys.readouterr().out
    pipeline, session = (
        astra_fx.sentence_transformer(pipeline_directory),
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
    )
    assert [output.name for output in session.get_outputs()] == ["last_hidden_state", "sentence_embedding"]
    inputs = pipeline.preprocess(TEXTS, prompt="w1 w2 ")
    embeddings = session.run(None, {value.name: inputs[value.name].numpy() for value in session.get_inputs()})[1]
    np.testing.assert_allclose(embeddings, pipeline.encode(TEXTS), atol=1e-5)


@requires_library
def test_example_server_matches_pipeline_without_torch(pipeline_directory, served_directory, tmp_path):
    def post_json(body):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, json.dumps(body).encode(), timeout=60) as response:
            return json.load(response)

    (tmp_path / "torch.py").write_text("raise ImportError")
    script = Path(__file__).parents[3] / "examples" / "onnx_server.py"
    command = [sys.executable, script, served_directory, "--port=0", "--workers=2"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, process_group=0) as server:
        try:
            url = server.stdout.readline().split()[-1].decode()
            embeddings = post_json([f"w1 w2 {text}" for text in TEXTS])
            with pytest.raises(urllib.error.HTTPError, match="400"):
                post_json([1])
            server.terminate()
            server.communicate(timeout=30)  # The pipe closes when the workers have exited too.
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
    assert server.returncode == 0
    np.testing.assert_allclose(embeddings, astra_fx.sentence_transformer(pipeline_directory).encode(TEXTS), atol=1e-5)


@requires_library
def test_inspect_and_bench_read_file_without_loading_its_library(served_directory, run_cli, tmp_path):
    directory = shutil.copytree(served_directory, tmp_path / "served")
    (directory / "libastra_fx_ops.so").write_text("not a library")
    assert len(run_cli("inspect", directory / "model.onnx")["sparse"]) == 6
    result = run_cli("bench", directory / "model.onnx", "--tokens", 4)
    assert list(result["forms"])[-2:] == ["dense int8, onnxruntime", "sparse, onnxruntime"]
    assert (result["cases"][0]["packed_layers"], result["notes"]) == (6, [])


@requires_library
def test_export_for_runtime_refuses_before_any_work(pipeline_directory, run_cli, tmp_path, monkeypatch):
    arguments = "export", pipeline_directory, "--runtime", "onnxruntime", "--out", tmp_path / "model.onnx"
    (tmp_path / "tokenizer.json").write_text("{}")
    assert "a different tokenizer.json" in run_cli(*arguments, exit_code=2)
    assert "omit --dtype" in run_cli(*arguments, "--dtype", "float16", exit_code=2)
    assert "ends in .onnx" in run_cli(*arguments[:-1], tmp_path / "model.safetensors", exit_code=2)
    monkeypatch.setenv("PATH", "")
    assert "install binutils" in run_cli(*arguments, exit_code=2)
    assert [file.name for file in tmp_path.iterdir()] == ["tokenizer.json"]
