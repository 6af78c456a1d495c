"""The record in an ONNX file's metadata: which operands were sparse at export, and in which pattern."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from astra_fx._utils.key_table import KeyTable
from astra_fx.sparsity.counting import count_nonzeros
from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.patterns import Pattern
from astra_fx.verification.result import find_weight_violation

METADATA_KEY = "astra_fx"
RECORD_VERSION = 1
_RECORD_KEYS = KeyTable("ONNX record", {"version": "version", "weights": "weights"})
_WEIGHT_KEYS = KeyTable(
    "ONNX weight record", {"pattern_name": "pattern", "nonzero_count": "nonzeros"}, optional=("nonzero_count",)
)


@dataclass(frozen=True)
class WeightRecord:
    """What one operand has to satisfy."""

    pattern_name: str
    nonzero_count: int | None = None
    """Set for a pattern that cannot be checked on one matrix, such as a global one."""

    def find_violation(self, weight: Tensor, axes: Axes) -> str | None:
        """Return how ``weight`` violates the record, or None."""
        if self.nonzero_count is None:
            return find_weight_violation(weight, axes, Pattern.parse(self.pattern_name))
        if (nonzero_count := count_nonzeros(weight)) > self.nonzero_count:
            return f"keeps {nonzero_count} weights, and had {self.nonzero_count} at export"
        return None


@dataclass(frozen=True)
class _Record:
    version: int
    weights: dict[str, dict[str, Any]]


def write_record(model: Any, weight_records: Mapping[str, WeightRecord]) -> None:
    """Add ``weight_records``, keyed by operand name, to the metadata of the ``ModelProto``."""
    weights = {
        name: {key: value for key, value in _WEIGHT_KEYS.to_stored(record).items() if value is not None}
        for name, record in weight_records.items()
    }
    model.metadata_props.add(
        key=METADATA_KEY, value=json.dumps(_RECORD_KEYS.to_stored(_Record(RECORD_VERSION, weights)))
    )


def read_record(model: Any) -> dict[str, WeightRecord] | None:
    """Return what `write_record` added to the ``ModelProto``, or None if it has no record."""
    text = next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)
    if text is None:
        return None
    stored = json.loads(text)
    if stored["version"] != RECORD_VERSION:  # Checked first, since a newer version may have other keys.
        raise ValueError(f"it has a record of version {stored['version']}; this astra_fx reads {RECORD_VERSION}")
    record = _Record(**_RECORD_KEYS.from_stored(stored))
    return {name: WeightRecord(**_WEIGHT_KEYS.from_stored(entry)) for name, entry in record.weights.items()}
