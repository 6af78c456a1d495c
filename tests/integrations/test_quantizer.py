"""Packed directories in the loaders of transformers and sentence-transformers."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sentence_transformers
import torch
import transformers
from safetensors.torch import load_file
from transformers.quantizers import auto

import astra_fx
from astra_fx.export import packed_format
from astra_fx.integrations.loading import load_unpacked_model
from tests import models, utils
from tests.integrations.checkpoints import create_sentences, save_bert

PACKED_FILE = "model.astra.safetensors"
GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden" / "packed-directory-1"
INPUT_IDS = torch.arange(3, 51).view(6, 8)
AutoClassifier = transformers.AutoModelForSequenceClassification


def save_quantized_bert(directory, head="ForSequenceClassification", **config):
    model = getattr(transformers, f"Bert{head}").from_pretrained(save_bert(directory, head, **config))
    astra_fx.prune(model, [INPUT_IDS], method="magnitude", tune=0)
    astra_fx.quantize(model, [INPUT_IDS])
    model.save_pretrained(directory)
    return model


def list_int8_weights(model):
    return [row.name for row in astra_fx.report(model).rows if row.int8]


def list_weight_files(directory):
    return sorted(path.name for path in directory.glob("model*"))


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def saved_classifier(tmp_path_factory):
    astra_fx.register_quantizer()
    directory = tmp_path_factory.mktemp("classifier")
    return directory, save_quantized_bert(
        directory, hidden_size=128, intermediate_size=512, initializer_range=0.05, num_labels=1
    )


@pytest.fixture
def directory(saved_classifier, tmp_path):
    return shutil.copytree(saved_classifier[0], tmp_path / "classifier")


@pytest.fixture
def classifier(saved_classifier):
    return saved_classifier[1]


def test_save_pretrained_after_quantize_keeps_int8(directory, classifier):
    assert list_weight_files(directory) == [PACKED_FILE]
    model, loading_info = AutoClassifier.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values())
    assert list_int8_weights(model) == list_int8_weights(classifier) != []
    assert "kernel=" in repr(model)
    assert_same_state(model, classifier)


def test_pipeline_and_cross_encoder_open_packed_directory(directory):
    [prediction] = transformers.pipeline("text-classification", str(directory), device="cpu")(
        {"text": "w1", "text_pair": "w2"}, top_k=1
    )
    for reranker in (
        sentence_transformers.CrossEncoder(str(directory), device="cpu"),
        astra_fx.sentence_transformer(directory),
    ):
        assert "kernel=" in repr(reranker.transformers_model)
        assert reranker.predict([("w1", "w2")])[0] == pytest.approx(prediction["score"], abs=1e-4)


def test_sparse_encoder_keeps_its_head(tmp_path):
    encoder = sentence_transformers.SparseEncoder(str(save_bert(tmp_path / "dense", "ForMaskedLM")), device="cpu")
    astra_fx.prune(encoder.transformers_model, [INPUT_IDS], method="magnitude", tune=0)
    astra_fx.quantize(encoder.transformers_model, [INPUT_IDS])
    encoder.save(str(tmp_path / "packed"), create_model_card=False)
    assert list_weight_files(tmp_path / "packed") == [PACKED_FILE]
    reloaded = astra_fx.sentence_transformer(tmp_path / "packed")
    assert type(reloaded) is sentence_transformers.SparseEncoder
    assert_same_state(reloaded, encoder)


@pytest.mark.parametrize("ignore_mismatched_sizes", [False, True])
def test_load_without_registered_quantizer_raises(directory, monkeypatch, ignore_mismatched_sizes):
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "astra_fx")
    with pytest.raises(OSError, match=r"model\.safetensors"):
        AutoClassifier.from_pretrained(directory, ignore_mismatched_sizes=ignore_mismatched_sizes)


def test_other_class_drops_head_but_gets_no_random_one(directory, classifier):
    assert_same_state(transformers.AutoModel.from_pretrained(directory), classifier.bert)
    with pytest.raises(ValueError, match=r"lacks cls\.predictions"):
        transformers.AutoModelForMaskedLM.from_pretrained(directory)


@pytest.mark.parametrize(
    "options", [{}, {"packed": False}, {"max_shard_size": "50KB"}], ids=["packed", "ordinary", "shards"]
)
def test_save_pretrained_in_place_replaces_weights(directory, options):
    model = astra_fx.from_pretrained(directory)
    model.save_pretrained(directory, max_shard_size="70KB")
    model.classifier.bias.data += 5
    model.save_pretrained(directory, **options)
    assert_same_state(AutoClassifier.from_pretrained(directory), model)
    assert_same_state(astra_fx.from_pretrained(directory), model)
    assert astra_fx.verify(directory)
    if "max_shard_size" in options:
        index_file = f"{PACKED_FILE}.index.json"
        shard_files = set(json.loads((directory / index_file).read_text())["weight_map"].values())
        assert len(shard_files) > 2
        assert list_weight_files(directory) == sorted([*shard_files, index_file])
        (directory / min(shard_files)).unlink()
        with pytest.raises(FileNotFoundError, match=min(shard_files)):
            astra_fx.from_pretrained(directory)
    else:
        assert list_weight_files(directory) == ["model.safetensors" if options else PACKED_FILE]


def test_save_pretrained_writes_ordinary_checkpoint_once_pattern_is_broken(directory):
    model = astra_fx.from_pretrained(directory)
    model.bert.encoder.layer[0].output.dense.weight = torch.nn.Parameter(torch.ones(128, 512))
    model.save_pretrained(directory)
    assert list_weight_files(directory) == ["model.safetensors"]
    assert_same_state(AutoClassifier.from_pretrained(directory), model)


def test_from_pretrained_refuses_ordinary_checkpoint_beside_packed_file(directory):
    with pytest.raises(ValueError, match=rf"both model\.safetensors and {PACKED_FILE}"):
        astra_fx.from_pretrained(save_bert(directory))


def test_copies_save_independent_weights(classifier, tmp_path):
    duplicate = copy.deepcopy(classifier)
    duplicate.classifier.bias.data += 5
    duplicate.save_pretrained(tmp_path / "copy")
    assert list_weight_files(tmp_path / "copy") == [PACKED_FILE]
    assert_same_state(astra_fx.from_pretrained(tmp_path / "copy"), duplicate)
    serialized = pickle.dumps(duplicate)
    assert b"astra_fx" not in serialized
    pickle.loads(serialized).save_pretrained(tmp_path / "pickle")
    assert_same_state(AutoClassifier.from_pretrained(tmp_path / "pickle"), duplicate)


def test_rotations_and_ties_survive_save_pretrained(tmp_path):
    model, inputs = models.create_rotated_model("llama")
    astra_fx.quantize(model, [inputs])
    model.save_pretrained(tmp_path / "first")
    astra_fx.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    first, second = (load_file(tmp_path / name / PACKED_FILE) for name in ("first", "second"))
    assert any(name.endswith(".transform") for name in first)
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    base_model = transformers.AutoModel.from_pretrained(tmp_path / "second")
    assert utils.compute_relative_error(base_model(INPUT_IDS)[0], model.model(INPUT_IDS)[0]) < 0.05


def test_from_pretrained_passes_keywords_on(directory):
    model = astra_fx.from_pretrained(
        directory.parent,
        subfolder=directory.name,
        revision="main",
        dtype=torch.bfloat16,
        attn_implementation="eager",
        id2label={0: "score"},
    )
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert (model.config._attn_implementation, model.config.id2label) == ("eager", {0: "score"})


def test_config_dtype_overrides_stored_dtype(directory, classifier):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    model = astra_fx.from_pretrained(directory)
    assert model(INPUT_IDS).logits.dtype == torch.bfloat16
    assert list_int8_weights(model) == list_int8_weights(classifier)


def test_parameter_names_of_other_transformers_releases_are_mapped(tmp_path):
    config = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64, image_size=16, patch_size=8
    )
    torch.manual_seed(0)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    checkpoint_keys = set(load_file(tmp_path / "model.safetensors"))
    model, batches = transformers.ViTForImageClassification.from_pretrained(tmp_path), [torch.randn(8, 3, 16, 16)]
    astra_fx.prune(model, batches, method="magnitude", tune=0)
    astra_fx.quantize(model, batches)
    model.save_pretrained(tmp_path)
    names = packed_format.read_checkpoint_names(tmp_path / PACKED_FILE)
    assert names
    assert {names.get(name, name) for name in model.state_dict()} == checkpoint_keys
    _, plan = packed_format.read_packed_file(tmp_path / PACKED_FILE)
    # A release whose parameter names are the checkpoint keys, then one with different names.
    for prefix in ("", "renamed_"):
        renamed = {name: prefix + names.get(name, name) for name in model.state_dict()}
        packed_format.write_packed_file(
            {renamed[name]: tensor for name, tensor in model.state_dict().items()},
            {renamed[name]: weight_plan for name, weight_plan in plan.items()},
            tmp_path / PACKED_FILE,
            checkpoint_names={name: name.removeprefix(prefix) for name in renamed.values() if prefix},
        )
        reloaded = astra_fx.from_pretrained(tmp_path)
        assert_same_state(reloaded, model)
        assert list_int8_weights(reloaded) == list_int8_weights(model)


def test_released_packed_directory_opens():
    expected = torch.tensor(json.loads((GOLDEN_DIRECTORY / "expected_logits.json").read_text()))
    input_ids = torch.arange(16).view(2, 8)
    torch.testing.assert_close(load_unpacked_model(GOLDEN_DIRECTORY)(input_ids).logits, expected)
    assert utils.compute_relative_error(astra_fx.from_pretrained(GOLDEN_DIRECTORY)(input_ids).logits, expected) < 0.05


def test_concurrent_loads_return_matching_models(tmp_path):
    directories = [tmp_path / name for name in ("current", "released", "ordinary")]
    expected_models = [
        save_quantized_bert(path, "Model", vocab_size=64 + index) for index, path in enumerate(directories)
    ]
    expected_models[1].config.save_pretrained(directories[1])  # No quantization_config, as in the first release.
    expected_models[2].bfloat16().save_pretrained(directories[2], packed=False)
    with ThreadPoolExecutor(6) as executor:
        futures = [
            (
                executor.submit(astra_fx.from_pretrained, path),
                executor.submit(astra_fx.sentence_transformer, path, truncate_dim=8),
            )
            for path in directories * 3
        ]
    for (model_future, encoder_future), expected in zip(futures, expected_models * 3, strict=True):
        assert_same_state(model_future.result(), expected)
        assert_same_state(encoder_future.result().transformers_model, expected)
        assert encoder_future.result().encode(create_sentences(2)).shape == (2, 8)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and libgomp")
def test_forked_worker_serves_preloaded_model(directory):
    source = """
import os, signal, sys, torch, astra_fx
torch.set_num_threads(2)
model, input_ids = astra_fx.from_pretrained(sys.argv[1]), torch.arange(512).view(8, 64) % 64
expected = model(input_ids).logits
if (pid := os.fork()) == 0:
    signal.alarm(30)
    os._exit(0 if model(input_ids).logits.equal(expected) else 1)
assert os.waitpid(pid, 0)[1] == 0, "the worker timed out or computed other logits"
assert model(input_ids).logits.equal(expected)
"""
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    result = subprocess.run(
        [sys.executable, "-c", source, directory], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
