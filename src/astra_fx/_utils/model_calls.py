"""Calling a user's model on a user's batch without side effects."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

CallArgs = tuple[tuple[Any, ...], dict[str, Any]]
"""``(args, kwargs)``"""
ModuleT = TypeVar("ModuleT", bound=nn.Module)
ProgressCallback = Callable[[int, int], None]
"""Called with the completed count and the total count."""


def to_call_args(example_inputs: Any) -> CallArgs:
    """Convert a tuple of positional inputs, a mapping of keyword inputs, or a single input to ``(args, kwargs)``."""
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return (tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)), {}


def collect_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in ``value``, which may nest tuples, lists and mappings."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def move_to_device(value: Any, device: torch.device, *, copy: bool = False) -> Any:
    """Return the nested ``value`` with its tensors on ``device``. ``copy`` also copies those already there."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=copy), value)


def get_device(model: nn.Module) -> torch.device:
    """Return the device of the first parameter of ``model``."""
    for parameter in model.parameters():
        return parameter.device
    raise ValueError(
        f"model ({type(model).__name__}) has no parameters. If it is quantized, pass the float model and quantize it "
        "afterwards"
    )


@contextlib.contextmanager
def override_config(model: nn.Module, option: str, value: Any) -> Iterator[None]:
    """Temporarily set ``option`` to ``value`` on each transformers config in ``model`` that defines it."""
    configs = [getattr(module, "config", None) for module in model.modules()]
    originals = {id(config): (config, getattr(config, option)) for config in configs if hasattr(config, option)}
    try:
        for config, _ in originals.values():
            setattr(config, option, value)
        yield
    finally:
        for config, original_value in originals.values():
            setattr(config, option, original_value)


@contextlib.contextmanager
def restrict_gradients(model: nn.Module, parameters: Iterable[Tensor]) -> Iterator[None]:
    """Temporarily make only ``parameters`` require gradients, and clear every ``grad`` of ``model``."""
    trainable_ids = set(map(id, parameters))
    originals = [(parameter, parameter.requires_grad, parameter.grad) for parameter in model.parameters()]
    try:
        for parameter, _, _ in originals:
            parameter.requires_grad = id(parameter) in trainable_ids
            parameter.grad = None
        yield
    finally:
        for parameter, requires_grad, gradient in originals:
            parameter.requires_grad = requires_grad
            parameter.grad = gradient


@contextlib.contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put ``model`` in eval mode, and restore each submodule's mode on exit."""
    # Set the flag directly: an overridden train() may have side effects, and that of an exported program raises.
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def isolate_forward(model: nn.Module) -> Iterator[None]:
    """Run ``model`` eagerly in eval mode, without gradients or the attention fast path, on a forked RNG state."""
    devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    was_fastpath_enabled, random_state = torch.backends.mha.get_fastpath_enabled(), random.getstate()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        with (
            use_eval_mode(model),
            torch.no_grad(),
            torch.random.fork_rng(devices),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fastpath_enabled)
        random.setstate(random_state)


def summarize_error(error: BaseException) -> str:
    """Return the type name of ``error`` and the first line of its message, for quoting in another message."""
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
