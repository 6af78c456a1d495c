"""Records the model's training inputs in a bounded buffer in host memory."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from astra_fx._utils.model_calls import CallArgs, collect_tensors
from astra_fx.runtime.sparse_module import ForwardHook, prepend_hook

MAX_BUFFER_BYTES = 256 << 20
MAX_BUFFER_CALLS = 256


class RecordedCall(NamedTuple):
    """The arguments of one call to the submodule at ``path``."""

    path: str
    call: CallArgs


class InputBuffer:
    """The calls that the model receives while ``is_recording`` is set. Copies and pickles start empty."""

    def __init__(self) -> None:
        self.is_recording = True
        self.is_suspended = False
        """Set while calibration runs the model."""
        self.has_new_call = False
        """Whether a training call has occurred since `flush_deferred_calls`."""
        self.deferred_calls: dict[str, tuple[nn.Module, CallArgs]] = {}
        """References to the calls made under ``torch.compile``, where they cannot be copied."""
        self.clear_calls()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def clear_calls(self) -> None:
        """Discard the recorded calls."""
        self.calls: list[RecordedCall] = []
        self.byte_count = 0
        self.step_count = 0
        """The number of optimizer steps that ``calls`` came from."""

    @property
    def is_full(self) -> bool:
        """Whether further calls are dropped. The first call is recorded regardless of its size."""
        return self.byte_count >= MAX_BUFFER_BYTES or len(self.calls) >= MAX_BUFFER_CALLS

    def add_call(self, path: str, module: nn.Module, call: CallArgs) -> None:
        """Record a copy of ``call``, unless the buffer is full or not recording."""
        self.has_new_call = True
        call_bytes = sum(tensor.nbytes for tensor in collect_tensors(call))
        if not self.is_recording or self.is_full:
            return
        self.byte_count += call_bytes
        if self.calls and self.byte_count > MAX_BUFFER_BYTES:
            return
        # An input that cannot be copied must not interrupt training, so its batch is skipped.
        with contextlib.suppress(RuntimeError, TypeError, copy.Error):
            self.calls.append(RecordedCall(path, tree_map(functools.partial(_copy_argument, module), call)))

    def flush_deferred_calls(self) -> bool:
        """Record the deferred calls at an optimizer step. Return whether the model was called since the last step."""
        for path, (module, call) in self.deferred_calls.items():
            self.add_call(path, module, call)
        self.deferred_calls.clear()
        has_new_call, self.has_new_call = self.has_new_call, False
        self.step_count += has_new_call and self.is_recording
        return has_new_call


def _copy_argument(module: nn.Module, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value if callable(value) else copy.deepcopy(value)
    # A float32 model accepts 16-bit inputs under autocast, but calibration runs without autocast.
    is_16_bit = value.is_floating_point() and value.itemsize == 2
    needs_upcast = is_16_bit and next(module.parameters()).dtype == torch.float32
    return value.detach().to("cpu", torch.float32 if needs_upcast else value.dtype, copy=True)


class InputRecorder(ForwardHook):
    """Forward pre-hook that adds a module's training calls to the buffer, unless an ancestor's recorder does."""

    def __init__(
        self, input_buffer: InputBuffer, path: str, parent: InputRecorder | None, *, supports_compile: bool
    ) -> None:
        self.input_buffer, self.path, self.parent = input_buffer, path, parent
        self.supports_compile = supports_compile
        self.was_called = False

    def has_called_ancestor(self) -> bool:
        """Return whether the recorder of an enclosing module has been called."""
        return self.parent is not None and (self.parent.was_called or self.parent.has_called_ancestor())

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            torch.compiler.disable(self._record_call)(module, (args, kwargs))
        elif (
            self.supports_compile
            and torch.is_grad_enabled()
            and self.is_real_call(args)
            and not self.has_called_ancestor()
        ):
            self.was_called = True
            self.input_buffer.deferred_calls[self.path] = (module, (args, kwargs))

    def _record_call(self, module: nn.Module, call: CallArgs) -> None:
        is_ignored = self.input_buffer.is_suspended or self.has_called_ancestor()
        if torch.is_grad_enabled() and not is_ignored and self.is_real_call(call[0]):
            self.was_called = True
            self.input_buffer.add_call(self.path, module, call)


class RecorderTree:
    """The recorders of a model. Lightning and peft call submodules directly, so a root recorder is not sufficient."""

    def __init__(self, model: nn.Module) -> None:
        self.input_buffer = InputBuffer()
        self._leaves = [self._install_recorder(model, "", None, supports_compile=True)]
        if hasattr(model, "training_step"):
            self.install_child_recorders(model, supports_compile=True)

    def _install_recorder(
        self, model: nn.Module, path: str, parent: InputRecorder | None, *, supports_compile: bool
    ) -> InputRecorder:
        recorder = InputRecorder(self.input_buffer, path, parent, supports_compile=supports_compile)
        prepend_hook(model.get_submodule(path), recorder)
        return recorder

    def install_child_recorders(self, model: nn.Module, *, supports_compile: bool = False) -> bool:
        """Add recorders to the children of each module that was never called. Return whether any were added."""
        uncalled = [leaf for leaf in self._leaves if not (leaf.was_called or leaf.has_called_ancestor())]
        self._leaves = [
            self._install_recorder(model, path, parent, supports_compile=supports_compile)
            for parent in uncalled
            for path in _iterate_child_paths(model, parent.path)
        ]
        return bool(self._leaves)


def _iterate_child_paths(model: nn.Module, path: str) -> Iterator[str]:
    """Yield the paths of the children of ``path`` that have parameters, recursing into non-callable containers."""
    for name, child in model.get_submodule(path).named_children():
        child_path = f"{path}.{name}".lstrip(".")
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _iterate_child_paths(model, child_path)
        elif not isinstance(child, torch.jit.ScriptModule) and next(child.parameters(), None) is not None:
            yield child_path
