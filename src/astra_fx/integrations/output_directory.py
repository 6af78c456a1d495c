"""Locking, staging and atomically committing the output directory of ``astra-fx prune``."""

from __future__ import annotations

import contextlib
import functools
import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import safetensors
import torch

from astra_fx.export.packed_directory import save_packed_directory
from astra_fx.integrations.model_card import MODEL_CARD_FILE
from astra_fx.integrations.model_files import CHAT_TEMPLATE_DIRECTORY, is_auxiliary_file
from astra_fx.integrations.pipeline_config import MODULES_FILE
from astra_fx.integrations.report_format import REPORT_FILE

_PARTIAL_SUFFIX = ".astra-fx-partial"


def get_weight_bytes(directory: Path) -> int:
    """Return the total size of the safetensors files at the top level of ``directory``."""
    return sum(file.stat().st_size for file in directory.glob("*.safetensors"))


@dataclass(frozen=True)
class OutputDirectory:
    """The directory at ``path``, which is written atomically. Intermediate files are kept in `work_directory`."""

    path: Path
    model_directory: Path
    """The input checkpoint."""

    @functools.cached_property
    def work_directory(self) -> Path:
        """Directory for the state of an unfinished run.

        It is inside an existing empty output directory, whose parent may be read-only or on another file system.
        """
        directory = self.path.resolve()
        sibling = directory.with_name(directory.name + _PARTIAL_SUFFIX)
        return directory / _PARTIAL_SUFFIX if self._is_empty_directory() and not sibling.exists() else sibling

    def _is_empty_directory(self) -> bool:
        ignored_names = (_PARTIAL_SUFFIX, "lost+found")
        return self.path.is_dir() and all(entry.name in ignored_names for entry in self.path.iterdir())

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock ``path``. Raises if it is in ``model_directory``, not empty, not writable, or locked by another run."""
        if self.path.resolve().is_relative_to(self.model_directory.resolve()):
            raise ValueError(f"--out {self.path} is MODEL or inside it, and MODEL is never written to")
        try:
            self.work_directory.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.work_directory / "lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise FileExistsError(
                f"another run is writing --out {self.path}: wait for it, or choose another"
            ) from error
        except OSError as error:
            raise OSError(f"cannot write {self.path}: {error.strerror}") from error
        with lock:
            try:
                if self.path.exists() and not self._is_empty_directory():
                    raise FileExistsError(
                        f"--out {self.path} exists and is not an empty directory: choose another, or remove it"
                    )
                yield
            finally:
                if not any(self.work_directory.glob("*.safetensors")):  # There is no state to resume from.
                    shutil.rmtree(self.work_directory, ignore_errors=True)

    def stage_checkpoint(
        self, model: Any, name: str, dtype: torch.dtype, *, is_packed: bool, vocabulary_files: Collection[str] = ()
    ) -> Path:
        """Save ``model`` and its auxiliary files in ``work_directory / name``, never widening permissions.

        A packed checkpoint loads in ``dtype``.
        """
        staging_directory = self.work_directory / name
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(mode=self.model_directory.stat().st_mode & 0o777 | 0o700)
        auxiliary_files = list(self._list_auxiliary_files(vocabulary_files))
        for file in auxiliary_files:
            (staging_directory / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.model_directory / file, staging_directory / file)
        if is_packed:
            save_packed_directory(model, staging_directory, dtype=dtype)
        else:
            try:
                model.save_pretrained(staging_directory)
            except safetensors.SafetensorError as error:
                raise OSError(f"cannot write {self.path}: {error}") from error
        for file in auxiliary_files:
            _restrict_mode(staging_directory / file, self.model_directory / file)
        for source_weights in self.model_directory.glob("*.safetensors"):
            for weights in staging_directory.glob("*.safetensors"):
                _restrict_mode(weights, source_weights)
        return staging_directory

    def _list_auxiliary_files(self, vocabulary_files: Collection[str]) -> Iterator[Path]:
        """Yield the relative paths to copy. This is an allowlist: the input may also contain data, logs or secrets."""
        modules_file = self.model_directory / MODULES_FILE
        modules = json.loads(modules_file.read_bytes()) if modules_file.is_file() else []
        module_paths = [module["path"] for module in modules]
        for entry in sorted(self.model_directory.iterdir()):
            is_searched = entry.is_dir() and entry.name in (*module_paths, CHAT_TEMPLATE_DIRECTORY)
            for file in entry.rglob("*") if is_searched else [entry]:
                path = file.relative_to(self.model_directory)
                if file.is_file() and is_auxiliary_file(path, module_paths, vocabulary_files):
                    yield path

    def commit_checkpoint(self, staging_directory: Path, report: Mapping[str, Any], model_card: str) -> None:
        """Add ``report`` and ``model_card`` to ``staging_directory``, and move that to ``path``."""
        (staging_directory / MODEL_CARD_FILE).write_text(model_card, "utf-8")
        (staging_directory / REPORT_FILE).write_text(json.dumps(report, indent=1), "utf-8")
        if self.path.is_dir():
            _move_entries(staging_directory, self.path)
        else:
            staging_directory.rename(self.path.resolve())
        self.discard_resume_state()

    def discard_resume_state(self) -> None:
        """Delete the files from which an unfinished run would resume."""
        for file in self.work_directory.glob("*.safetensors"):
            file.unlink()


def _restrict_mode(file: Path, source_file: Path) -> None:
    """Clear the group and other permission bits of ``file`` that ``source_file`` lacks."""
    mode = file.stat().st_mode & 0o777
    if (restricted_mode := mode & (source_file.stat().st_mode | 0o700)) != mode:
        file.chmod(restricted_mode)


def _move_entries(source_directory: Path, output_directory: Path) -> None:
    """Fill ``output_directory``, which may be a mount point and so cannot be replaced. Roll back on failure.

    config.json is moved last, so that no loader accepts an incomplete directory.
    """
    with contextlib.ExitStack() as rollback:
        for entry in sorted(source_directory.iterdir(), key=lambda entry: entry.name == "config.json"):
            target = output_directory / entry.name
            if entry.is_dir():
                rollback.callback(shutil.rmtree, target, ignore_errors=True)
            else:
                rollback.callback(target.unlink, missing_ok=True)
            shutil.move(entry, target)
        rollback.pop_all()
