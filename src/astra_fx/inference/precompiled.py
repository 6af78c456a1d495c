"""A ``forward`` that compiles during an explicit warm-up, and afterward only runs the graphs that it has."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config

from astra_fx.inference.backend import backend
from astra_fx.kernels.packed_tensor import PackedTensor

Inputs = dict[str, Any]
_function_numbers = itertools.count()


class _ModuleSnapshot:
    """Detects a change to a module tree. It replaces dynamo's guards on the tree, which cost ten times as much."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        members = [table for module in modules for table in (module._parameters, module._buffers, module._modules)]
        hooks = [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]
        hooks += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        settings = [vars(model.config)] if hasattr(model, "config") else []
        self.tables: list[Any] = [table for table in (*members, *hooks, *settings) if table]
        self.copies = [dict(table) for table in self.tables]
        self.empty_tables = [table for table in hooks if not table]
        self.dense_parameters = [tensor for tensor in model.parameters() if not isinstance(tensor, PackedTensor)]
        self.addresses = list(map(Tensor.data_ptr, self.dense_parameters))

    def is_current(self) -> bool:
        try:
            if self.tables != self.copies or any(self.empty_tables):  # Identical values are not compared.
                return False
        except RuntimeError:  # A replaced tensor was compared elementwise.
            return False
        return self.addresses == list(map(Tensor.data_ptr, self.dense_parameters))


def _select_guards(guards: list[Any]) -> list[bool]:
    """Keep the guards on the inputs. The global state includes the thread count, on which no graph depends."""
    return [
        not (guard.is_global or guard.name.startswith("module") or guard.guard_type == "GLOBAL_STATE")
        for guard in guards
    ]


def _create_forward_function(module: nn.Module, accepts: Callable[[Inputs], bool]) -> Callable[[Inputs], Any]:
    """Return a function that gives ``NotImplemented`` unless a graph runs in its place.

    It has its own code object, since dynamo stores graphs and observed shapes by code.
    """

    def call_forward(inputs: Inputs) -> Any:
        is_traced = torch.compiler.is_dynamo_compiling() and accepts(inputs)
        return type(module).forward(module, **inputs) if is_traced else NotImplemented

    code = call_forward.__code__.replace(co_name=f"call_forward_{next(_function_numbers)}")
    return types.FunctionType(code, globals(), closure=call_forward.__closure__)


class PrecompiledForward:
    """Replaces ``module.forward``. A call that no graph covers runs eagerly, as does any call to a changed module.

    Args:
        module: A module in eval mode whose parameters need no gradient.
        normalize_inputs: Maps the keyword arguments of a call to equivalent ones, so that fewer graphs are needed.
        mark_dynamic: Marks the dimensions of the normalized inputs that vary between calls.
        accepts: Returns whether a graph may serve the inputs. It is traced, so its comparisons become guards.
    """

    def __init__(
        self,
        module: nn.Module,
        normalize_inputs: Callable[[Inputs], Inputs],
        mark_dynamic: Callable[[Inputs], None],
        accepts: Callable[[Inputs], bool],
    ) -> None:
        self.module, self.normalize_inputs, self.mark_dynamic = module, normalize_inputs, mark_dynamic
        self.eager_forward = types.MethodType(type(module).forward, module)
        functools.update_wrapper(self, self.eager_forward, updated=())  # Callers inspect the signature.
        parameters = inspect.signature(self.eager_forward).parameters.values()
        self.positional_names = [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
        self.function = _create_forward_function(module, accepts)
        self.run_graphs = torch._dynamo.run(self.function)
        self.compile_and_run: Callable[[Inputs], Any] | None = None
        self.snapshot = _ModuleSnapshot(module)

    @contextlib.contextmanager
    def allow_compilation(self) -> Iterator[None]:
        """Inside the context, compile a graph for each call that no graph covers."""
        options: dict[str, Any] = {"guard_filter_fn": _select_guards, "cpp.dynamic_threads": True}
        self.compile_and_run = torch.compile(self.function, backend=backend, fullgraph=True, options=options)
        try:
            # A size of 1, or two equal sizes, must not specialize a graph.
            with shape_config.patch(backed_size_oblivious=True, use_duck_shape=False):  # type: ignore[attr-defined]
                yield
        finally:
            self.compile_and_run = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(self.positional_names, args, strict=False), **kwargs)
        output = NotImplemented
        if len(inputs) == len(args) + len(kwargs) and not self._requires_eager_mode(inputs):
            with torch.inference_mode(False), torch.no_grad():
                inputs = self.normalize_inputs(inputs)
                inputs = {name: _normalize_tensor(inputs[name]) for name in sorted(inputs)}
                output = self.run_graphs(inputs)
                if output is NotImplemented and self.compile_and_run is not None:
                    self.mark_dynamic(inputs)
                    output = self.compile_and_run(inputs)
        return self.eager_forward(*args, **kwargs) if output is NotImplemented else output

    def _requires_eager_mode(self, inputs: Inputs) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._is_any_autocast_enabled():
            return True
        operands = itertools.chain(inputs.values(), self.snapshot.dense_parameters)
        needs_gradient = torch.is_grad_enabled() and any(getattr(item, "requires_grad", False) for item in operands)
        return needs_gradient or self.module.training or not self.snapshot.is_current()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module runs eagerly."""
        return functools.partial, (type(self.module).forward, self.module)


def _normalize_tensor(value: Any) -> Any:
    """Return a fresh contiguous tensor: graphs are guarded on strides, on aliasing and on inference mode."""
    return value.clone(memory_format=torch.contiguous_format) if isinstance(value, Tensor) else value
