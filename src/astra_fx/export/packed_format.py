"""The packed checkpoint: a safetensors file with bitmask-encoded sparse weights and 8-bit quantized weights."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from astra_fx._utils.atomic_write import PathLike
from astra_fx._utils.key_table import KeyTable
from astra_fx._utils.threads import map_in_threads
from astra_fx.export.bitmask import BitmaskTensor
from astra_fx.export.quantized_weight import QuantizedWeight
from astra_fx.export.safetensors_io import (
    compute_checksum,
    get_shard_path,
    iterate_tensors,
    open_safetensors,
    write_tensors,
)
from astra_fx.model.plan import Plan, WeightPlan, deserialize_plan, serialize_plan
from astra_fx.model.rotated import CORE_KEY, TRANSFORM_KEY
from astra_fx.model.weight_access import check_not_quantized
from astra_fx.sparsity.counting import is_finite
from astra_fx.sparsity.patterns import Pattern
from astra_fx.verification.result import VerificationResult, verify_by_plan

FORMAT_VERSION = 5
"""Version 2 adds int8, 3 rotations, 4 shards and 5 float8. A file is written in the lowest version that holds it."""
PACKED_FILE_NAME = "model.astra.safetensors"
"""The file's name in a packed directory."""
METADATA_KEY = "astra_fx"
"""The metadata key of the format version."""
_CONTENTS_KEY, _CHECKSUM_KEY, _SHARD_COUNT_KEY = "contents", "crc32", "shard_count"
_MASK_SUFFIX, _VALUES_SUFFIX = "::mask", "::values"
_CONTENTS_KEYS = KeyTable(
    "packed file contents",
    {
        "bitmask_shapes": "shapes",
        "tied_names": "ties",
        "serialized_plan": "plan",
        "quantization_records": "grids",
        "checkpoint_names": "checkpoint_names",
    },
    optional=("quantization_records", "checkpoint_names"),
)
StoredTensor = Tensor | BitmaskTensor | QuantizedWeight


@dataclass(frozen=True)
class _Contents:
    """The JSON document in a file's metadata."""

    bitmask_shapes: dict[str, list[int]]
    tied_names: dict[str, str]
    """For each alias of a tied tensor, the name under which it is stored."""
    serialized_plan: str
    quantization_records: dict[str, dict[str, Any]] = field(default_factory=dict)
    checkpoint_names: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        stored = _CONTENTS_KEYS.to_stored(self)
        if not self.checkpoint_names:
            del stored["checkpoint_names"]
        return json.dumps(stored)

    @classmethod
    def from_json(cls, text: str) -> _Contents:
        return cls(**_CONTENTS_KEYS.from_stored(json.loads(text)))


def is_packed_file(path: PathLike) -> bool:
    """Return whether the safetensors file at ``path`` is in the packed format."""
    return METADATA_KEY in _read_metadata(path)


def write_packed_file(
    state: Mapping[str, Tensor],
    plan: Plan,
    path: PathLike,
    *,
    max_shard_bytes: float = math.inf,
    checkpoint_names: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Write ``state``, packing the weights that are sparse or quantized in ``plan``. Tied tensors are stored once.

    ``path`` is the first shard, and holds the metadata of all. ``checkpoint_names`` is stored for
    `read_checkpoint_names`. Returns the file name of each stored tensor.
    """
    if Path(path).name.lower() == "model.safetensors":
        raise ValueError(
            "path: transformers would load a packed model.safetensors as random layers, without an error: choose "
            f"another name, such as {PACKED_FILE_NAME}"
        )
    unique_tensors, tied_names = _deduplicate_tensors(state)
    transforms = find_transforms(state, plan)

    def pack_entry(name: str) -> StoredTensor:
        return _pack_tensor(unique_tensors[name], plan.get(name, WeightPlan(None)), is_transform=name in transforms)

    entries: dict[str, Tensor | BitmaskTensor] = {}
    quantization_records = {}
    for name, packed in zip(unique_tensors, map_in_threads(pack_entry, list(unique_tensors)), strict=True):
        if isinstance(packed, QuantizedWeight):
            entries |= packed.to_tensors(name)
            quantization_records[name] = packed.to_record()
        else:
            entries[name] = packed
    tensors: dict[str, Tensor] = {}
    bitmask_shapes = {}
    for name, entry in entries.items():
        if isinstance(entry, BitmaskTensor):
            tensors |= {name + _MASK_SUFFIX: entry.mask, name + _VALUES_SUFFIX: entry.values}
            bitmask_shapes[name] = list(entry.shape)
        else:
            tensors[name] = entry
    contents_json = _Contents(
        bitmask_shapes, tied_names, serialize_plan(plan), quantization_records, dict(checkpoint_names or {})
    ).to_json()
    shards = _split_into_shards(tensors, max_shard_bytes)
    has_float8 = any(plan[name].qparams.dtype_name == "float8" for name in quantization_records)  # type: ignore[union-attr]
    is_required = {1: True, 2: quantization_records, 3: transforms, 4: len(shards) > 1, 5: has_float8}
    metadata = {
        METADATA_KEY: str(max(version for version in is_required if is_required[version])),
        _CONTENTS_KEY: contents_json,
        _CHECKSUM_KEY: compute_checksum(contents_json, tensors),
    }
    if len(shards) > 1:
        metadata[_SHARD_COUNT_KEY] = str(len(shards))
    write_tensors(shards[0], path, metadata, shards[1:])
    return {name: get_shard_path(path, index, len(shards)).name for index, shard in enumerate(shards) for name in shard}


def _pack_tensor(tensor: Tensor, weight_plan: WeightPlan, *, is_transform: bool) -> StoredTensor:
    if quantized := QuantizedWeight.from_dense(tensor, weight_plan):
        return quantized
    if weight_plan.layout:
        return BitmaskTensor.from_dense(tensor)
    if is_transform and tensor.itemsize > 2 and tensor.bfloat16().to(tensor.dtype).equal(tensor):
        tensor = tensor.bfloat16()  # quantize rounds transforms to bfloat16 values.
    spans_storage = tensor.nbytes == tensor.untyped_storage().nbytes()
    return (tensor if spans_storage else tensor.clone()).detach().cpu().contiguous()


def _split_into_shards(tensors: Mapping[str, Tensor], max_shard_bytes: float) -> list[dict[str, Tensor]]:
    """Return the shards. A tensor larger than ``max_shard_bytes`` gets a separate one."""
    shards: list[dict[str, Tensor]] = [{}]
    shard_bytes = 0
    for name, tensor in tensors.items():
        if shards[-1] and shard_bytes + tensor.nbytes > max_shard_bytes:
            shards.append({})
            shard_bytes = 0
        shards[-1][name] = tensor
        shard_bytes += tensor.nbytes
    return shards


def _deduplicate_tensors(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return each tensor under its first name, and that name for each of its aliases."""
    unique_tensors, tied_names = {}, {}
    first_names: dict[Any, str] = {}
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} in the state dict is a {type(tensor).__name__}, and only tensors can be saved")
        if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
            check_not_quantized(name, tensor)
        memory_key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if first_names.setdefault(memory_key, name) == name:
            unique_tensors[name] = tensor
        else:
            tied_names[name] = first_names[memory_key]
    return unique_tensors, tied_names


def read_packed_file(path: PathLike) -> tuple[dict[str, StoredTensor], Plan]:
    """Return the state dict, still packed, and the plan. Raise ValueError if the file is corrupt or too new."""
    metadata = _read_metadata(path)
    if METADATA_KEY not in metadata:
        raise ValueError(f"{path} is a plain safetensors file, not one that astra_fx.save wrote")
    if (version := metadata[METADATA_KEY]) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(f"{path} has format version {version}; this astra_fx reads up to {FORMAT_VERSION}: upgrade it")
    shard_count = metadata.get(_SHARD_COUNT_KEY, "1")
    if not shard_count.isdecimal():
        raise ValueError(f"{path} is corrupt: expected an integer shard_count, got {shard_count!r}")
    state: dict[str, Any] = {}
    for index in range(int(shard_count)):
        state.update(iterate_tensors(get_shard_path(path, index, int(shard_count))))
    try:
        if (checksum := compute_checksum(metadata[_CONTENTS_KEY], state)) != metadata[_CHECKSUM_KEY]:
            raise ValueError(f"expected the checksum {metadata[_CHECKSUM_KEY]}, got {checksum}")
        return _decode_state(state, _Contents.from_json(metadata[_CONTENTS_KEY]))
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, ArithmeticError) as error:
        raise ValueError(f"{path} is corrupt: {error}") from error


def _read_metadata(path: PathLike) -> dict[str, str]:
    with open_safetensors(path) as reader:
        return reader.metadata() or {}


def _decode_state(state: dict[str, Any], contents: _Contents) -> tuple[dict[str, StoredTensor], Plan]:
    """Group a file's tensors in ``state`` into one entry per parameter, in place."""
    for name, shape in contents.bitmask_shapes.items():
        state[name] = BitmaskTensor(state.pop(name + _MASK_SUFFIX), state.pop(name + _VALUES_SUFFIX), shape)
    plan = deserialize_plan(contents.serialized_plan)
    for name, record in contents.quantization_records.items():
        state[name] = QuantizedWeight.pop_from_state(name, state, record, plan[name].axes)  # type: ignore[arg-type]
        plan[name] = dataclasses.replace(plan[name], qparams=state[name].qparams)
    state |= {alias: state[name] for alias, name in contents.tied_names.items()}
    if missing_names := [name for name, weight_plan in plan.items() if weight_plan.layout and name not in state]:
        raise ValueError(f"its plan lists {missing_names[0]}, but it has no such tensor")
    for name, core_name in find_transforms(state, plan).items():
        _check_transform(name, state[name], plan[core_name].axes)
    return state, plan


def read_checkpoint_names(path: PathLike) -> dict[str, str]:
    """Return the key in an ordinary checkpoint of each renamed parameter. ``path`` must be a valid packed file."""
    return _Contents.from_json(_read_metadata(path)[_CONTENTS_KEY]).checkpoint_names


def find_transforms(names: Collection[str], plan: Plan) -> dict[str, str]:
    """Return the transforms among ``names``, each with the name of its core's weight."""
    core_names = {name: f"{name.removesuffix(TRANSFORM_KEY)}{CORE_KEY}.weight" for name in names}
    return {
        name: core_name
        for name, core_name in core_names.items()
        if name.rpartition(".")[2] == TRANSFORM_KEY and core_name in plan
    }


def _check_transform(name: str, transform: Any, axes: Any) -> None:
    block_count, row_count, column_count = transform.shape
    is_matrix = len(axes.shape) == 2 and axes.reduce_dim in (0, 1)
    if not (is_matrix and (row_count, block_count * row_count) == (column_count, axes.shape[axes.reduce_dim])):
        raise ValueError(f"{name}: expected square blocks that tile the input of {axes}, got {list(transform.shape)}")
    if not (transform.is_floating_point() and is_finite(transform)):
        raise ValueError(f"{name}: expected finite floating-point values, got others, of {transform.dtype}")


def unpack_tensor(stored: StoredTensor) -> Tensor:
    """Return one entry of a state from `read_packed_file` as a plain tensor."""
    return stored if isinstance(stored, Tensor) else stored.to_dense()


def verify_packed_state(
    state: Mapping[str, StoredTensor], plan: Plan, pattern: str | Pattern | None = None
) -> VerificationResult:
    """Verify a state from `read_packed_file` by its masks.

    If that fails, the values decide: an older file also has a mask bit for ``-0.0``.
    """

    def get_mask(name: str) -> Tensor:
        stored = state[name]
        stored = stored.values if isinstance(stored, QuantizedWeight) else stored
        has_mask = isinstance(stored, BitmaskTensor) and is_finite(stored.values)
        return stored.unpack_mask() if has_mask else unpack_tensor(state[name])  # type: ignore[union-attr]

    result = verify_by_plan(plan, get_mask, pattern)
    return result or verify_by_plan(plan, lambda name: unpack_tensor(state[name]), pattern)
