"""Integer arithmetic, on Python integers and on the values of generated code."""

from __future__ import annotations

from typing import Any


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """Return ``dividend / divisor``, rounded up."""
    return (dividend + divisor - 1) // divisor


def round_up(value: Any, multiple: Any) -> Any:
    """Return the smallest multiple of ``multiple`` that is at least ``value``."""
    return ceil_div(value, multiple) * multiple
