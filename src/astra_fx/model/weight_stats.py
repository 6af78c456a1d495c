"""Statistics that a search, a solver, `quantize` or `accelerate` has measured for one weight."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict

from astra_fx._utils.key_table import KeyTable

_KEYS_BY_FIELD = {
    "start_mode": "start",
    "lam": "lambda",
    "certificate": "certificate",
    "history": "history",
    "output_error": "error",
    "calibration_fallback": "fallback",
    "rotation_skip_reason": "rotation",
    "basis_changed": "basis_changed",
    "original_shape": "original_shape",
    "rotation_overhead": "rotation_time",
    "int8_error": "int8_error",
    "float8_error": "float8_error",
    "float_fallback_reason": "kept_float",
    "speedup": "speedup",
    "dense_fallback_reason": "kept_dense",
}
WEIGHT_STATS_KEYS = KeyTable("weight statistics", _KEYS_BY_FIELD, optional=_KEYS_BY_FIELD)


class StartMode(enum.StrEnum):
    """How sparse training of a weight was initialized. The values are stored, and shown in the report."""

    SEARCH = "search"
    """A dense warm-up, followed by the search."""
    EARLY_SEARCH = "search at once"
    """The search without a warm-up, for a trained weight whose inputs cannot be recorded, such as a sharded one."""
    ONE_SHOT = "one shot"
    """One-shot pruning on batches recorded from the training loop, followed by training with a fixed support."""
    SPARSE = "already sparse"


class Certificate(TypedDict):
    """A search's optimality metrics, defined in `astra_fx.runtime.certificate`. The keys are stored."""

    gap: float
    gap_noise: NotRequired[float]
    kkt: float
    noise: NotRequired[float]
    cut: NotRequired[float]
    within_kappa: float
    holds: bool


class HistorySample(NamedTuple):
    """The metrics of a search at one step, estimated from a subset of its weights. Stored as a list in this order."""

    step_count: int
    lam: float
    pruned_norm_ratio: float
    """The fraction of the L2 norm that masking would remove."""
    sparsity: float


@dataclass(frozen=True)
class WeightStats:
    """The statistics of one weight. A field that has not been measured is None."""

    start_mode: str | None = None
    """A `StartMode` value."""
    lam: float | None = None
    """The mean lambda over the scopes."""
    certificate: Certificate | None = None
    history: tuple[HistorySample, ...] | None = None
    output_error: float | None = None
    """The squared output error of one-shot pruning, relative to the squared norm of the dense output."""
    calibration_fallback: str | None = None
    """The fallback that one-shot pruning used for lack of calibration data."""
    rotation_skip_reason: str | None = None
    """Why the weight has no transform although rotations were requested."""
    basis_changed: bool | None = None
    """Whether the layer's input or output basis differs from the dense model's, as after ``permute``."""
    original_shape: tuple[int, ...] | None = None
    """The weight's shape before channels were removed from it."""
    rotation_overhead: float | None = None
    """The time that the transform adds, as a fraction of the kernel's time."""
    int8_error: float | None = None
    """The squared output error of int8 weights and activations, relative to the squared norm of the output."""
    float8_error: float | None = None
    """The same for float8."""
    float_fallback_reason: str | None = None
    """Why `quantize` left the weight in floating point."""
    speedup: float | None = None
    dense_fallback_reason: str | None = None
    """Why `accelerate` selected no kernel for the weight."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(WEIGHT_STATS_KEYS.rename_keys(state))

    def to_dict(self) -> dict[str, Any]:
        """Return the measured fields as built-in types, by stored key."""
        data = {key: value for key, value in WEIGHT_STATS_KEYS.to_stored(self).items() if value is not None}
        if self.history is not None:
            data["history"] = [list(sample) for sample in self.history]
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> WeightStats:
        """Create statistics from the result of `to_dict`. Raise ValueError for an unknown key."""
        fields = WEIGHT_STATS_KEYS.from_stored(data)
        if (history := fields.get("history")) is not None:
            fields["history"] = tuple(HistorySample(*sample) for sample in history)
        if (original_shape := fields.get("original_shape")) is not None:
            fields["original_shape"] = tuple(original_shape)
        return cls(**fields)

    def get_structural_stats(self) -> WeightStats:
        """Return only the fields that relate the layer to the dense model's, which stay true under a new plan."""
        return WeightStats(basis_changed=self.basis_changed, original_shape=self.original_shape)

    def get_measured_fields(self) -> dict[str, Any]:
        """Return the fields that are not None, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}
