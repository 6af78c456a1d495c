import random

import pytest
import torch

from astra_fx.sparsity.layouts import Axes, IncompatibleShapeError
from astra_fx.sparsity.patterns import Pattern
from astra_fx.sparsity.scopes import compute_support, find_pattern_violation


@pytest.mark.parametrize(("text", "name"), [("2:4", "2:4"), (" 4 : 8\n", "4:8"), ("90 % / ROW", "90%/row")])
def test_parse_normalizes_whitespace_and_case(text, name):
    assert Pattern.parse(text).name == name


@pytest.mark.parametrize("text", ["", "4:2", "0:4", "4:4", "2-4", "2:4:8", "100%", "0%", "90%/0x4", "0.9", "1 2:4"])
def test_parse_quotes_an_invalid_name_in_the_error(text):
    with pytest.raises(ValueError, match=repr(text)):
        Pattern.parse(text)


def test_parse_round_trips_or_raises_value_error_for_any_string():
    generator, parsed_count = random.Random(0), 0
    tokens = ["2", "4", "90", "0", ".", ":", "%", "/", "x", "row", "global", "channel", " ", "-", "9" * 400, "\0", "²"]
    for _ in range(20_000):
        text = "".join(generator.choices(tokens, k=generator.randint(0, 5)))
        try:
            pattern = Pattern.parse(text)
        except ValueError:
            continue
        parsed_count += 1
        assert 0 < pattern.density < 1
        assert Pattern.parse(pattern.name) == pattern
    assert parsed_count > 50


@pytest.mark.parametrize(
    ("name", "is_expected_mask"),
    [
        ("1:4", lambda mask: (mask.view(8, 4, 4).sum(2) == 1).all()),
        ("75%", lambda mask: mask.sum() == 32 and len(set(mask.sum(1).tolist())) > 1),
        ("75%/row", lambda mask: (mask.sum(1) == 4).all()),
        ("75%/2x4", lambda mask: sorted(mask.view(4, 2, 4, 4).sum((1, 3)).flatten().tolist()) == [0] * 12 + [8] * 4),
        ("75%/channel", lambda mask: sorted(mask.sum(1).tolist()) == [0] * 6 + [16] * 2),
    ],
)
def test_to_layout_gives_the_named_structure_on_either_axis(name, is_expected_mask):
    weight = torch.rand(8, 16)
    [mask] = compute_support([Pattern.parse(name).to_layout(Axes((8, 16), 1))], [weight])
    [transposed] = compute_support([Pattern.parse(name).to_layout(Axes((16, 8), 0))], [weight.T])
    assert is_expected_mask(mask)
    assert mask.equal(transposed.T)


def test_pool_layouts_allocates_the_global_budget_to_the_largest_weights():
    pattern = Pattern.parse("75%/global")
    layouts = pattern.pool_layouts([pattern.to_layout(Axes((4, 8), 1))] * 2, "all")
    weights = [torch.rand(4, 8), torch.rand(4, 8) + 1]
    masks = compute_support(layouts, weights)
    assert [int(mask.sum()) for mask in masks] == [0, 16]
    masks_as_floats = [mask.float() for mask in masks]
    assert find_pattern_violation(layouts, masks_as_floats) is None
    masks_as_floats[0][0, 0] = 1
    assert "keeps 17" in find_pattern_violation(layouts, masks_as_floats)


def test_to_layout_rejects_a_scope_that_spans_two_rows():
    with pytest.raises(IncompatibleShapeError, match="in_features=6"):
        Pattern.parse("2:4").to_layout(Axes((10, 6), 1))
