import json
import random
import re
import shutil

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

import astra_fx
from astra_fx.export import packed_format
from astra_fx.export.safetensors_io import compute_checksum
from astra_fx.integrations.loading import load_unpacked_model
from astra_fx.kernels.cpu.int8_embedding import Int8EmbeddingKernel
from astra_fx.kernels.cpu.isa import get_host_isa
from tests import models, utils
from tests.integrations.checkpoints import SHORT_RUN_OPTIONS, create_tokenizer, save_checkpoint

PACKED_FILE = "model.astra.safetensors"


@pytest.mark.parametrize(
    ("name", "options"), [("qwen3", ["--int8"]), ("gpt2", ["--rotate", 8]), ("t5", ["--int8", "--rotate", 8])]
)
def test_from_pretrained_matches_unpacked_model_and_generates(name, options, text_path, run_cli, tmp_path):
    run_cli(
        "prune",
        save_checkpoint(tmp_path / "dense", name),
        "--out",
        tmp_path / "out",
        "--data",
        text_path,
        *SHORT_RUN_OPTIONS,
        *options,
        exit_code=None,
    )
    model, (reference, inputs) = astra_fx.from_pretrained(tmp_path / "out"), models.create_model(name)
    astra_fx.load(reference.eval(), tmp_path / "out" / PACKED_FILE)
    assert (
        utils.compute_relative_error(utils.compute_output(model, inputs), utils.compute_output(reference, inputs))
        < 0.05
    )
    assert model.generate(inputs["input_ids"], min_new_tokens=3, max_new_tokens=3).shape[1] in (4, 15)


def test_from_pretrained_model_runs_in_pipeline(packed_directory, pruned_directory):
    model, tokenizer = astra_fx.from_pretrained(packed_directory), create_tokenizer(has_pair_template=True)
    [prediction] = transformers.pipeline("text-classification", model, tokenizer=tokenizer, function_to_apply="none")(
        "w1 w2"
    )
    assert prediction["score"] == pytest.approx(
        load_unpacked_model(packed_directory)(**tokenizer("w1 w2", return_tensors="pt")).logits.item(), abs=0.1
    )
    generator = transformers.pipeline(
        "text-generation", astra_fx.from_pretrained(pruned_directory), tokenizer=create_tokenizer()
    )
    assert generator("w1 w2", max_new_tokens=2)[0]["generated_text"].startswith("w1 w2")


@pytest.mark.skipif(not get_host_isa(), reason="needs the int8 CPU kernel")
def test_from_pretrained_does_not_dequantize_int8_weights(packed_directory, monkeypatch):
    unpacked_tensors, unpack_tensor = [], packed_format.unpack_tensor
    monkeypatch.setattr(Int8EmbeddingKernel, "min_weight_numel", 0)
    monkeypatch.setattr(
        packed_format,
        "unpack_tensor",
        lambda stored: unpacked_tensors.append(unpack_tensor(stored)) or unpacked_tensors[-1],
    )
    model, tokens = astra_fx.from_pretrained(packed_directory), torch.randint(3, 63, (9, 5))
    assert (
        sum(tensor.numel() for tensor in unpacked_tensors if tensor.is_floating_point()) < 0.1 * model.num_parameters()
    )
    assert (
        utils.compute_relative_error(model(tokens).logits, load_unpacked_model(packed_directory)(tokens).logits) < 0.1
    )


def _truncate_weights(directory):
    (directory / PACKED_FILE).write_bytes((directory / PACKED_FILE).read_bytes()[:-100])


def _flip_bit(directory):
    contents = bytearray((directory / PACKED_FILE).read_bytes())
    contents[-50] ^= 1
    (directory / PACKED_FILE).write_bytes(contents)


def _increase_version(directory):
    contents = (directory / PACKED_FILE).read_bytes()
    (directory / PACKED_FILE).write_bytes(re.sub(rb'("astra_fx":")\d', rb"\g<1>9", contents))


def _add_layer(directory):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))


@pytest.mark.parametrize(
    ("corrupt_directory", "message"),
    [
        (_truncate_weights, "truncated"),
        (_flip_bit, "checksum"),
        (_increase_version, "version 9"),
        (_add_layer, r"layer\.1"),
    ],
)
def test_from_pretrained_rejects_corrupt_or_newer_directory(packed_directory, tmp_path, corrupt_directory, message):
    corrupt_directory(shutil.copytree(packed_directory, tmp_path / "copy"))
    with pytest.raises(ValueError, match=message):
        astra_fx.from_pretrained(tmp_path / "copy")


def _corrupt_tensor(tensors, generator):
    name = generator.choice(sorted(tensors))
    tensor = tensors.pop(name)
    variants = [
        tensor[:-1],
        tensor.flatten(),
        tensor[None],
        tensor.double(),
        tensor.to(torch.int8),
        tensor.roll(1),
        tensor.new_zeros(0),
        tensor * 0,
    ]
    tensors |= generator.choice([{}, {name + "x": tensor}, *({name: variant.contiguous()} for variant in variants)])


def test_from_pretrained_rejects_or_runs_corrupt_file_with_valid_checksum(tmp_path):
    model, inputs = models.create_rotated_model("llama")
    astra_fx.quantize(model, [inputs])
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    astra_fx.save(model, file := tmp_path / PACKED_FILE)
    with safe_open(file, "pt") as reader:
        metadata, stored = reader.metadata(), {name: reader.get_tensor(name).clone() for name in reader.keys()}  # noqa: SIM118
    rejected_count, generator = 0, random.Random(0)
    for iteration in range(120):
        tensors, contents = dict(stored), json.loads(metadata["contents"])
        contents["plan"] = json.loads(contents["plan"])
        _corrupt_tensor(tensors, generator) if iteration % 2 else utils.corrupt_random_value(contents, generator)
        text = json.dumps({**contents, "plan": json.dumps(contents.get("plan"))})
        save_file(tensors, file, {**metadata, "contents": text, "crc32": compute_checksum(text, tensors)})
        try:
            loaded_model = astra_fx.from_pretrained(tmp_path)
        except ValueError as error:
            rejected_count += 1
            assert PACKED_FILE in str(error)
        else:
            assert loaded_model(**inputs).logits.shape == (4, 12, 64)
    assert rejected_count > 50
