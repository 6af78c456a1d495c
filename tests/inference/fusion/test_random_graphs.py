"""A differential test: seeded random programs with views and in-place operators, fused and eager."""

import functools
import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, make_boxed_func
from torch import nn

import astra_fx
from astra_fx.inference.backend import optimize_graph
from tests import utils
from tests.inference.fusion.harness import list_programs, requires_cpu_kernels

pytestmark = requires_cpu_kernels

SHAPE = 2, 8, 8, 8
"""Equal sizes let every operator read every value, and let a wrong dimension go unnoticed by shape checks."""
LAYER_OPERATIONS = [
    lambda layers, a, b: layers[0](a),
    lambda layers, a, b: layers[1](a),
    lambda layers, a, b: layers[2](a),
    lambda layers, a, b: layers[0](a.flatten(1, 2)).view(SHAPE),
]
OPERATIONS = [
    *LAYER_OPERATIONS * 3,
    lambda layers, a, b: a + b,
    lambda layers, a, b: b + a,
    lambda layers, a, b: a * b.tanh(),
    lambda layers, a, b: a * layers[0].bias,
    lambda layers, a, b: a + layers[1].bias[:, None, None],
    lambda layers, a, b: a * 0.5,
    lambda layers, a, b: a.relu(),
    lambda layers, a, b: F.gelu(a),
    lambda layers, a, b: F.silu(a, inplace=True),
    lambda layers, a, b: F.layer_norm(a, (8,), layers[0].bias, eps=0.1),
    lambda layers, a, b: F.batch_norm(a.contiguous(), layers[0].bias, layers[1].bias.exp(), layers[2].bias),
    lambda layers, a, b: F.scaled_dot_product_attention(a.contiguous(), b.contiguous(), a.contiguous()),
    lambda layers, a, b: F.dropout(a, training=False),
    lambda layers, a, b: a.clone(),
    lambda layers, a, b: a.contiguous(),
    lambda layers, a, b: a.contiguous(memory_format=torch.channels_last),
    lambda layers, a, b: a.transpose(1, 2),
    lambda layers, a, b: a.permute(0, 2, 3, 1),
    lambda layers, a, b: a.reshape(16, 64).view(SHAPE),
    lambda layers, a, b: a.add_(b.clone()),
    lambda layers, a, b: (a[:, 2:5].mul_(2), a)[1],
    lambda layers, a, b: (a.ravel()[::3].zero_(), a)[1],
]


class Layer(NamedTuple):
    """A packed layer whose tensors are arguments of the traced function."""

    descriptor: object
    data: torch.Tensor
    bias: torch.Tensor

    def __call__(self, x):
        return self.descriptor.apply_layer(x, self.data, self.bias)


@functools.cache
def create_modules():
    torch.manual_seed(0)
    modules = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8), nn.Conv2d(8, 8, 3, padding=1)])
    utils.prune_by_magnitude_(modules, "0.weight", "1.weight", "2.weight")
    return astra_fx.accelerate(modules.requires_grad_(False), force=True)


def run_random_program(seed, x, tensors):
    generator = random.Random(seed)
    layers = [Layer(module.descriptor, *pair) for module, pair in zip(create_modules(), tensors, strict=True)]
    values = [x, generator.choice(LAYER_OPERATIONS)(layers, x, x)]
    for _ in range(12):
        first = values[-1] if generator.random() < 0.7 else generator.choice(values)
        values.append(generator.choice(OPERATIONS)(layers, first, generator.choice(values)))
    return layers[1](values[-2]), values[-1], generator.choice(values)


@pytest.mark.parametrize("seed", range(30))
@torch.no_grad()
def test_fused_graph_matches_eager(seed):
    graphs = []

    def compile_graph(graph_module, _):
        optimize_graph(graph_module)
        graphs.append(graph_module.graph)
        return make_boxed_func(graph_module)

    tensors = [(module.weight.packed_data, module.bias) for module in create_modules()]
    program, x = functools.partial(run_random_program, seed), torch.randn(SHAPE)
    actual_input, expected_input = x.clone(), x.clone()
    actual = aot_function(program, compile_graph, keep_inference_input_mutations=True)(actual_input, tensors)
    expected = program(expected_input, tensors)
    torch.testing.assert_close(
        (actual, actual_input), (expected, expected_input), atol=1e-4, rtol=1e-4, check_stride=True
    )
    assert list_programs(graphs[0])
