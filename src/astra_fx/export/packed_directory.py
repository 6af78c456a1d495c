"""``save_pretrained`` in the packed format.

transformers only warns about an unknown ``quant_method``, and would load packed tensors in ``model.safetensors`` as
random layers. Its quantizer interface cannot choose the file name, so the model's ``save_pretrained`` is overridden.
"""

from __future__ import annotations

import copy
import functools
import json
import math
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from astra_fx._utils.atomic_write import PathLike, atomic_write
from astra_fx.export.checkpoint import gather_state
from astra_fx.export.packed_format import PACKED_FILE_NAME, write_packed_file
from astra_fx.model.plan import Plan
from astra_fx.model.pretrained_config import PaddedSaver, iterate_pretrained_models
from astra_fx.model.rotated import CORE_KEY, TRANSFORM_KEY
from astra_fx.verification.model import verify_model

QUANT_METHOD = "astra_fx"
INDEX_FILE = f"{PACKED_FILE_NAME}.index.json"
"""Lists the shards, so that transformers downloads them."""
_WEIGHT_FILE = re.compile(r"model(\.astra)?(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_BYTES_PER_UNIT = {"KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}


def enable_packed_saving(model: nn.Module) -> None:
    """Make ``save_pretrained`` of each outermost transformers model in ``model`` write a packed directory."""
    for pretrained in iterate_pretrained_models(model):
        vars(pretrained)["save_pretrained"] = _PackedSaver(pretrained)


class _PackedSaver(PaddedSaver):
    """One model's ``save_pretrained``, which ``push_to_hub`` calls too."""

    def __call__(
        self, save_directory: PathLike, is_main_process: bool = True, *, packed: bool = True, **kwargs: Any
    ) -> None:
        """Write a packed directory; with ``packed=False``, or if the model is no longer sparse, an ordinary one."""
        model, directory = self.model, Path(save_directory)
        save_ordinary = functools.partial(super().__call__, save_directory, is_main_process, **kwargs)
        if kwargs.get("variant") or getattr(model, "_hf_peft_config_loaded", False):
            if is_main_process and kwargs.get("variant") and (directory / PACKED_FILE_NAME).is_file():
                raise ValueError(f"variant={kwargs['variant']!r} would overwrite the config of packed {directory}")
            save_ordinary()
        elif not packed or kwargs.get("state_dict") is not None or not verify_model(model):
            save_ordinary()
            if is_main_process:
                _remove_weight_files(directory.glob("model.astra*"))
        elif is_main_process:
            max_shard_size = kwargs.get("max_shard_size", "50GB")
            save_packed_directory(model, directory, max_shard_size)
            if kwargs.get("push_to_hub"):
                hub_kwargs = {
                    key: kwargs[key] for key in ("commit_message", "private", "token", "create_pr") if key in kwargs
                }
                model.push_to_hub(kwargs.get("repo_id", directory.name), max_shard_size=max_shard_size, **hub_kwargs)


def save_packed_directory(
    model: Any, directory: Path, max_shard_size: int | str | None = None, *, dtype: torch.dtype | None = None
) -> None:
    """Write a transformers model's packed weights and configs, replacing any checkpoint in ``directory``.

    The directory loads in ``dtype``, which defaults to the model's.
    """
    max_shard_bytes = _parse_shard_size(max_shard_size)
    state, plan = gather_state(model)
    checkpoint_names = _get_checkpoint_names(model, {get_unrotated_name(name, state, plan) for name in state})
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype or model.dtype
    # config.json is moved last: until then, it does not refer to the new files.
    with atomic_write(directory / "config.json") as config_path:
        staging_directory = config_path.parent
        weight_map = write_packed_file(
            state,
            plan,
            staging_directory / PACKED_FILE_NAME,
            max_shard_bytes=max_shard_bytes,
            checkpoint_names=checkpoint_names,
        )
        is_sharded = len(set(weight_map.values())) > 1
        if is_sharded:
            index = {"metadata": {}, "weight_map": weight_map}
            (staging_directory / INDEX_FILE).write_text(json.dumps(index, indent=2), "utf-8")
        config.quantization_config = {"quant_method": QUANT_METHOD, "is_sharded": is_sharded}
        config.save_pretrained(staging_directory)
        if model.can_generate():
            model.generation_config.save_pretrained(staging_directory)
        written_names = {path.name for path in staging_directory.iterdir()}
    _remove_weight_files(path for path in directory.iterdir() if path.name not in written_names)


def get_unrotated_name(name: str, names: Collection[str], plan: Plan) -> str:
    """Return the name in the unrotated model of a state dict entry. For a transform, that is its layer's weight."""
    module_path, _, key = name.rpartition(".")
    if key == TRANSFORM_KEY and f"{module_path}.{CORE_KEY}.weight" in plan:
        return f"{module_path}.weight"
    layer_path, _, child_name = module_path.rpartition(".")
    return f"{layer_path}.{key}" if child_name == CORE_KEY and f"{layer_path}.{TRANSFORM_KEY}" in names else name


def _get_checkpoint_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """Revert transformers' renamings. Later releases map checkpoint keys, and not this release's parameter names."""
    conversions = getattr(model, "_weight_conversions", None) or []
    renamings = [entry.reverse_transform() for entry in reversed(conversions) if not hasattr(entry, "operations")]
    checkpoint_names = {name: name for name in sorted(names)}
    for renaming in renamings:
        checkpoint_names = {name: renaming.rename_source_key(key)[0] for name, key in checkpoint_names.items()}
    return {name: key for name, key in checkpoint_names.items() if key != name}


def _parse_shard_size(size: int | str | None) -> float:
    if not isinstance(size, str):
        return math.inf if size is None else size
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]B)", size.strip().upper())):
        raise ValueError(f"max_shard_size: expected a byte count or a string such as '5GB', got {size!r}")
    return float(match[1]) * _BYTES_PER_UNIT[match[2]]


def _remove_weight_files(paths: Iterable[Path]) -> None:
    for path in list(paths):
        if _WEIGHT_FILE.fullmatch(path.name):
            path.unlink()
