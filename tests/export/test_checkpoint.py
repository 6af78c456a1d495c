import json
import random

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import astra_fx
from astra_fx.export.safetensors_io import compute_checksum
from astra_fx.model.plan import get_plan
from tests import models, utils


def get_state_bytes(model):
    return {name: tensor.reshape(-1).view(torch.uint8).tolist() for name, tensor in model.state_dict().items()}


@pytest.fixture
def packed_path(tmp_path):
    astra_fx.save(
        utils.prune_by_magnitude_(models.create_mlp(), "0.weight", "2.weight"), tmp_path / "packed.safetensors"
    )
    return tmp_path / "packed.safetensors"


def corrupt_contents(packed_path, original_bytes, text, generator):
    """Write the file's bytes again, with one random change to its contents."""
    contents = json.loads(text)
    contents["plan"] = json.loads(contents["plan"])
    utils.corrupt_random_value(contents, generator)
    packed_path.write_bytes(original_bytes)
    rewrite_metadata(packed_path, contents=json.dumps({**contents, "plan": json.dumps(contents.get("plan"))}))


@pytest.mark.parametrize("pattern", ["2:4", "3:8", "70%", "70%/global", "70%/row", "50%/4x4", "50%/channel"])
@pytest.mark.parametrize(("name", "dtype"), [("qwen3", torch.bfloat16), ("resnet", torch.float32)])
def test_save_and_load_preserve_values_and_plan(tmp_path, pattern, name, dtype):
    (model, inputs), path = models.create_model(name), tmp_path / "packed.safetensors"
    astra_fx.prune(model, [inputs], pattern, method="magnitude")
    model.to(dtype).get_parameter(next(iter(astra_fx.verify(model).sparse))).data.neg_()  # Negative zeros.
    astra_fx.save(model, path)
    loaded = astra_fx.load(models.create_model(name, seed=1)[0].to(dtype), path)
    assert utils.has_same_state(loaded, model)
    assert get_plan(loaded) == get_plan(model)
    assert astra_fx.verify(path).sparse == astra_fx.verify(model).sparse
    assert "lm_head.weight" not in load_file(path)


@pytest.mark.parametrize(("dtype", "max_ratio"), [(torch.float32, 0.54), (torch.bfloat16, 0.57)])
def test_save_meets_size_ratio_at_2_4(tmp_path, dtype, max_ratio):
    model = utils.prune_by_magnitude_(nn.Linear(512, 512, bias=False), "weight").to(dtype)
    model.weight.data *= torch.randn(512, 512).sign()  # Half the zeros are negative, as after w * mask.
    astra_fx.save(model, tmp_path / "packed.safetensors")
    assert (tmp_path / "packed.safetensors").stat().st_size <= max_ratio * model.weight.nbytes


def test_load_rejects_corrupted_bytes_or_returns_identical_weights(packed_path):
    original_bytes = packed_path.read_bytes()
    expected = get_state_bytes(astra_fx.load(models.create_mlp(), packed_path))
    generator = random.Random(0)
    model, rejected_count = models.create_mlp(seed=1), 0
    initial_state = get_state_bytes(model)
    for _ in range(300):
        corrupted = bytearray(
            original_bytes[
                : generator.choice([len(original_bytes)] * 3 + [generator.randrange(1, len(original_bytes))])
            ]
        )
        corrupted[generator.randrange(len(corrupted))] = generator.randrange(256)
        packed_path.write_bytes(corrupted)
        try:
            assert get_state_bytes(astra_fx.load(model, packed_path)) == expected
            model = models.create_mlp(seed=1)
        except ValueError as error:
            rejected_count += 1
            assert packed_path.name in str(error)
            assert get_state_bytes(model) == initial_state
    assert rejected_count > 280


def rewrite_metadata(packed_path, **metadata):
    with safe_open(packed_path, "pt") as reader:
        metadata = reader.metadata() | metadata
    tensors = {name: tensor.clone() for name, tensor in load_file(packed_path).items()}
    save_file(tensors, packed_path, metadata | {"crc32": compute_checksum(metadata["contents"], tensors)})
    return packed_path


def test_load_rejects_newer_version_and_oversized_shape(packed_path):
    with safe_open(packed_path, "pt") as reader:
        contents = json.loads(reader.metadata()["contents"])
    contents["shapes"]["0.weight"] = [10**9, 10**9]
    with pytest.raises(ValueError, match="cannot describe the shape"):
        astra_fx.load(models.create_mlp(), rewrite_metadata(packed_path, contents=json.dumps(contents)))
    with pytest.raises(ValueError, match="format version 6"):
        astra_fx.load(models.create_mlp(), rewrite_metadata(packed_path, astra_fx="6"))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (models.create_mlp(out_features=5), r"4\.weight is \[4, 32\]"),
        (models.create_mlp()[:3], "has no 4"),
        (models.create_mlp().half(), "would round"),
    ],
)
def test_load_rejects_incompatible_model_without_modifying_it(packed_path, model, message):
    before = get_state_bytes(model)
    with pytest.raises(ValueError, match=message):
        astra_fx.load(model, packed_path)
    assert get_state_bytes(model) == before


def test_save_keeps_existing_file_when_disk_is_full(packed_path, monkeypatch):
    def write_partially(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = packed_path.read_bytes()
    monkeypatch.setattr("safetensors.torch.save_file", write_partially)
    with pytest.raises(OSError, match="No space left"):
        astra_fx.save(utils.prune_by_magnitude_(models.create_mlp(seed=1), "0.weight"), packed_path)
    assert packed_path.read_bytes() == before
    assert list(packed_path.parent.iterdir()) == [packed_path]


def test_save_uses_default_permissions_and_preserves_existing_ones(packed_path):
    (packed_path.parent / "other").touch()
    assert packed_path.stat().st_mode == (packed_path.parent / "other").stat().st_mode
    packed_path.chmod(0o600)
    astra_fx.save(utils.prune_by_magnitude_(models.create_mlp(), "0.weight"), packed_path)
    assert packed_path.stat().st_mode & 0o777 == 0o600


def test_save_rejects_the_name_model_safetensors(tmp_path):
    with pytest.raises(ValueError, match="random layers"):
        astra_fx.save(utils.prune_by_magnitude_(models.create_mlp(), "0.weight"), tmp_path / "model.safetensors")


def test_load_rejects_invalid_header_with_valid_checksum_or_returns_identical_weights(packed_path):
    original_bytes, expected, generator = (
        packed_path.read_bytes(),
        get_state_bytes(astra_fx.load(models.create_mlp(), packed_path)),
        random.Random(0),
    )
    with safe_open(packed_path, "pt") as reader:
        text = reader.metadata()["contents"]
    rejected_count = 0
    for _ in range(300):
        corrupt_contents(packed_path, original_bytes, text, generator)
        try:
            assert get_state_bytes(astra_fx.load(models.create_mlp(seed=1), packed_path)) == expected
        except ValueError as error:
            rejected_count += 1
            assert packed_path.name in str(error)
    assert rejected_count > 100


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "resnet", "moe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_save_and_load_preserve_quantized_model_in_int8(tmp_path, name, dtype):
    (model, inputs), path = models.create_model(name), tmp_path / "packed.safetensors"
    astra_fx.prune(model.eval(), [inputs], method="magnitude")
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    astra_fx.quantize(model.to(dtype), [inputs])
    astra_fx.save(astra_fx.accelerate(model), path)
    assert all(
        tensor.dim() < 2 or tensor.dtype == torch.int8 or ".gate." in key for key, tensor in load_file(path).items()
    )
    loaded = astra_fx.load(models.create_model(name, seed=1)[0].to(dtype).eval(), path)
    assert utils.has_same_state(loaded, model)
    assert get_plan(loaded) == get_plan(model)
    assert astra_fx.verify(path).sparse == astra_fx.verify(model).sparse
    assert utils.compute_output(astra_fx.accelerate(loaded), inputs).equal(utils.compute_output(model, inputs))


def test_save_meets_int8_size_ratio_and_writes_lowest_version(tmp_path, packed_path):
    model = utils.prune_by_magnitude_(nn.Linear(512, 512, bias=False), "weight")
    astra_fx.quantize(model, [torch.randn(64, 512)])
    astra_fx.save(model, tmp_path / "int8")
    assert (tmp_path / "int8").stat().st_size <= 0.65 * 512 * 512
    assert [safe_open(path, "pt").metadata()["astra_fx"] for path in (packed_path, tmp_path / "int8")] == ["1", "2"]


def test_save_keeps_float_weight_modified_after_quantize(tmp_path):
    model, _ = models.create_quantized_model("bare")
    model.first.data *= 1.001
    astra_fx.save(model, tmp_path / "file")
    assert utils.has_same_state(astra_fx.load(models.create_model("bare", seed=1)[0], tmp_path / "file"), model)


def test_load_rejects_invalid_int8_header_or_returns_identical_weights(tmp_path):
    model, packed_path, generator = (
        utils.prune_by_magnitude_(models.create_mlp(), "0.weight"),
        tmp_path / "int8.safetensors",
        random.Random(0),
    )
    astra_fx.quantize(model, [models.create_batch()[0]])
    astra_fx.save(model, packed_path)
    original_bytes, text, rejected_count = (
        packed_path.read_bytes(),
        safe_open(packed_path, "pt").metadata()["contents"],
        0,
    )
    for _ in range(300):
        corrupt_contents(packed_path, original_bytes, text, generator)
        try:
            assert utils.has_same_state(astra_fx.load(models.create_mlp(seed=1), packed_path), model)
        except ValueError as error:
            rejected_count += 1
            assert packed_path.name in str(error)
    assert rejected_count > 100


@pytest.mark.parametrize(("key", "message"), [("unknown", "unknown keys"), ("ties", "missing keys")])
def test_load_rejects_unknown_or_missing_contents_key(packed_path, key, message):
    with safe_open(packed_path, "pt") as reader:
        contents = json.loads(reader.metadata()["contents"])
    if contents.pop(key, None) is None:
        contents[key] = {}
    with pytest.raises(ValueError, match=rf"{message} \['{key}'\]"):
        astra_fx.load(models.create_mlp(), rewrite_metadata(packed_path, contents=json.dumps(contents)))
