"""On-disk cache of completed work, from which an interrupted run resumes."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from astra_fx._utils.atomic_write import PathLike
from astra_fx.export.safetensors_io import compute_checksum, open_safetensors, write_tensors
from astra_fx.model import dtensor_utils

VERSION = 2


def compute_fingerprint(*parts: Any) -> str:
    """Return a hex digest of the nested values in ``parts``."""
    digest = hashlib.sha256()
    for chunk in _iter_byte_chunks(parts):
        digest.update(chunk)
    return digest.hexdigest()[:16]


def _iter_byte_chunks(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        flat = dtensor_utils.to_local(value).reshape(-1)
        yield f"{value.dtype}{list(value.shape)}".encode()
        yield flat.detach().cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
    elif isinstance(value, Mapping | list | tuple):
        yield f"{len(value)} items".encode()
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _iter_byte_chunks(item)
    elif dataclasses.is_dataclass(value):
        yield from _iter_byte_chunks(vars(value))
    else:
        try:
            yield pickle.dumps(value)  # Only for its bytes: nothing is ever unpickled.
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TypeError(
                f"journal: expected tensors or picklable values in data, got {type(value).__name__}, "
                "which cannot be fingerprinted"
            ) from error


class CacheEntry(NamedTuple):
    """The tensors and the JSON-serializable metadata of one cache entry."""

    tensors: dict[str, Tensor]
    metadata: Any


class ResumeCache:
    """A ``directory`` with one file per entry. Entries written with a different ``key`` are never read."""

    def __init__(self, directory: PathLike, key: str) -> None:
        self.directory, self.key = Path(directory), key

    def _get_entry_path(self, name: str) -> Path:
        return self.directory / f"{compute_fingerprint(VERSION, self.key, name)}.safetensors"

    def read_entry(self, name: str) -> CacheEntry | None:
        """Return entry ``name``, or None if it is missing or corrupt, in which case the caller recomputes it."""
        try:
            with open_safetensors(self._get_entry_path(name)) as reader:
                header = reader.metadata() or {}
                tensors = {key: reader.get_tensor(key) for key in reader.keys()}  # noqa: SIM118
        except (FileNotFoundError, ValueError):
            return None
        is_intact = compute_checksum(header.get("record", ""), tensors) == header.get("crc32")
        return CacheEntry(tensors, json.loads(header["record"])) if is_intact else None

    def write_entry(self, name: str, tensors: Mapping[str, Tensor], metadata: Any) -> None:
        """Write ``tensors`` and ``metadata`` atomically as entry ``name``."""
        cpu_tensors, metadata_json = (
            {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()},
            json.dumps(metadata),
        )
        write_tensors(
            cpu_tensors,
            self._get_entry_path(name),
            {"record": metadata_json, "crc32": compute_checksum(metadata_json, cpu_tensors)},
        )

    def remove_entry(self, name: str) -> None:
        """Delete entry ``name``, if it exists."""
        self._get_entry_path(name).unlink(missing_ok=True)
