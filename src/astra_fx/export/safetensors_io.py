"""Reading, writing and checksumming safetensors files, with errors that name the file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from astra_fx._utils.atomic_write import PathLike, atomic_write


@contextlib.contextmanager
def open_safetensors(path: PathLike) -> Iterator[Any]:
    """Yield a safetensors reader. Its errors become a ValueError that names ``path``."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safetensors.safe_open(path, "pt", backend="pread") as reader:
            yield reader
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, corrupt or no safetensors file ({error})") from error


def iterate_tensors(path: PathLike) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the value of each tensor in the file, reading one at a time."""
    with open_safetensors(path) as reader:
        for name in reader.keys():  # noqa: SIM118
            yield name, reader.get_tensor(name)


def get_shard_path(first_path: PathLike, index: int, shard_count: int) -> Path:
    """Return the path of the shard at the zero-based ``index``. The first shard has no suffix."""
    path = Path(first_path)
    return path.with_stem(f"{path.stem}-{index + 1:05d}-of-{shard_count:05d}") if index else path


def write_tensors(
    tensors: dict[str, Tensor], path: PathLike, metadata: dict[str, str], extra_shards: Sequence[dict[str, Tensor]] = ()
) -> None:
    """Atomically write a safetensors file, and ``extra_shards`` in the same directory."""
    with atomic_write(path) as temporary_path:
        try:
            safetensors.torch.save_file(tensors, temporary_path, metadata)
            for index, shard in enumerate(extra_shards, 1):
                safetensors.torch.save_file(shard, get_shard_path(temporary_path, index, len(extra_shards) + 1))
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


def compute_checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of ``text`` and of each tensor's name, dtype, shape and data, in hexadecimal."""
    crc = crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        crc = crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
