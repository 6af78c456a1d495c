import pytest
import torch
import torch.nn.functional as F
from torch import nn

from astra_fx.compression.frontier import Allocation
from tests import models, utils
from tests.compression.test_candidates import create_table

BATCHES = list(torch.randn(512, 6, 32, generator=torch.Generator().manual_seed(0)).split(128))


class Attention(nn.Module):
    def __init__(self, head_shape=(-1, 16), head_bias=None, returns_values=False):
        super().__init__()
        self.head_shape, self.head_bias, self.returns_values = head_shape, head_bias, returns_values
        self.key, self.value, self.query = nn.Linear(32, 64, bias=False), nn.Linear(32, 64), nn.Linear(32, 64)
        self.output, self.head = nn.Linear(64, 32), nn.Linear(32, 4)

    def forward(self, x):
        projections = [layer(x) for layer in (self.query, self.key, self.value)]
        heads = [projection.unflatten(2, self.head_shape).transpose(1, 2) for projection in projections]
        y = self.output(F.scaled_dot_product_attention(*heads, self.head_bias).transpose(1, 2).flatten(2))
        return self.head(y + x + (projections[2][..., :32] if self.returns_values else 0))


@torch.no_grad()
def test_narrowing_removes_the_head_without_effect():
    model = Attention()
    model.output.weight[:, 16:32] = 0
    table = create_table(model, BATCHES)
    assert [sublayer.list_widths() for sublayer in table.sublayers] == [[64, 48, 32, 16]]
    narrowed, _ = table.create_narrowed_model(Allocation(0, 0, widths={"output.weight": 48}))
    assert narrowed.query.bias.equal(torch.cat([model.query.bias[:16], model.query.bias[32:]]))
    assert utils.compute_relative_error(narrowed(BATCHES[0]), model(BATCHES[0])) < 0.01


def test_candidates_count_the_time_of_the_removed_heads(fixed_timings):
    [candidates] = create_table(Attention(), BATCHES).measure_candidates(None, is_int8=False)
    seconds = {
        candidate.widths.get("output.weight"): candidate.seconds for candidate in candidates if not candidate.patterns
    }
    assert seconds[None] == 4 * 32 * 64 * 128 * 6 + 1000 == 2 * seconds[32]


@pytest.mark.parametrize(
    "options",
    [{"head_shape": (4, -1)}, {"head_shape": (4, 16)}, {"head_bias": torch.ones(4, 6, 6)}, {"returns_values": True}],
)
def test_attention_that_depends_on_its_head_count_is_not_narrowed(options):
    assert not create_table(Attention(**options), BATCHES).sublayers


@pytest.mark.parametrize(("name", "expected_count"), [("bert", 2), ("vit", 2), ("llama", 0), ("gpt2", 0), ("t5", 0)])
def test_attention_blocks_of_transformers_models(name, expected_count):
    sublayers = create_table(models.create_model(name)[0], models.create_batches(name)).sublayers
    assert sum(bool(sublayer.attention) for sublayer in sublayers) == expected_count
