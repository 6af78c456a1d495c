"""The ``astra_fx`` operator namespace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("astra_fx", "FRAGMENT")


def define_operator(schema: str, implementation: Callable[..., Any], fake_implementation: Callable[..., Any]) -> Any:
    """Register a functional operator for all devices, and return its default overload."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.flexible_layout,))  # Otherwise inductor copies a value for each reader.
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"astra_fx::{name}", fake_implementation, lib=_library)
    return getattr(torch.ops.astra_fx, name).default
