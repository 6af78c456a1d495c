"""Resolving Hugging Face model directories and loading their processors, without remote code or pickles."""

from __future__ import annotations

import atexit
import contextlib
import glob
import shutil
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import transformers
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from astra_fx._utils.atomic_write import PathLike
from astra_fx._utils.model_calls import summarize_error
from astra_fx.export.packed_directory import INDEX_FILE
from astra_fx.export.packed_format import PACKED_FILE_NAME
from astra_fx.integrations.loading import load_pipeline, read_config, read_json
from astra_fx.integrations.model_card import MODEL_CARD_FILE
from astra_fx.integrations.model_files import is_auxiliary_file
from astra_fx.integrations.pipeline_config import INLINE_COLBERT_ARCHITECTURE, MODULES_FILE, get_architecture
from astra_fx.integrations.report_format import REPORT_FILE


def silence_logging() -> None:
    """Disable the progress bars and warnings of transformers and huggingface_hub."""
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    huggingface_hub.utils.disable_progress_bars()


def resolve_model_directory(name_or_path: PathLike) -> Path:
    """Return ``name_or_path`` if it is a directory, or else the local snapshot of that ``ID[@REVISION]``."""
    path, name = Path(name_or_path), str(name_or_path)
    if not path.is_dir():
        repo_id, _, revision = name.partition("@")
        if path.exists() or name.startswith((".", "/", "~")) or repo_id.count("/") > 1:
            raise FileNotFoundError(
                f"{name} is not a directory: MODEL must be a Hugging Face model directory or hub id"
            )
        path = _download_model(repo_id, revision or None)
    is_inline_colbert = get_architecture(read_config(path, {})) == INLINE_COLBERT_ARCHITECTURE
    return _convert_inline_colbert(path) if is_inline_colbert else path


def _download_model(repo_id: str, revision: str | None) -> Path:
    """Download only the files that the loaders read, and return the snapshot directory."""
    try:
        directory = Path(cached_file(repo_id, "config.json", revision=revision)).parent
    except OSError as error:
        raise FileNotFoundError(
            f"{repo_id} is not a directory, and cannot be downloaded from the hub ({summarize_error(error)})"
        ) from error
    commit_hash = directory.name
    try:
        filenames = huggingface_hub.list_repo_files(repo_id, revision=commit_hash)
    except Exception as error:  # The exception types depend on huggingface_hub's HTTP client.
        print(f"using the cached files of {repo_id} ({summarize_error(error)})", file=sys.stderr)
        return directory

    def download_files(names: Collection[str]) -> None:
        if patterns := [glob.escape(name) for name in names if name in filenames and not (directory / name).exists()]:
            huggingface_hub.snapshot_download(repo_id, revision=commit_hash, allow_patterns=patterns)

    weights_name = _select_weights_file(read_config(directory, {}), filenames)
    download_files([MODULES_FILE, REPORT_FILE, MODEL_CARD_FILE, "artifact.metadata", weights_name])
    module_paths = [module["path"] for module in read_json(directory, {}, MODULES_FILE) or ()]
    names = [name for name in filenames if is_auxiliary_file(PurePosixPath(name), module_paths)]
    if weights_name.endswith(".json"):
        names += read_json(directory, {}, weights_name)["weight_map"].values()
    download_files(set(names))
    with contextlib.suppress(OSError, ValueError, KeyError, ImportError, TypeError):  # The model may have no tokenizer.
        # Only the tokenizer's class knows the names of its vocabulary files.
        transformers.AutoTokenizer.from_pretrained(repo_id, revision=commit_hash, trust_remote_code=False)
    return directory


def _select_weights_file(config: dict[str, Any], filenames: Collection[str]) -> str:
    """Return the name of the weights file or shard index that the loader will open."""
    if quantization_config := config.get("quantization_config"):
        return INDEX_FILE if quantization_config.get("is_sharded") else PACKED_FILE_NAME
    candidates = (config.get("transformers_weights"), SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, PACKED_FILE_NAME)
    return next((name for name in candidates if name and name in filenames), SAFE_WEIGHTS_NAME)


def _convert_inline_colbert(model_directory: Path) -> Path:
    """Return a temporary copy in sentence-transformers' layout, where the projection is a module of its own."""
    directory = Path(tempfile.mkdtemp(prefix="astra-fx-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    load_pipeline(model_directory)[0].save(str(directory), create_model_card=False)
    for file in model_directory.iterdir():
        is_copied = file.name == MODEL_CARD_FILE or is_auxiliary_file(PurePosixPath(file.name), ())
        if is_copied and not (directory / file.name).exists():
            shutil.copy(file, directory)
    directory.chmod(model_directory.stat().st_mode & 0o777 | 0o700)
    return directory


def load_processor(model_directory: Path, *, is_text: bool) -> Any:
    """Return the tokenizer in ``model_directory`` if ``is_text``, or else its image or audio processor."""
    if not is_text:
        return transformers.AutoProcessor.from_pretrained(model_directory, trust_remote_code=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{model_directory} has no tokenizer files")
    return tokenizer
