import copy

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import astra_fx
from tests import models


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 8, 2, stride=2)
        self.fc = nn.Linear(16, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        x = F.conv1d(x.view(-1, 4, 4), self.conv.weight, self.conv.bias, stride=2).flatten(1).tanh()
        return self.head(F.linear(x, self.fc.weight, self.fc.bias).tanh())


@pytest.mark.parametrize(
    "trace", [fx.symbolic_trace, lambda model: torch.export.export(model, (models.create_batch()[0],)).module()]
)
def test_sparsify_converts_functional_nodes_to_sparse_modules(trace):
    model, x = trace(Functional()), models.create_batch()[0]
    keys, weight, expected = set(model.state_dict()), model.fc.weight, model(x)
    astra_fx.sparsify(model, steps=30)(x)
    called_types = {
        type(model.get_submodule(node.target)).__name__ for node in model.graph.find_nodes(op="call_module")
    }
    assert {"SparseConv1d", "SparseLinear"} <= called_types
    assert set(model.state_dict()) == keys
    assert model.fc.weight is weight
    assert model(x).equal(expected)
    for network in (copy.deepcopy(model), model):
        models.train_mlp(network, torch.optim.Adam(network.parameters(), 1e-2), 30)
        assert set(astra_fx.verify(astra_fx.finalize(network)).sparse) == {"conv.weight", "fc.weight"}
