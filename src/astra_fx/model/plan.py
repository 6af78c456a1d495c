"""The plan: which weights are sparse, along which axis, and why the others are skipped.

Each module stores the entries of its direct parameters as built-in types. The plan therefore survives wrapping,
copying and pickling, and a pickled model loads without this package.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from astra_fx._utils.key_table import KeyTable
from astra_fx.model.weight_stats import WeightStats
from astra_fx.sparsity.layouts import AXES_KEYS, LAYOUT_KEYS, Axes, Layout
from astra_fx.sparsity.patterns import infer_pattern_type
from astra_fx.sparsity.qparams import QPARAMS_KEYS, QuantizationParams

# Pickled models store these three attribute names.
PLAN_ATTRIBUTE = "_astra_plan"
SEARCH_HANDLES_ATTRIBUTE = "_astra_riders"
"""The module attribute that maps each parameter key to the handle of its search, if it has one."""
_TRACE_ATTRIBUTE = "_astra_trace"

PLAN_VERSION = 2
"""Version 2 adds ``original_shape``. A plan without it is written as version 1, which earlier releases read."""
WEIGHT_PLAN_KEYS = KeyTable(
    "weight plan",
    {
        "axes": "axes",
        "layout": "layout",
        "skip_reason": "skipped",
        "shared_input_id": "reads",
        "notes": "notes",
        "stats": "results",
        "qparams": "grid",
    },
    optional=("qparams",),
)


@dataclass(frozen=True)
class WeightPlan:
    """The plan for one weight. It has either a ``layout`` or a ``skip_reason``."""

    axes: Axes | None
    layout: Layout | None = None
    skip_reason: str | None = None
    shared_input_id: str | None = None
    """Equal for weights that read the same input."""
    notes: tuple[str, ...] = ()
    stats: WeightStats = field(default_factory=WeightStats)
    qparams: QuantizationParams | None = None
    """Set by `quantize`. Valid only while `QuantizationParams.quantize_exact` succeeds for the weight."""

    def to_dict(self) -> dict[str, Any]:
        """Return the entry as built-in types, in the stored format."""
        data = WEIGHT_PLAN_KEYS.to_stored(self)
        data["axes"] = self.axes and AXES_KEYS.to_stored(self.axes)
        if self.axes and not self.axes.is_per_head:
            del data["axes"]["by_heads"]  # Earlier releases reject this key, so it is written only when set.
        data["layout"] = self.layout and LAYOUT_KEYS.to_stored(self.layout)
        data["results"] = self.stats.to_dict()
        if qparams := data.pop("grid"):
            data["grid"] = QPARAMS_KEYS.to_stored(qparams)
            if qparams.dtype_name == "int8":
                del data["grid"]["dtype"]  # Earlier releases reject this key too.
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> WeightPlan:
        """Create an entry from the result of `to_dict`, which may have made a JSON round trip."""
        fields = _convert_lists_to_tuples(WEIGHT_PLAN_KEYS.from_stored(data))
        if axes := fields["axes"]:
            fields["axes"] = Axes(**_convert_lists_to_tuples(AXES_KEYS.from_stored(axes)))
        if layout := fields["layout"]:
            layout_fields = _convert_lists_to_tuples(LAYOUT_KEYS.from_stored(layout))
            fields["layout"] = Layout(**layout_fields, pattern_type=infer_pattern_type(layout_fields["name"]))
        if qparams := fields.get("qparams"):
            fields["qparams"] = QuantizationParams(**QPARAMS_KEYS.from_stored(qparams))
        fields["stats"] = WeightStats.from_dict(fields["stats"])
        return cls(**fields)

    def with_stats(self, stats: WeightStats) -> WeightPlan:
        """Return a copy whose statistics are updated with the fields of ``stats`` that are not None."""
        return dataclasses.replace(self, stats=dataclasses.replace(self.stats, **stats.get_measured_fields()))


Plan = dict[str, WeightPlan]


def _convert_lists_to_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return ``model`` without its ``torch.compile`` and data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    return unwrap_model(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


class ParameterRef(NamedTuple):
    """One registration of a parameter: its qualified name, its module, and its key in that module."""

    name: str
    module: nn.Module
    key: str


def get_parameter_refs(model: nn.Module) -> dict[str, list[ParameterRef]]:
    """Return the references to each parameter of ``model``, by its first name. A tied parameter has several."""
    refs_by_id: dict[int, list[ParameterRef]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for key, parameter in module._parameters.items():
            if parameter is not None:
                name = f"{prefix}.{key}".lstrip(".")
                refs_by_id.setdefault(id(parameter), []).append(ParameterRef(name, module, key))
    return {refs[0].name: refs for refs in refs_by_id.values()}


def get_plan(model: nn.Module) -> Plan:
    """Return the plan of ``model`` by parameter name, or an empty one if it has none."""
    plan = {}
    for name, refs in get_parameter_refs(model).items():
        for _, module, key in refs:
            if weight_plan := get_weight_plan(module, key):
                plan[name] = weight_plan
                break
    return plan


def get_weight_plan(module: nn.Module, key: str) -> WeightPlan | None:
    """Return the entry for the direct parameter ``key`` of ``module``, or None."""
    data = module.__dict__.get(PLAN_ATTRIBUTE, {}).get(key)
    return WeightPlan.from_dict(data) if data else None


def set_plan(model: nn.Module, plan: Mapping[str, WeightPlan]) -> None:
    """Store each entry of ``plan`` on the submodules of ``model`` that register its weight. Other entries remain."""
    refs_by_name = get_parameter_refs(model)
    for name, weight_plan in plan.items():
        for _, module, key in refs_by_name[name]:
            module.__dict__.setdefault(PLAN_ATTRIBUTE, {})[key] = weight_plan.to_dict()


def get_trace_status(model: nn.Module) -> str | None:
    """Return the first trace status that is stored on ``model`` or a submodule, or None."""
    return next(filter(None, (module.__dict__.get(_TRACE_ATTRIBUTE) for module in model.modules())), None)


def set_trace_status(model: nn.Module, status: str) -> None:
    """Store ``status``, the report's description of how the plan was completed, on ``model``."""
    model.__dict__[_TRACE_ATTRIBUTE] = status


def get_sparse_names(plan: Mapping[str, WeightPlan]) -> list[str]:
    """Return the names of the weights in ``plan`` that have a layout."""
    return [name for name, weight_plan in plan.items() if weight_plan.layout]


def is_convolutional(plan: Plan) -> bool:
    """Return whether most sparse weights of ``plan`` belong to convolutions."""
    is_convolution = [entry.axes.is_conv for entry in plan.values() if entry.layout and entry.axes]
    return 2 * sum(is_convolution) > len(is_convolution)


def get_narrowed_names(plan: Mapping[str, WeightPlan]) -> list[str]:
    """Return the names of the weights in ``plan`` from which channels were removed."""
    return [name for name, weight_plan in plan.items() if weight_plan.stats.original_shape]


def group_by_pool(plan: Mapping[str, WeightPlan]) -> Iterator[dict[str, Layout]]:
    """Yield the layouts in ``plan`` by weight name, grouped so that no scope spans two groups."""
    groups: dict[tuple[bool, str], dict[str, Layout]] = {}
    for name, weight_plan in plan.items():
        if layout := weight_plan.layout:
            groups.setdefault((bool(layout.pool), layout.pool or name), {})[name] = layout
    yield from groups.values()


def serialize_plan(plan: Mapping[str, WeightPlan]) -> str:
    """Return ``plan`` as versioned JSON for file metadata, without ``qparams``, which files store as tensors."""
    entries = {name: dataclasses.replace(weight_plan, qparams=None).to_dict() for name, weight_plan in plan.items()}
    return json.dumps({"version": PLAN_VERSION if get_narrowed_names(plan) else 1, "sites": entries})


def deserialize_plan(text: str) -> Plan:
    """Parse and validate ``text``, the result of `serialize_plan`."""
    data = json.loads(text)
    if data["version"] not in range(1, PLAN_VERSION + 1):
        raise ValueError(f"its plan has version {data['version']}, and this astra_fx reads up to {PLAN_VERSION}")
    plan = {name: WeightPlan.from_dict(entry) for name, entry in data["sites"].items()}
    for name, weight_plan in plan.items():
        if weight_plan.layout and not weight_plan.layout.is_valid():
            raise ValueError(f"the layout of {name} does not tile its shape")
    return plan
