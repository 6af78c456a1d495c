import socket
import threading

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants

import astra_fx
from astra_fx.integrations.hub import resolve_model_directory
from tests.integrations.checkpoints import save_bert
from tests.integrations.mock_hub import REPO_ID, TOKEN, MockHub

INPUT_IDS = torch.arange(3, 51).view(6, 8)
UNUSED_FILES = dict.fromkeys(
    ["pytorch_model.bin", "model.fp16.safetensors", "onnx/model.onnx", "checkpoint-5/model.safetensors", "train.json"],
    b"unused",
)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Direct every client at a new mock hub, with an empty cache. No other host can be resolved."""
    server, resolve_host = MockHub(), socket.getaddrinfo
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def resolve_loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1"
        return resolve_host(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default-cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    for api in (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()):
        monkeypatch.setattr(api, "endpoint", server.url)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    yield server
    server.shutdown()
    server.server_close()


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@pytest.mark.parametrize("max_shard_size", ["50GB", "20KB"])
def test_pushed_model_loads_by_revision_and_then_offline(hub, packed_directory, tmp_path, monkeypatch, max_shard_size):
    model = astra_fx.from_pretrained(packed_directory)
    model.push_to_hub(REPO_ID, token=TOKEN, revision="v1", max_shard_size=max_shard_size)
    pushed_names = set(hub.commits[hub.branches["v1"]]) - {"README.md"}
    assert ("model.astra.safetensors.index.json" in pushed_names) == (max_shard_size == "20KB")
    assert "model.safetensors" not in pushed_names
    hub.commit_files(UNUSED_FILES, "v1")
    options = {"revision": "v1", "cache_dir": tmp_path / "cache"}
    for invalid_options in (options, options | {"token": TOKEN, "revision": "main"}):
        with pytest.raises(FileNotFoundError, match=REPO_ID):
            astra_fx.from_pretrained(REPO_ID, **invalid_options)
    models = [astra_fx.from_pretrained(REPO_ID, token=TOKEN, **options)]
    assert set(hub.downloaded_names) == pushed_names
    assert not list(tmp_path.glob("default-cache/*/snapshots/*/*"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    request_count = hub.request_count
    models.append(astra_fx.from_pretrained(REPO_ID, **options))
    models.append(transformers.AutoModelForSequenceClassification.from_pretrained(REPO_ID, **options))
    assert hub.request_count == request_count
    for loaded_model in models:
        assert torch.equal(loaded_model(INPUT_IDS).logits, model(INPUT_IDS).logits)


def test_pushed_pipeline_loads_from_hub(hub, packed_directory, tmp_path):
    pytest.importorskip("sentence_transformers")
    pipeline, pairs = astra_fx.sentence_transformer(packed_directory), [("w1", "w2 w3")]
    pipeline.save(str(tmp_path / "saved"))
    hub.commit_files(read_files(tmp_path / "saved") | UNUSED_FILES, "v1")
    loaded = astra_fx.sentence_transformer(REPO_ID, token=TOKEN, revision="v1", cache_folder=str(tmp_path / "cache"))
    assert loaded.predict(pairs) == pipeline.predict(pairs)
    assert "model.astra.safetensors" in hub.downloaded_names
    assert not UNUSED_FILES.keys() & set(hub.downloaded_names)


def test_commands_download_only_required_files_and_write_model_card(hub, pairs_path, run_cli, tmp_path, monkeypatch):
    directory = save_bert(tmp_path / "dense", num_labels=1)
    transformers.AutoModelForSequenceClassification.from_pretrained(directory).save_pretrained(
        directory, max_shard_size="40KB"
    )
    (directory / "model.safetensors").unlink(missing_ok=True)
    (directory / "README.md").write_text("---\nlicense: mit\nmetrics: [accuracy]\n---\nThe dense model scores 99%.")
    hub.commit_files(read_files(directory) | UNUSED_FILES, "v1")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    options = ["--data", pairs_path, "--out", tmp_path / "out", "--method", "wanda", "--int8"]
    result = run_cli("prune", f"{REPO_ID}@v1", *options, exit_code=None)
    assert set(hub.downloaded_names) == set(read_files(directory))
    card = huggingface_hub.ModelCard.load(tmp_path / "out" / "README.md")
    assert (card.data.license, card.data.base_model, card.data.metrics) == ("mit", REPO_ID, None)
    assert "scores 99%" not in card.text
    for text in ("`2:4`", "int8", "astra_fx.from_pretrained(", f"{result['quality'][0]['after']:.1%} now"):
        assert text in card.text
    hub.commit_files(read_files(tmp_path / "out") | UNUSED_FILES)
    expected = run_cli("eval", REPO_ID, "--data", pairs_path)["quality"]
    assert not UNUSED_FILES.keys() & set(hub.downloaded_names)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run_cli("eval", REPO_ID, "--data", pairs_path)["quality"] == expected


def test_commands_use_offline_cache_that_transformers_filled(hub, pruned_directory, monkeypatch):
    hub.commit_files(read_files(pruned_directory))
    transformers.AutoModelForCausalLM.from_pretrained(REPO_ID, token=TOKEN)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert astra_fx.verify(resolve_model_directory(REPO_ID))
    assert astra_fx.verify(astra_fx.from_pretrained(REPO_ID))
