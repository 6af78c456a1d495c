"""Calling the loaders of transformers and sentence-transformers on a plain or a packed checkpoint."""

from __future__ import annotations

import copy
import functools
import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from astra_fx._utils.atomic_write import PathLike
from astra_fx._utils.model_calls import summarize_error
from astra_fx.export.packed_directory import QUANT_METHOD
from astra_fx.export.packed_format import PACKED_FILE_NAME
from astra_fx.inference.accelerate import accelerate
from astra_fx.integrations.pipeline_config import (
    MODULES_FILE,
    check_top_level_transformer,
    find_transformer_class,
    get_architecture,
    infer_pipeline_class_name,
)
from astra_fx.integrations.quantizer import PackedConfig

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_locks: dict[int, Any] = {}


def get_lock() -> Any:
    """Return the lock that serializes loads: transformers swaps torch's default dtype and class attributes during one.

    There is one per process id, since a forked child may inherit a lock that another thread had acquired.
    """
    return _locks.setdefault(os.getpid(), threading.RLock())


def _get_hub_kwargs(loader_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    hub_kwargs = {"cache_dir": loader_kwargs.get("cache_folder"), **loader_kwargs}
    return {key: hub_kwargs[key] for key in _HUB_KEYWORDS if hub_kwargs.get(key) is not None}


def find_file(name_or_path: PathLike, filename: str, loader_kwargs: Mapping[str, Any]) -> str | None:
    """Return the local path of one file of a directory or hub repository, or None if there is no such file."""
    return cached_file(
        name_or_path,
        filename,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **_get_hub_kwargs(loader_kwargs),
    )


def read_json(name_or_path: PathLike, loader_kwargs: Mapping[str, Any], filename: str) -> Any:
    """Return the parsed contents of `find_file`, or None."""
    path = find_file(name_or_path, filename, loader_kwargs)
    return json.loads(Path(path).read_bytes()) if path else None


def read_config(name_or_path: PathLike, loader_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parsed ``config.json``. Raises FileNotFoundError if there is none."""
    try:
        config = read_json(name_or_path, loader_kwargs, "config.json")
    except OSError as error:
        raise FileNotFoundError(f"{name_or_path} is not a directory or hub id ({summarize_error(error)})") from error
    if config is None:
        check_top_level_transformer(functools.partial(read_json, name_or_path, loader_kwargs), name_or_path)
        raise FileNotFoundError(f"{name_or_path} has no config.json, so it is not a Hugging Face checkpoint")
    return config


def _find_packed_config(
    name_or_path: PathLike, config: Mapping[str, Any], loader_kwargs: Mapping[str, Any], *, use_kernels: bool
) -> PackedConfig | None:
    """Return None for a plain checkpoint. A packed file from `astra_fx.save` comes with no ``quantization_config``."""
    if quantization_config := config.get("quantization_config"):
        if quantization_config.get("quant_method") != QUANT_METHOD:
            raise ValueError(f"{name_or_path} is quantized: prune the float model, and quantize afterwards")
        return PackedConfig(**quantization_config | {"use_kernels": use_kernels})
    if not find_file(name_or_path, PACKED_FILE_NAME, loader_kwargs):
        return None
    for filename in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
        if find_file(name_or_path, filename, loader_kwargs):
            raise ValueError(f"{name_or_path} has both {filename} and {PACKED_FILE_NAME}: remove the outdated one")
    return PackedConfig(use_kernels=use_kernels)


def resolve_model_class(name_or_path: PathLike, **kwargs: Any) -> tuple[Any, Any]:
    """Return the class that its pipeline specifies or that the checkpoint was saved from, and its config."""
    config = transformers.AutoConfig.from_pretrained(name_or_path, trust_remote_code=False, **_get_hub_kwargs(kwargs))
    model_class = find_transformer_class(functools.partial(read_json, name_or_path, kwargs), config)
    model_class = model_class or getattr(transformers, get_architecture(vars(config)), None)
    if transformers.PreTrainedModel in getattr(model_class, "__mro__", ()):
        return model_class, config
    with get_lock(), torch.device("meta"):
        return type(transformers.AutoModel.from_config(config, trust_remote_code=False)), config


def load_model(name_or_path: PathLike, *, use_kernels: bool, **kwargs: Any) -> tuple[Any, bool]:
    """Return the model, and whether its checkpoint is packed. ``use_kernels`` applies only to a packed one."""
    stored_config = read_config(name_or_path, kwargs)
    packed_config = _find_packed_config(name_or_path, stored_config, kwargs, use_kernels=use_kernels)
    with get_lock():
        model_class, _ = resolve_model_class(name_or_path, **kwargs)
        if packed_config:
            config = kwargs.pop("config", None)
            if config is None:
                dtype_kwargs = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
                config, unused_kwargs = model_class.config_class.from_pretrained(
                    name_or_path, return_unused_kwargs=True, **kwargs
                )
                kwargs = unused_kwargs | dtype_kwargs | _get_hub_kwargs(kwargs)
            kwargs["config"] = copy.deepcopy(config)
            kwargs["config"].quantization_config = packed_config.to_dict()
        try:
            model, loading_info = model_class.from_pretrained(
                name_or_path, **{"use_safetensors": True, **kwargs}, output_loading_info=True
            )
        except safetensors.SafetensorError as error:
            raise ValueError(f"the weights of {name_or_path} are truncated or corrupt ({error})") from error
    missing = sorted(loading_info["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):  # Many encoders are saved without it.
        model.pooler = None
    elif missing:
        raise ValueError(f"{name_or_path} lacks {len(missing)} of its model's weights, such as {missing[0]}")
    architecture, unexpected = get_architecture(stored_config), sorted(loading_info["unexpected_keys"])
    is_custom_class = architecture and not hasattr(transformers, architecture)
    if unexpected and is_custom_class and not find_file(name_or_path, MODULES_FILE, kwargs):
        raise ValueError(
            f"{name_or_path}: transformers has no class {architecture}, and {type(model).__name__} would drop "
            f"{len(unexpected)} of its weights, such as {unexpected[0]}. Load it yourself, and call astra_fx.prune"
        )
    return model, packed_config is not None


def load_pipeline(name_or_path: PathLike, *, device: Any = "cpu", **kwargs: Any) -> tuple[Any, bool]:
    """Return the sentence-transformers pipeline, and whether its checkpoint is packed."""
    try:
        import sentence_transformers
    except ImportError as error:
        raise ImportError(
            f"{name_or_path} requires sentence-transformers: pip install 'astra-fx[embeddings]'"
        ) from error
    config, device = read_config(name_or_path, kwargs), torch.device(device)
    _check_no_pickled_modules(name_or_path, kwargs)
    packed_config = _find_packed_config(name_or_path, config, kwargs, use_kernels=device.type == "cpu")
    kwargs["model_kwargs"] = {"use_safetensors": True, **(kwargs.get("model_kwargs") or {})}
    if packed_config and config.get("quantization_config"):
        kwargs["config_kwargs"] = {
            **(kwargs.get("config_kwargs") or {}),
            "quantization_config": packed_config.to_dict(),
        }
    elif packed_config:
        kwargs["model_kwargs"]["quantization_config"] = packed_config
    class_name = infer_pipeline_class_name(functools.partial(read_json, name_or_path, kwargs))
    with get_lock():
        pipeline_class = getattr(sentence_transformers, class_name)
        return pipeline_class(str(name_or_path), device=str(device), **kwargs), packed_config is not None


def _check_no_pickled_modules(name_or_path: PathLike, loader_kwargs: Mapping[str, Any]) -> None:
    """sentence-transformers falls back to a module's pickle if the module has no safetensors file."""
    for module in read_json(name_or_path, loader_kwargs, MODULES_FILE) or []:
        find_in_module = functools.partial(
            find_file, name_or_path, loader_kwargs={**loader_kwargs, "subfolder": module["path"]}
        )
        if module["path"] and not find_in_module(SAFE_WEIGHTS_NAME) and (path := find_in_module("pytorch_model.bin")):
            raise ValueError(f"{path} is a pickle, which astra_fx does not open: save the pipeline again")


def load_unpacked_model(directory: Path, dtype: torch.dtype | None = None) -> Any:
    """Load a plain or a packed ``directory`` on the CPU, with standard layers. ``dtype`` defaults to the config's."""
    return load_model(directory, use_kernels=False, dtype=dtype or "auto")[0]


def load_accelerated_model(directory: Path, device: torch.device) -> Any:
    """Load a packed ``directory`` onto the kernels of ``device``."""
    model = load_model(directory, use_kernels=device.type == "cpu")[0].to(device)
    return model if device.type == "cpu" else accelerate(model.requires_grad_(False))
