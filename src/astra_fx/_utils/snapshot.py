"""Snapshots of tensors and models, for rolling back in-place changes."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn


class TensorSnapshot:
    """A copy of the values of ``tensors``, on ``device`` or, if that is None, on each tensor's device."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device | str | None = None) -> None:
        self._copies = [(tensor, tensor.detach().to(device, copy=True)) for tensor in tensors]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each tensor with its copy."""
        return iter(self._copies)

    def restore_state(self) -> None:
        """Write the copied values back, in place."""
        for tensor, values in self._copies:
            tensor.detach().copy_(values)

    @contextlib.contextmanager
    def restore_on_error(self) -> Iterator[None]:
        """Call `restore_state` if the body raises or is interrupted."""
        try:
            yield
        except BaseException:
            self.restore_state()
            raise


class ModelSnapshot:
    """The class, attributes and tensors of each submodule of ``model``.

    Buffer values are copied to host memory, and so are parameter values if ``parameter_values`` is set.
    """

    def __init__(self, model: nn.Module, *, parameter_values: bool = True) -> None:
        self._modules = [(module, type(module), dict(vars(module))) for module in model.modules()]
        attributes = (value for _, _, state in self._modules for value in state.values())
        self._containers = [(value, copy.copy(value)) for value in attributes if isinstance(value, dict | set)]
        self._tensors = []
        for tensor in (*model.parameters(), *model.buffers()):
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta:
                is_copied = parameter_values or not isinstance(tensor, nn.Parameter)
                values = tensor.detach().to("cpu", copy=True) if is_copied else None
                self._tensors.append((tensor, tensor.data, tensor.requires_grad, values))

    def restore_state(self) -> None:
        """Restore in place, so that optimizers and hook handles stay valid."""
        for module, module_class, state in self._modules:
            module.__class__ = module_class
            vars(module).clear()
            vars(module).update(state)
        for container, contents in self._containers:
            container.clear()
            container.update(contents)
        for tensor, data, requires_grad, values in self._tensors:
            tensor.data = data
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
            if values is not None and not values.equal(data.cpu()):
                tensor.detach().copy_(values)


@contextlib.contextmanager
def discard_changes(model: nn.Module) -> Iterator[None]:
    """Roll back the body's changes to ``model``, such as packing, quantizing or casting it."""
    snapshot = ModelSnapshot(model)
    try:
        yield
    finally:
        snapshot.restore_state()
