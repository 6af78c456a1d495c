"""Benchmarks a layer on each candidate kernel against its dense matmul."""

from __future__ import annotations

import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from astra_fx._utils.model_calls import get_device, isolate_forward, move_to_device, to_call_args
from astra_fx._utils.timing import capture_cuda_graph, measure_seconds
from astra_fx.kernels.base import Kernel
from astra_fx.kernels.packed_module import PackedModule, copy_module_shallowly
from astra_fx.kernels.packed_tensor import PackedTensor
from astra_fx.kernels.problem import GemmProblem
from astra_fx.model.rotated import Rotated

MIN_SPEEDUP = 1.05
"""A kernel has to measure this much faster, so that timing noise does not select it."""
_MAX_TIMED_BYTES = 128 << 20
"""Layers of one shape are timed in turn, up to this total size, so that the cache helps no more than in the model."""
_MIN_ROUND_SECONDS, _MAX_ROUND_SECONDS = 1e-3, 1e-2
"""A longer matmul is compute-bound, so the cache does not matter."""
_ROUND_COUNT = 7
_ELIMINATION_RATIO = 1.2
"""After three rounds, a candidate that is this many times slower than the best is dropped."""


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """The layout of a layer's input."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    def create_tensor(self, device: torch.device) -> Tensor:
        """Return a tensor with this layout, filled with 0.5."""
        x = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)
        x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,)).fill_(0.5)
        return x


def record_input_specs(model: nn.Module, example_inputs: Any, layers: dict[str, nn.Module]) -> dict[str, TensorSpec]:
    """Return the input of each layer's first call."""
    input_specs: dict[str, TensorSpec] = {}

    def record_input(name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            input_specs.setdefault(name, TensorSpec(tuple(args[0].shape), args[0].stride(), args[0].dtype))

    handles = [layer.register_forward_pre_hook(functools.partial(record_input, name)) for name, layer in layers.items()]
    try:
        args, kwargs = move_to_device(to_call_args(example_inputs), get_device(model), copy=True)
        with isolate_forward(model):
            model(*args, **kwargs)
    finally:
        for handle in handles:
            handle.remove()
    return input_specs


def create_synthetic_inputs(problem: GemmProblem, dtype: torch.dtype) -> list[TensorSpec]:
    """Return inputs for a pointwise layer: few tokens, as in generation, and many."""
    shapes = [(token_count, problem.in_features, *[1] * len(problem.stride)) for token_count in (16, 2048)]
    return [TensorSpec(shape, torch.empty(shape, device="meta").stride(), dtype) for shape in shapes]


def measure_speedups(
    modules: list[nn.Module], kernels: list[type[Kernel]], problems: list[GemmProblem], input_spec: TensorSpec
) -> list[float]:
    """Return the dense time over each kernel's. On CUDA it is the worse of eager calls and a replayed graph."""
    eager = _measure_in_rounds(modules, kernels, problems, input_spec, use_cuda_graph=False)
    if not modules[0].get_parameter("weight").is_cuda:
        return eager
    try:
        return list(map(min, eager, _measure_in_rounds(modules, kernels, problems, input_spec, use_cuda_graph=True)))
    except RuntimeError:  # A layer that cannot be captured is not served from a graph either.
        return eager


def _measure_in_rounds(
    modules: list[nn.Module],
    kernels: list[type[Kernel]],
    problems: list[GemmProblem],
    input_spec: TensorSpec,
    *,
    use_cuda_graph: bool,
) -> list[float]:
    """Return the speedups from the medians of alternating rounds."""
    weight = modules[0].get_parameter("weight")
    x = input_spec.create_tensor(weight.device)
    if problems[0].qparams and len(problems[0].stride) == 2 and x.dim() == 4:
        # The backend runs it channels-last. Two transposes would outweigh a single layer's matmul.
        x = x.contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def run_layers(layers: list[nn.Module]) -> None:
        for layer in layers:
            layer.forward(x)

    layer_seconds = min(measure_seconds(functools.partial(run_layers, modules[:1]), x.device) for _ in range(2))
    dense_layers = modules[: max(1, min(_MAX_TIMED_BYTES // weight.nbytes, int(_MAX_ROUND_SECONDS / layer_seconds)))]
    candidates = [dense_layers]
    for kernel in kernels:
        candidates.append([copy_module_shallowly(module) for module in dense_layers])
        for module, problem in zip(candidates[-1], problems, strict=False):
            PackedModule.install_weight(
                [module], PackedTensor.from_dense(module.get_parameter("weight"), kernel, problem)
            )
    for layers in candidates:
        run_layers(layers)
    repeat_count = max(1, min(200, int(_MIN_ROUND_SECONDS / layer_seconds / len(dense_layers))))
    runs: list[Callable[[], None]] = [functools.partial(run_layers, layers * repeat_count) for layers in candidates]
    runs = [capture_cuda_graph(run, x.device) for run in runs] if use_cuda_graph else runs
    times: list[list[float]] = [[] for _ in candidates]
    remaining = list(range(len(candidates)))
    for round_number in range(1, _ROUND_COUNT + 1):
        for index in remaining:
            times[index].append(measure_seconds(runs[index], x.device))
        best_time = min(statistics.median(times[index]) for index in remaining)
        remaining = [
            index for index in remaining if round_number < 3 or min(times[index]) < _ELIMINATION_RATIO * best_time
        ]
        if len(remaining) == 1:
            break
    dense_time, *kernel_times = map(statistics.median, times)
    return [dense_time / kernel_time for kernel_time in kernel_times]


@torch.no_grad()
def measure_rotation_overhead(siblings: list[Rotated], input_spec: TensorSpec) -> float:
    """Return the time of the transform that ``siblings`` share, divided by the time of their cores."""
    x = input_spec.create_tensor(siblings[0].transform.device)
    layers = [siblings[0], *(layer.core for layer in siblings)]
    rounds = [
        [measure_seconds(functools.partial(layer.forward, x), x.device) for layer in layers]
        for _ in range(_ROUND_COUNT)
    ]
    rotated_time, *core_times = map(statistics.median, zip(*rounds, strict=True))
    return max(0.0, rotated_time - core_times[0]) / sum(core_times)
