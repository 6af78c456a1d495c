"""Every scan of the heap or the call stack in the package. All of them are read-only.

They find objects that no reference leads to: the scheduler of an optimizer, the DDP wrapper of a module, and the
trainer or loader that made the current call.
"""

from __future__ import annotations

import gc
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

InstanceT = TypeVar("InstanceT")


class Caller(NamedTuple):
    """The function that one stack frame executes."""

    module_name: str
    function_name: str


def find_instances(cls: type[InstanceT]) -> Iterator[InstanceT]:
    """Yield each instance of ``cls`` that the garbage collector tracks. The time is linear in the heap size."""
    # isinstance would read __class__, which runs code on proxy objects and raises on dead weak proxies.
    return (instance for instance in gc.get_objects() if cls in type(instance).__mro__)


def is_instance_by_name(value: Any, package: str, class_name: str) -> bool:
    """Return whether ``value`` is an instance of ``class_name`` from a package whose name contains ``package``."""
    return any(cls.__name__ == class_name and package in cls.__module__.split(".")[0] for cls in type(value).__mro__)


def iterate_callers() -> Iterator[Caller]:
    """Yield the functions on the call stack, innermost first, starting with the one that iterates."""
    for frame in _iterate_parent_frames(inspect.currentframe()):
        yield _describe_frame(frame)


def find_calling_instance(package: str, class_name: str, method_name: str) -> Any:
    """Return ``self`` of the innermost call of ``class_name.method_name`` from ``package`` on the stack, or None.

    Reading ``f_locals`` updates the dictionary that ``locals()`` returned in that frame, so it is read only for
    frames that match ``package`` and ``method_name``.
    """
    for frame in _iterate_parent_frames(inspect.currentframe()):
        caller = _describe_frame(frame)
        is_match = caller.function_name == method_name and package in caller.module_name.partition(".")[0]
        if is_match and is_instance_by_name(instance := frame.f_locals.get("self"), package, class_name):
            return instance
    return None


def _iterate_parent_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame := frame and frame.f_back:
        yield frame


def _describe_frame(frame: FrameType) -> Caller:
    return Caller(frame.f_globals.get("__name__", ""), frame.f_code.co_name)
