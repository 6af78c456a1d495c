"""Compiles with the fusion passes and without inductor, and records the resulting graphs."""

import copy

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config as inductor_config

import astra_fx
from astra_fx.inference.backend import optimize_graph
from astra_fx.kernels.cpu import executor, isa
from astra_fx.kernels.cpu.executor import run_cpu_program
from astra_fx.kernels.cpu.program import parse_program
from tests import models, utils

requires_cpu_kernels = pytest.mark.skipif(not isa.get_host_isa(), reason="the kernel cannot serve this CPU")


@pytest.fixture
def programs(monkeypatch):
    """The programs that compiled graphs run."""
    recorded = []

    def record_program(text):
        if torch._guards.TracingContext.try_get() is None:
            recorded.append(parse_program(text))
        return parse_program(text)

    monkeypatch.setattr(executor, "parse_program", record_program)
    return recorded


@pytest.fixture
def without_compiler():
    """Make the ``astra`` backend skip inductor, which takes 10 s per graph."""
    with inductor_config.patch({"cpp.cxx": ("missing-compiler",)}):
        yield


class RecordingBackend:
    def __init__(self):
        self.graphs = []

    def __call__(self, module, inputs):
        def compile_graph(graph_module, _):
            optimize_graph(graph_module)
            self.graphs.append(graph_module.graph)
            return make_boxed_func(graph_module)

        return aot_autograd(fw_compiler=compile_graph, keep_inference_input_mutations=True)(module, inputs)

    def compile(self, function):
        torch.compiler.reset()
        return torch.compile(function, backend=self, fullgraph=True)


def list_operators(graph):
    return [node.target.overloadpacket.__name__ for node in graph.nodes if hasattr(node.target, "overloadpacket")]


def list_programs(graph):
    """Return the stages of each native call."""
    nodes = [node for node in graph.nodes if node.target is run_cpu_program]
    return [[stage for stage, _ in parse_program(node.args[1]).instructions] for node in nodes]


def describe_programs(graph):
    """Describe a matmul by its weight count, and another stage by its name."""
    return [
        [len(stage.activations) if stage.name == "matmul" else stage.name for stage in stages]
        for stages in list_programs(graph)
    ]


def create_mlps():
    """Return a dense MLP, its accelerated copy, and an input."""
    dense = utils.prune_by_magnitude_(models.create_mlp(), "0.weight", "2.weight")
    return dense, astra_fx.accelerate(copy.deepcopy(dense), force=True), models.create_batch()[0]
