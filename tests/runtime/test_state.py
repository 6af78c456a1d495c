import dataclasses
import json

import pytest

from astra_fx.model.weight_stats import HistorySample, WeightStats
from astra_fx.runtime.state import AstraState, SearchState

STATE = AstraState(
    step_count=9,
    update_count=7,
    idle_steps=2,
    schedule_offset=3,
    initialization="search",
    frozen=True,
    stats=WeightStats(lam=0.5),
    history=[HistorySample(4, 0.5, 0.25, 0.125)],
    updates_since_threshold_update=5,
    last_lr=0.01,
    pending_shrink=0.75,
)
STORED = {
    "clock": 9,
    "updates": 7,
    "idle_steps": 2,
    "delay": 3,
    "start": "search",
    "frozen": True,
    "results": {"lambda": 0.5},
    "history": [[4, 0.5, 0.25, 0.125]],
    "waited": 5,
    "rate": 0.01,
    "owed": 0.75,
}


def test_state_round_trips_under_released_keys():
    assert json.loads(json.dumps(STATE.to_dict())) == STORED
    assert AstraState.from_dict({"version": 3, **STORED}) == STATE


@pytest.mark.parametrize("state_class", [SearchState, AstraState])
def test_to_dict_stores_every_field(state_class):
    assert len(state_class().to_dict()) == len(dataclasses.fields(state_class))


@pytest.mark.parametrize("key", STORED)
def test_from_dict_rejects_missing_key(key):
    progress = {"version": 3, **STORED}
    del progress[key]
    with pytest.raises(ValueError, match=key):
        AstraState.from_dict(progress)


def test_from_dict_rejects_unknown_key():
    with pytest.raises(ValueError, match="momentum"):
        AstraState.from_dict({"version": 3, **STORED, "momentum": 1})
