import torch
from torch import nn

from astra_fx.calibration.context import Calibration
from astra_fx.compression.candidates import CandidateTable
from astra_fx.compression.frontier import Allocation
from astra_fx.oneshot.solvers.admm import AdmmSolver
from astra_fx.planning.selection import Selection
from tests import models, utils


class FirstTokenClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.Linear(32, 64), nn.Linear(64, 1)

    def forward(self, x):
        return self.head(self.layer(x).tanh()[:, 0])


def create_table(model, batches):
    calibration, selection = Calibration.from_data(model, batches, None), Selection.from_arguments(model, *[None] * 3)
    with calibration.enter_eval_mode():
        return CandidateTable(calibration, calibration.capture_graph(), selection)


def test_hessian_is_that_of_the_rows_that_affect_the_output():
    x = 0.1 * torch.randn(512, 4, 32)
    x[:, 0, 16:], x[:, 1:, :16] = 0, 0
    x[:, 0] += 0.2
    statistics = create_table(FirstTokenClassifier(), list(x.split(128))).statistics["layer.weight"]
    assert utils.compute_relative_error(statistics.gram[0], x[:, 0].T @ x[:, 0] / 512) < 0.06
    assert utils.compute_relative_error(statistics.mean, x[:, 0].mean(0)) < 0.06


@torch.no_grad()
def test_pruned_model_moves_its_error_to_directions_that_the_output_ignores():
    model, x = FirstTokenClassifier(), 0.2 * models.create_correlated_inputs(2048, 32)[:, None]
    table = create_table(model, list(x[:1024].split(256)))
    pruned = table.create_pruned_model(Allocation(0, 0, {"layer.weight": "2:4"}), AdmmSolver())
    output_error = (pruned(x[1024:]) - model(x[1024:])).norm()
    layer_error = (pruned.layer(x[1024:]) - model.layer(x[1024:])).norm()
    isotropic_error = layer_error * model.head.weight.norm() / 64**0.5
    assert output_error < 0.3 * isotropic_error


@torch.no_grad()
def test_width_error_from_few_examples_is_estimated_on_held_out_ones():
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64), nn.Tanh(), nn.Linear(64, 4))
    x = torch.randn(4100, 64)
    table = create_table(model, list(x[:100].split(10)))
    narrowed, _ = table.create_narrowed_model(Allocation(0, 0, widths={"2.weight": 128}))
    expected = float((narrowed(x[100:]) - model(x[100:])).square().sum(1).mean())
    row_count = len(table.gradient_rows["2.weight"].inputs)
    assert 0.5 < table._estimate_width_error(table.sublayers[0], 128) / row_count / expected < 2


def test_pruned_model_does_not_depend_on_the_previous_one():
    model, batches = models.create_model("bert")[0], models.create_batches("bert")
    table, fresh_table = create_table(model, batches), create_table(model, batches)
    patterns, name = dict.fromkeys(table.axes, "4:8"), table.sublayers[0].output_name
    table.create_pruned_model(Allocation(0, 0, patterns, {name: 32}))
    allocation = Allocation(0, 0, patterns, {name: 16})
    assert utils.has_same_state(table.create_pruned_model(allocation), fresh_table.create_pruned_model(allocation))
