"""BatchNorm statistics for in-loop calibration, which runs in eval mode while the loop uses batch statistics."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from astra_fx._utils.model_calls import collect_tensors, get_device, isolate_forward, move_to_device
from astra_fx._utils.snapshot import TensorSnapshot
from astra_fx.training.input_recorder import RecordedCall


@contextlib.contextmanager
def use_batch_statistics(model: nn.Module, calls: Sequence[RecordedCall]) -> Iterator[None]:
    """Temporarily set each train-mode BatchNorm's running statistics to its mean batch statistics over ``calls``."""
    buffers: dict[nn.Module, tuple[Tensor, Tensor]] = {
        module: (module.running_mean, module.running_var)
        for module in model.modules()
        if isinstance(module, _BatchNorm) and module.training
        if module.running_mean is not None and module.running_var is not None
    }
    snapshot = TensorSnapshot(buffer for pair in buffers.values() for buffer in pair)
    try:
        if buffers:
            _estimate_statistics(model, calls, buffers)
        yield
    finally:
        snapshot.restore_state()


def _estimate_statistics(
    model: nn.Module, calls: Sequence[RecordedCall], buffers: dict[nn.Module, tuple[Tensor, Tensor]]
) -> None:
    """Fill ``buffers`` in eval mode: in train mode, SyncBatchNorm would run collectives on unequal call counts."""
    statistics: dict[nn.Module, list[Tensor]] = collections.defaultdict(list)

    def write_buffers(module: nn.Module, mean_and_variance: Tensor) -> None:
        for buffer, values in zip(buffers[module], mean_and_variance, strict=True):
            buffer.copy_(values)

    def record_batch(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = next(iter(collect_tensors((args, kwargs)))).float()
        if inputs.numel():
            variance, mean = torch.var_mean(inputs, (0, *range(2, inputs.dim())), correction=0)
            statistics[module].append(torch.stack([mean, variance]))
            write_buffers(module, statistics[module][-1])

    with contextlib.ExitStack() as stack, isolate_forward(model):
        for module in buffers:
            stack.enter_context(module.register_forward_pre_hook(record_batch, with_kwargs=True))
        for path, call in calls:
            args, kwargs = move_to_device(call, get_device(model), copy=True)
            model.get_submodule(path)(*args, **kwargs)
        for module, batches in statistics.items():
            write_buffers(module, torch.stack(batches).mean(0))
