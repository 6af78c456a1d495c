from types import SimpleNamespace

import pytest

from astra_fx.integrations.commands.prune_checkpoints import MaxDropValidator


@pytest.mark.parametrize(
    ("drop", "standard_error", "margin", "expected"),
    [(0.5, 0.3, 1, True), (0.5, 0.3, 2, False), (0.85, 0.01, 2, True), (0.95, 0.01, 2, False)],
)
def test_validator_requires_margin_below_max_drop(drop, standard_error, margin, expected, tmp_path):
    checkpoint = SimpleNamespace(
        directory=tmp_path,
        weight_report=SimpleNamespace(coverage=0.5),
        compute_metric_deltas=lambda *_: [SimpleNamespace(drop=drop, standard_error=standard_error)],
    )
    writer = SimpleNamespace(stage_model=lambda *_: checkpoint)
    assert MaxDropValidator(1.0, None, writer, None, margin).accept_model(None) is expected
