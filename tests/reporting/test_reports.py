import pytest
import torch

import astra_fx
from tests import models


def test_report_measures_the_current_weights():
    model = astra_fx.sparsify(models.create_mlp(), steps=40)
    row = astra_fx.report(model)["0.weight"]
    assert (row.phase, row.sparsity, row.certificate) == ("warm-up", 0, None)
    assert row.converged < 0.05
    models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), 40)
    report = astra_fx.report(astra_fx.finalize(model))
    row = report["0.weight"]
    assert (row.sparsity, row.converged) == (0.5, 1)
    assert row.lam > 0
    assert row.certificate["within_kappa"] > 0.9
    assert report.coverage == pytest.approx(1536 / 1664)
    assert "output head" in str(report)
    model[0].weight.data[0] = 1
    assert astra_fx.report(model)["0.weight"].converged == 124 / 128


def test_plot_requires_data_and_labels_each_weight(tmp_path):
    pytest.importorskip("matplotlib")
    model = astra_fx.sparsify(models.create_mlp(), steps=40)
    with pytest.raises(ValueError, match="nothing to plot"):
        astra_fx.report(model).plot(tmp_path / "search.png")
    models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), 40)
    astra_fx.report(astra_fx.finalize(model)).plot(tmp_path / "search.svg")
    assert "0.weight" in (tmp_path / "search.svg").read_text()
