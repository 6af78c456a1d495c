"""Solver selection, and `prune_layer` for a single matrix."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from astra_fx.oneshot.solvers import baselines
from astra_fx.oneshot.solvers.admm import AdmmSolver
from astra_fx.oneshot.solvers.problem import Problem
from astra_fx.sparsity.counting import is_finite
from astra_fx.sparsity.layouts import Axes, Layout
from astra_fx.sparsity.patterns import Pattern
from astra_fx.sparsity.sparsekit_specs import to_keep_spec

Solver = Callable[[Problem], Tensor]
BASELINES: dict[str, Callable[..., Tensor]] = {
    "magnitude": baselines.solve_magnitude,
    "wanda": baselines.solve_wanda,
    "sparsegpt": baselines.solve_sparsegpt,
    "obs": baselines.solve_obs,
}


def create_solver(method: str, options: dict[str, Any]) -> Solver:
    """Return the solver for ``method``. ``options`` are the fields of `AdmmSolver`, or a baseline's keywords."""
    if method != "astra" and method not in BASELINES:
        raise ValueError(f"unknown method {method!r}: expected one of astra, {', '.join(BASELINES)}")
    valid_options = inspect.signature(BASELINES.get(method, AdmmSolver)).parameters.keys() - {"problem"}
    if unknown_options := options.keys() - valid_options:
        raise TypeError(f"method={method!r} has no option {min(unknown_options)!r}")
    return AdmmSolver(**options) if method == "astra" else functools.partial(BASELINES[method], **options)


@torch.no_grad()
def prune_layer(
    weight: Tensor,
    hessian: Tensor,
    pattern: Any = "2:4",
    *,
    method: str = "astra",
    target: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Return a sparse matrix that approximates the outputs of ``weight``. The arguments are not modified.

    Args:
        weight: The dense matrix, as ``[out, in]``.
        hessian: ``X.T @ X / n``, for ``n`` rows ``X`` of input.
        pattern: A name such as ``"2:4"``, a `Pattern` or a sparsekit spec.
        method: As for `prune`.
        target: ``Y.T @ X / n``, to fit the outputs ``Y`` instead of the dense weight's. Only for ``"astra"``.
        options: ``iterations``, ``conditioner``, ``products`` and ``refit_steps`` for ``"astra"``, and
            ``damping`` for ``"sparsegpt"``.

    Returns:
        A new tensor, with the weight's shape and dtype.

    Raises:
        ValueError: If the shapes disagree, the pattern does not fit, a value is not finite, or the Hessian is
            not positive semi-definite.
        TypeError: If the method has no such option.

    Example:
        >>> import torch, astra_fx
        >>> x = torch.randn(100, 8)
        >>> int(astra_fx.prune_layer(torch.randn(4, 8), x.T @ x / 100).count_nonzero())
        16
    """
    # Extra iterations remove the last 1% of a single layer's error, which is negligible in a whole model.
    solve = create_solver(method, {"iterations": 64, **options} if method == "astra" else options)
    if weight.dim() != 2 or hessian.shape != (weight.shape[1],) * 2 or not weight.is_floating_point():
        raise ValueError(
            f"expected a floating-point [out, in] weight and an [in, in] hessian, got weight.dtype={weight.dtype}, "
            f"weight.shape={list(weight.shape)}, hessian.shape={list(hessian.shape)}"
        )
    if target is not None and (target.shape != weight.shape or method != "astra"):
        raise ValueError(
            f"target: expected shape {list(weight.shape)} and method='astra', "
            f"got shape {list(target.shape)} and method={method!r}"
        )
    for name, tensor in (("weight", weight), ("hessian", hessian), ("target", target)):
        if tensor is not None and not is_finite(tensor):
            raise ValueError(f"{name} holds a NaN or an infinity: expected finite values")
    axes = Axes(tuple(weight.shape), 1)
    dense, hessian = weight.float()[None], hessian.to(weight.device, torch.float32)[None]
    with torch.autocast(weight.device.type, enabled=False):
        cross = None if target is None else target.to(dense) - dense @ hessian
        return to_dtype(solve(Problem(dense, hessian, axes, _resolve_layout(pattern, axes), cross))[0], weight.dtype)


def to_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``tensor`` as a contiguous tensor of ``dtype``, clamped so that the cast cannot overflow."""
    max_value = min(torch.finfo(dtype).max, torch.finfo(tensor.dtype).max)
    return tensor.clamp(-max_value, max_value).to(dtype).contiguous()


def _resolve_layout(pattern: Any, axes: Axes) -> Layout:
    spec = to_keep_spec(pattern)
    if spec is None:
        return Pattern.parse(pattern).to_layout(axes)
    (_, layout), *other_layouts = spec.to_layouts("")
    if other_layouts or layout.shape != axes.shape:
        raise ValueError(
            f"pattern: expected a spec for one weight of shape {list(axes.shape)}, "
            f"got {1 + len(other_layouts)} weights, the first of shape {list(layout.shape)}"
        )
    return layout
