import pytest
import torch
from torch import nn

from astra_fx.passes.capture import capture_graph
from astra_fx.planning.weight_analysis import analyze_weights
from tests import models


class SingleWeightModel(nn.Module):
    def __init__(self, operation, shape):
        super().__init__()
        self.weight, self.operation = nn.Parameter(torch.randn(shape)), operation

    def forward(self, x):
        return self.operation(x, self.weight)


@pytest.mark.parametrize(
    ("operation", "shape", "axis"),
    [
        (lambda x, w: x @ w, (8, 8), 0),
        (lambda x, w: x @ w.T, (8, 8), 1),
        (lambda x, w: x @ w.t().contiguous().t(), (8, 8), 0),
        (lambda x, w: w @ x.T, (8, 8), 1),
        (lambda x, w: x.double() @ w.double().mT, (8, 8), 1),
        (lambda x, w: x @ w.chunk(2)[1].T, (16, 8), 1),
        (lambda x, w: torch.einsum("bi,io->bo", x, w), (8, 8), 0),
        (lambda x, w: torch.einsum("bi,eoi->beo", x, w), (8, 8, 8), 2),
        (lambda x, w: x @ w[3], (8, 8, 8), 1),
        (lambda x, w: torch.bmm(w[torch.arange(4)], x[..., None]), (8, 8, 8), 2),
        (lambda x, w: x @ w + x @ w.T, (8, 8), None),
        (lambda x, w: x + w, (4, 8), None),
    ],
)
def test_analyze_weights_infers_the_reduction_axis_from_the_graph(operation, shape, axis):
    model = SingleWeightModel(operation, shape)
    analysis = analyze_weights(model, capture_graph(model, ((torch.randn(4, 8),), {})))["weight"]
    assert (analysis.axes and analysis.axes.reduce_dim) == axis
    assert analysis.axes or analysis.role


def test_analyze_weights_detects_shared_inputs():
    model, inputs = models.create_model("llama")
    analyses = analyze_weights(model, capture_graph(model, ((), inputs)))
    input_ids = {
        name.split(".")[-2]: analysis.shared_input_id and analysis.shared_input_id.split(".")[-2]
        for name, analysis in analyses.items()
        if "layers.1" in name
    }
    assert input_ids == dict.fromkeys(["q_proj", "k_proj", "v_proj"], "q_proj") | {
        "o_proj": None,
        "gate_proj": "gate_proj",
        "up_proj": "gate_proj",
        "down_proj": None,
    }
