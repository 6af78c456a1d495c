"""Assertions, error metrics and other helpers that several test modules use."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import astra_fx


def has_same_state(first, second):
    first_state, second_state = first.state_dict(), second.state_dict()
    return list(first_state) == list(second_state) and all(
        torch.equal(first_state[key], second_state[key]) for key in first_state
    )


def is_2_4(weight, axis=1):
    """Return whether ``weight`` is 2:4 along ``axis``, without using astra_fx."""
    return bool(((weight.detach().movedim(axis, -1).reshape(-1, 4) != 0).sum(1) <= 2).all())


def prune_by_magnitude_(model, *names):
    """Prune the weights ``names`` of ``model`` to 2:4 in place, without creating a plan."""
    for name in names:
        rows = model.get_parameter(name).data.movedim(1, -1).unflatten(-1, (-1, 4))
        rows.scatter_(-1, rows.abs().topk(2, largest=False).indices, 0.0)
    return model


def compute_output(model, inputs):
    result = model(**inputs)
    return result if isinstance(result, torch.Tensor) else result[0]


def corrupt_random_value(data, generator):
    """Replace one random value in the nested dicts and lists of ``data`` by an invalid one."""

    def iterate_entries(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from iterate_entries(node[key])

    node, key = generator.choice(list(iterate_entries(data)))
    node[key] = generator.choice([None, -1, 0, 3, 10**18, 10**30, 1.5, "x", [], [10**9] * 3, {}])


def compute_squared_error(model, dense, data):
    with torch.no_grad():
        return sum(
            float((compute_output(model, batch) - compute_output(dense, batch)).square().sum()) for batch in data
        )


def get_start_modes(model):
    """Return the start mode of each sparse weight of ``model``."""
    return [row.start for row in astra_fx.report(model).rows if row.pattern]


def run_two_ranks(module, directory):
    """Run ``python -m module DIRECTORY RANK`` as two processes, which connect over gloo on the loopback interface."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command, root = [sys.executable, "-m", module, str(directory)], Path(__file__).parents[1]
    processes = [subprocess.Popen([*command, str(rank)], cwd=root, env=environment) for rank in range(2)]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return directory


def apply_n_m_mask_(weight, pattern):
    """Prune ``weight`` in place to the N:M ``pattern`` along dimension 1, by magnitude."""
    kappa, group_size = map(int, pattern.split(":"))
    groups = weight.data.movedim(1, -1).unflatten(-1, (-1, group_size))
    groups.scatter_(-1, groups.abs().topk(group_size - kappa, largest=False).indices, 0.0)
    return weight


def compute_relative_error(actual, expected):
    """Return ``norm(actual - expected) / norm(expected)``."""
    assert actual.shape == expected.shape
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def assert_output_close(model, x, expected):
    torch.testing.assert_close(model(x), expected)


class OperatorRecorder(TorchDispatchMode):
    """Records the names of the dispatched operators, other than views."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names += [] if func.is_view else [func.overloadpacket.__name__]
        return func(*args, **kwargs or {})
