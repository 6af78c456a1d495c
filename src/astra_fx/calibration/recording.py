"""Recording of the module calls that a user's ``forward`` makes, so that each is a separate calibration sample."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from astra_fx._utils.model_calls import CallArgs, collect_tensors, get_device, move_to_device
from astra_fx.calibration.batches import bind_mask_arguments, has_padding
from astra_fx.model.architectures import is_kv_cache

_REPLAY_TOLERANCE = 0.03
"""Relative error of a replayed output. It allows for a ``forward`` that runs the model under autocast."""


class CallTarget(NamedTuple):
    """A module's path. With ``takes_mapping``, the keyword arguments are passed as one positional mapping."""

    path: str
    takes_mapping: bool


class RecordedCall(NamedTuple):
    """An outermost module call, with its tensors in host memory."""

    target: CallTarget
    call: CallArgs


def replay_calls(model: nn.Module, *calls: RecordedCall) -> list[Any]:
    """Run each of ``calls`` on its submodule of ``model``, and return the outputs."""
    return [
        model.get_submodule(path)(dict(kwargs)) if takes_mapping else model.get_submodule(path)(*args, **kwargs)
        for (path, takes_mapping), (args, kwargs) in calls
    ]


class CallRecorder(TorchFunctionMode):
    """Records the outermost calls of the model's modules, and detects parameter use outside of them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.calls: list[tuple[int, RecordedCall]] = []
        """Pairs of a batch index and a recorded call."""
        self.covering_calls: list[RecordedCall] = []
        """The calls of the first batch that reach a module that no earlier call reached."""
        self.is_replayable = True
        self.padded_batch_index: int | None = None
        """Index of the last batch with padding in one of its calls."""
        self._parameter_ids = {id(parameter) for parameter in model.parameters() if parameter.dim()}
        self._visited_paths: set[str] = set()
        self._first_outputs: list[list[Tensor]] = []
        self._random_states: list[Callable[[], None]] = []
        self._batch_index = self._depth = self._covered_count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not self._depth and isinstance(result, Tensor):
            self.is_replayable &= self._parameter_ids.isdisjoint(map(id, collect_tensors((args, kwargs))))
        return result

    @contextlib.contextmanager
    def record_batch(self, batch_index: int) -> Iterator[None]:
        """Record the module calls made inside the context under ``batch_index``."""
        self._batch_index = batch_index
        with contextlib.ExitStack() as hooks, self:
            for path, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter: Callable[..., None] = functools.partial(self._enter_module, path)
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._exit_module, always_call=True))
            yield

    def _enter_module(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth += 1
        self._visited_paths.add(path)
        if self._depth > 1:
            return
        takes_mapping = len(args) == 1 and not kwargs and isinstance(args[0], Mapping) and "attention_mask" in args[0]
        call = ((), dict(args[0])) if takes_mapping else bind_mask_arguments(module, (args, kwargs))
        if has_padding(call):
            self.padded_batch_index = self._batch_index
        if self._batch_index == 0:
            self._random_states.append(_save_random_state(get_device(self.model)))
        self.is_replayable &= not any(map(is_kv_cache, tree_leaves(call)))
        if self.is_replayable:
            self.calls.append((self._batch_index, RecordedCall(CallTarget(path, takes_mapping), _copy_to_host(call))))

    def _exit_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._depth == 1 and self._batch_index == 0 and self.is_replayable:
            self._first_outputs.append(_copy_to_host(collect_tensors(output)))
            if len(self._visited_paths) > self._covered_count:
                self.covering_calls.append(self.calls[-1][1])
                self._covered_count = len(self._visited_paths)
        self._depth -= 1

    def verify_replay(self) -> bool:
        """Return whether the first batch's calls reproduce their outputs without ``forward``, which may set state."""
        if not (self.is_replayable and self.covering_calls):
            return False
        for index, expected in enumerate(self._first_outputs):
            _, recorded = self.calls[index]
            self._random_states[index]()
            try:
                actual = collect_tensors(
                    replay_calls(self.model, move_to_device(recorded, get_device(self.model), copy=True))
                )
            except Exception:  # The call depends on a context that only `forward` provides.
                return False
            if len(actual) != len(expected) or not all(map(_is_close, actual, expected)):
                return False
        return True


def _save_random_state(device: torch.device) -> Callable[[], None]:
    """Return a function that restores the current state of the random generator of ``device``."""
    if device.type == "cuda":
        return functools.partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
    return functools.partial(torch.set_rng_state, torch.get_rng_state())


def _copy_to_host(value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not expected.is_floating_point():
        return actual.shape == expected.shape
    actual, expected = (tensor.cpu().float().nan_to_num(0.0, 0.0, 0.0) for tensor in (actual, expected))
    return bool((actual - expected).norm() <= _REPLAY_TOLERANCE * expected.norm())
