"""The base class of the trainer callbacks, and the controller interface that they use."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from astra_fx.runtime.search import Search


class Controller(Protocol):
    """The part of `SparseTrainingController` that the framework integrations use."""

    @property
    def searches(self) -> list[Search]: ...

    def is_sparse(self) -> bool: ...

    def warn_if_dense(self) -> None: ...


class FrameworkCallback:
    """A trainer callback that serves the controllers of all sparse models under that trainer."""

    def __init__(self) -> None:
        self.controllers: weakref.WeakSet[Any] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_callback, (type(self).__bases__,)

    @classmethod
    def register_controller(cls, callbacks: list[Any], base_class: type, controller: Controller) -> None:
        """Add ``controller`` to the instance in ``callbacks``. If there is none, prepend a new ``base_class``."""
        if not any(isinstance(callback, cls) for callback in callbacks):
            callbacks.insert(0, _create_callback((cls, base_class)))
        next(callback for callback in callbacks if isinstance(callback, cls)).controllers.add(controller)

    def get_active_controllers(self) -> list[Controller]:
        """Return the controllers whose models have not been finalized."""
        return [controller for controller in self.controllers if not controller.done]

    def is_sparse(self) -> bool:
        """Return whether a checkpoint saved now would be sparse."""
        return all(controller.is_sparse() for controller in self.get_active_controllers())

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Warn about dense weights. Both transformers and Lightning call this hook."""
        for controller in self.get_active_controllers():
            controller.warn_if_dense()


def _create_callback(bases: tuple[type, ...]) -> Any:
    return type("AstraCallback", bases, {})()
