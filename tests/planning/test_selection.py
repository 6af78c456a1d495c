import pytest

import astra_fx
from tests import models


def resolve_patterns(**arguments):
    model, _ = models.create_model("moe")
    rows = astra_fx.report(astra_fx.sparsify(model, **arguments)).rows
    return {row.name.removeprefix("model.layers."): row.pattern for row in rows if row.pattern}


def test_include_overrides_default_skips_only_by_name():
    assert set(resolve_patterns(include="*.0.mlp.*")) == {"0.mlp.experts.gate_up_proj", "0.mlp.experts.down_proj"}
    assert set(resolve_patterns(include=["lm_head", "*.0.mlp.gate"])) == {"lm_head.weight", "0.mlp.gate.weight"}


def test_module_selector_matches_descendants():
    assert all(name.startswith("0.") for name in resolve_patterns(exclude="model.layers.1"))


@pytest.mark.parametrize("order", [1, -1])
def test_get_pattern_prefers_most_specific_selector(order):
    patterns_by_name = resolve_patterns(pattern=dict([("*", "2:4"), ("*.mlp.*", "1:4"), ("*.q_proj", None)][::order]))
    assert (patterns_by_name["0.self_attn.k_proj.weight"], patterns_by_name["0.mlp.experts.down_proj"]) == (
        "2:4",
        "1:4",
    )
    assert "0.self_attn.q_proj.weight" not in patterns_by_name


def test_unmatched_selector_error_suggests_alternative():
    with pytest.raises(ValueError, match=r"Did you mean '\*\.q_proj'"):
        resolve_patterns(exclude="q_proj")
