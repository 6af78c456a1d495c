"""Finding the safetensors files that transformers would load from a directory."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from astra_fx.export.packed_format import PACKED_FILE_NAME, is_packed_file
from astra_fx.export.safetensors_io import open_safetensors

_INDEX_SUFFIX = ".index.json"
_DEFAULT_NAMES = ("model.safetensors", "model.safetensors.index.json", PACKED_FILE_NAME)
"""In order of precedence."""


def read_config(directory: Path) -> dict[str, Any]:
    """Return the config.json in ``directory``, or an empty dict if there is none."""
    path = directory / "config.json"
    return _read_json_object(path) if path.is_file() else {}


def find_weight_files(directory: Path) -> list[Path]:
    """Return the files that transformers would load, or all plain safetensors files if it is no such checkpoint."""
    config = read_config(directory)
    names = [config["transformers_weights"]] if config.get("transformers_weights") else _DEFAULT_NAMES
    for path in (directory / name for name in names):
        if path.is_file():
            return _list_shards(path) if path.name.endswith(_INDEX_SUFFIX) else [path]
    if "model_type" in config or "transformers_weights" in config:
        raise FileNotFoundError(
            f"{directory} has no {' or '.join(names)}. To verify a variant, pass its file; to verify a pickle, "
            "load it yourself and pass the state dict"
        )
    for index_path in directory.glob(f"*.safetensors{_INDEX_SUFFIX}"):
        _list_shards(index_path)
    if not (paths := [path for path in sorted(directory.glob("*.safetensors")) if not is_packed_file(path)]):
        raise FileNotFoundError(f"{directory} holds no plain .safetensors file")
    return paths


def _list_shards(index_path: Path) -> list[Path]:
    """Return the shards of an index. Raise unless each exists, and they contain every tensor that it lists."""
    weight_map = _read_json_object(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ValueError(f"{index_path} has no weight_map from tensor names to file names")
    paths, missing_names = [index_path.parent / name for name in sorted(set(weight_map.values()))], set(weight_map)
    for path in paths:
        with open_safetensors(path) as reader:
            missing_names.difference_update(reader.keys())
    if missing_names:
        raise ValueError(f"{index_path} lists {min(missing_names)}, which no shard contains")
    return paths


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error})") from error
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must contain a JSON object, not a {type(contents).__name__}")
    return contents
