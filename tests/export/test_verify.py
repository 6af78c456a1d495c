import json

import pytest
from safetensors.torch import save_file

import astra_fx
from tests import models, utils


def test_verify_without_plan_infers_sparse_weights_from_values(tmp_path):
    model = models.create_mlp()
    assert not astra_fx.verify(model)
    assert "no sparse weight" in str(astra_fx.verify(model))
    utils.prune_by_magnitude_(model, "2.weight")
    save_file(model.state_dict(), tmp_path / "WEIGHTS.safetensors")
    for source in (model, model.state_dict(), tmp_path / "WEIGHTS.safetensors", tmp_path):
        result = astra_fx.verify(source)
        assert result
        assert result.sparse == {"2.weight": "2:4"}
        assert result.dense == ["0.weight", "4.weight"]
        assert astra_fx.verify(source, "4:8")
        assert not astra_fx.verify(source, "1:4")


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("model.pt", b"\x80\x02", "pickle"),
        ("model.onnx", b"", "no ONNX graph"),
        ("model.ONNX", b"not a model at all", "corrupt"),
        ("model.safetensors", b"\xff" * 64, "corrupt"),
    ],
)
def test_verify_rejects_missing_and_corrupt_files(tmp_path, name, contents, message):
    with pytest.raises(FileNotFoundError):
        astra_fx.verify(tmp_path / name)
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        astra_fx.verify(tmp_path / name)


def test_verify_rejects_directory_with_missing_shard_or_tensor(tmp_path):
    state = utils.prune_by_magnitude_(models.create_mlp(), "0.weight").state_dict()
    weight_map = {name: f"model-{name}.safetensors" for name in state}
    for name, file_name in weight_map.items():
        save_file({name: state[name]}, tmp_path / file_name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert astra_fx.verify(tmp_path)
    save_file({}, tmp_path / weight_map["2.weight"])
    with pytest.raises(ValueError, match=r"2\.weight, which no shard contains"):
        astra_fx.verify(tmp_path)
    (tmp_path / weight_map["2.weight"]).unlink()
    with pytest.raises(FileNotFoundError, match=r"model-2\.weight"):
        astra_fx.verify(tmp_path)


def test_verify_reads_the_file_that_transformers_loads(tmp_path):
    sparse_model = utils.prune_by_magnitude_(models.create_mlp(), "0.weight")
    save_file(sparse_model.state_dict(), tmp_path / "model.sparse.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(FileNotFoundError, match="To verify a variant"):
        astra_fx.verify(tmp_path)
    save_file(models.create_mlp().state_dict(), tmp_path / "model.safetensors")
    assert not astra_fx.verify(tmp_path)
    astra_fx.save(sparse_model, tmp_path / "model.astra.safetensors")
    assert not astra_fx.verify(tmp_path)
    (tmp_path / "config.json").write_text('{"transformers_weights": "model.sparse.safetensors"}')
    assert astra_fx.verify(tmp_path)
