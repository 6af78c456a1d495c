"""The stored keys of the plan, and the attribute names in older pickles."""

import dataclasses

import pytest

from astra_fx.model.plan import WEIGHT_PLAN_KEYS, WeightPlan
from astra_fx.model.weight_stats import WEIGHT_STATS_KEYS, WeightStats
from astra_fx.reporting.reports import ROW_KEYS, Row
from astra_fx.sparsity.layouts import AXES_KEYS, LAYOUT_KEYS, Axes, Layout
from astra_fx.sparsity.patterns import Pattern
from astra_fx.sparsity.qparams import QPARAMS_KEYS, QuantizationParams

AXES = Axes((4, 8), reduce_dim=1)
WEIGHT_PLAN = WeightPlan(
    AXES,
    Pattern.parse("75%").to_layout(AXES),
    skip_reason="reason",
    shared_input_id="q.weight",
    notes=("note",),
    stats=WeightStats(
        start_mode="search",
        lam=0.5,
        output_error=0.25,
        calibration_fallback="magnitude",
        rotation_skip_reason="too narrow",
        rotation_overhead=0.125,
        float_fallback_reason="outliers",
        dense_fallback_reason="too small",
    ),
    qparams=QuantizationParams(b"rows", b"cols", -1.0, 2.0, True, b"outs"),
)


def create_stored_entry():
    return {
        "axes": {"shape": (4, 8), "reduce": 1, "conv": False, "groups": 1},
        "layout": {"name": "75%", "shape": (4, 8), "split": (4, 8), "roles": ("size", "size"), "order": (0, 1)}
        | {"kappa": 8, "pool": None, "part": 0},
        "skipped": "reason",
        "reads": "q.weight",
        "notes": ("note",),
        "results": {"start": "search", "lambda": 0.5, "error": 0.25, "fallback": "magnitude", "rotation": "too narrow"}
        | {"rotation_time": 0.125, "kept_float": "outliers", "kept_dense": "too small"},
        "grid": {
            "rows": b"rows",
            "inputs": b"cols",
            "low": -1.0,
            "high": 2.0,
            "static": True,
            "output_ranges": b"outs",
        },
    }


def test_to_dict_and_from_dict_use_the_released_keys():
    assert WEIGHT_PLAN.to_dict() == create_stored_entry()
    assert WeightPlan.from_dict(create_stored_entry()) == WEIGHT_PLAN


@pytest.mark.parametrize("section", [None, "axes", "layout", "results", "grid"])
def test_from_dict_rejects_an_unknown_key(section):
    entry = create_stored_entry()
    entry.get(section, entry)["extra"] = 1
    with pytest.raises(ValueError, match=r"unknown keys \['extra'\]"):
        WeightPlan.from_dict(entry)


@pytest.mark.parametrize(("section", "key"), [(None, "reads"), ("axes", "conv"), ("layout", "pool"), ("grid", "low")])
def test_from_dict_rejects_a_missing_key(section, key):
    entry = create_stored_entry()
    del entry.get(section, entry)[key]
    with pytest.raises(ValueError, match=rf"missing keys \['{key}'\]"):
        WeightPlan.from_dict(entry)


@pytest.mark.parametrize(
    ("cls", "table"),
    [
        (WeightPlan, WEIGHT_PLAN_KEYS),
        (WeightStats, WEIGHT_STATS_KEYS),
        (Axes, AXES_KEYS),
        (Layout, LAYOUT_KEYS),
        (QuantizationParams, QPARAMS_KEYS),
        (Row, ROW_KEYS),
    ],
)
def test_key_table_covers_every_field(cls, table):
    assert list(table.keys_by_field) == [
        field.name for field in dataclasses.fields(cls) if field.name != "pattern_type"
    ]


@pytest.mark.parametrize(
    ("field", "section", "extra_state"),
    [("axes", "axes", {}), ("layout", "layout", {"kind": "share"}), ("stats", "results", {}), ("qparams", "grid", {})],
)
def test_setstate_maps_old_attribute_names(field, section, extra_state):
    expected = getattr(WEIGHT_PLAN, field)
    actual = object.__new__(type(expected))
    actual.__setstate__(create_stored_entry()[section] | extra_state)
    assert actual == expected
