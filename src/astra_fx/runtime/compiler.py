"""Compilation of the step's functions with inductor, once for all shapes.

The functions are traced with symbolic sizes and passed directly to inductor. ``torch.compile`` would check guards
on every call, which costs more than a small layer's step, and would count against the recompile limit.
"""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from astra_fx._utils.model_calls import summarize_error
from astra_fx.runtime import multi_tensor

Function = Callable[..., Any]
Signature = tuple[tuple[torch.dtype, tuple[int | str, ...]] | None, ...]

_kernels: dict[tuple[Any, ...], Function] = {}
_unsupported_device_types: set[str] = set()
_EXAMPLE_SIZES = {"n": 1_000_003, "outer": 4099, "size": 1031, "inner": 521, "block": 37}
_LANES = {"cuda": 16}
"""Triton vectorizes loads only for sizes known to be multiples of 16, so flat tensors are viewed as ``[n, 16]``."""
_TILE_DIMS = ("outer", "size", "inner", "block")


@functools.lru_cache(maxsize=64)
def get_scalar_tensor(device: torch.device, values: tuple[float, ...]) -> Tensor:
    """Return ``values`` as a float32 tensor on ``device``. The tensor is cached and shared between layers."""
    return torch.tensor(values, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


def run_pointwise(function: Function, *tensors: Tensor | None, scalars: Tensor, compiled: bool) -> Tensor:
    """Return ``function(*tensors, scalars)`` for an elementwise ``function`` and ``tensors`` of equal shape."""
    flat = [None if tensor is None else tensor.reshape(-1).contiguous() for tensor in tensors]
    assert tensors[0] is not None
    return _run_function(function, flat, scalars, compiled).view(tensors[0].shape)


def update_in_place(function: Function, target: Tensor, other: Tensor, scalars: Tensor, compiled: bool) -> None:
    """Overwrite ``target`` with the elementwise ``function(target, other, scalars)``."""
    if not target.is_contiguous():
        order = target.dim_order()
        target, other = target.permute(order), other.permute(order)
        if not target.is_contiguous():
            target.copy_(function(target, other, scalars))
            return
    _run_function(
        _make_in_place(function), [target.view(-1), other.contiguous().view(-1)], scalars, compiled, in_place=True
    )


def update_rows(function: Function, target: Tensor, other: Tensor, scalars: Tensor, compiled: bool) -> None:
    """`update_in_place` for contiguous matrices with equal row counts. Each column count compiles one kernel."""
    _run_function(_make_in_place(function), [target, other], scalars, compiled, in_place=True)


def run_tiled(
    function: Function, *tensors: Tensor | None, scalars: Tensor, compiled: bool, unrolled: bool, **static_kwargs: Any
) -> Any:
    """Return ``function(*tensors, scalars, **static_kwargs)`` for tiles. ``unrolled`` makes the scope size static."""
    contiguous_tensors = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    return _run_function(function, contiguous_tensors, scalars, compiled, unrolled, **static_kwargs)


@functools.cache
def _make_in_place(function: Function) -> Function:
    def overwrite_target(target: Tensor, *others: Tensor) -> None:
        target.copy_(function(target, *others))

    return overwrite_target


def _run_function(
    function: Function,
    tensors: list[Tensor | None],
    scalars: Tensor,
    compiled: bool,
    unrolled: bool = False,
    in_place: bool = False,
    **static_kwargs: Any,
) -> Any:
    def launch_batch(*batched_tensors: Tensor | None) -> Any:
        return _launch_kernel(function, batched_tensors, scalars, compiled, unrolled, static_kwargs)

    key = (function, id(scalars), compiled, unrolled, *static_kwargs.values())
    return multi_tensor.batch_call(key, launch_batch, tensors, in_place=in_place)


def _launch_kernel(
    function: Function,
    tensors: multi_tensor.Tensors,
    scalars: Tensor,
    compiled: bool,
    unrolled: bool,
    static_kwargs: dict[str, Any],
) -> Any:
    first_tensor = tensors[0]
    assert first_tensor is not None
    # Kernels assume that a symbolic size is at least 2, and may index with 32 bits.
    if not (compiled and 1 < first_tensor.numel() < 2**31):
        return function(*tensors, scalars, **static_kwargs)
    lanes = _LANES.get(first_tensor.device.type, 0)
    is_viewed_as_rows = first_tensor.dim() == 1 and 0 < lanes < len(first_tensor) and len(first_tensor) % lanes == 0
    if is_viewed_as_rows:
        tensors = [None if tensor is None else tensor.view(-1, lanes) for tensor in tensors]
    signature = tuple(
        [None if tensor is None else (tensor.dtype, _get_symbolic_dims(tensor, unrolled)) for tensor in tensors]
    )
    key = (function, first_tensor.device, signature, *static_kwargs.values())
    kernel = _kernels.get(key)
    if kernel is None:
        bound_function = functools.partial(function, **static_kwargs)
        kernel = _kernels[key] = _compile_kernel(bound_function, signature, scalars, unrolled)
    result = kernel(*tensors, scalars)
    return result.view(-1) if is_viewed_as_rows and isinstance(result, Tensor) else result


def _get_symbolic_dims(tensor: Tensor, unrolled: bool) -> tuple[int | str, ...]:
    """Return the size of each static dimension of ``tensor``, and the symbol name of each dynamic one."""
    if tensor.dim() <= 2:
        return ("n", *tensor.shape[1:])
    named_dims = zip(tensor.shape, _TILE_DIMS, strict=True)
    return tuple(size if size == 1 or (unrolled and name == "size") else name for size, name in named_dims)


def _compile_kernel(function: Function, signature: Signature, scalars: Tensor, unrolled: bool) -> Function:
    device = scalars.device.type
    if device in _unsupported_device_types or "1" in (
        os.getenv("TORCH_COMPILE_DISABLE"),
        os.getenv("TORCHDYNAMO_DISABLE"),
    ):
        return function
    try:
        return _compile_with_inductor(function, signature, scalars, unrolled)
    except Exception as error:
        _unsupported_device_types.add(device)
        warnings.warn(
            f"astra_fx cannot compile its step for {device} ({summarize_error(error)}). It runs eagerly: "
            "the method is the same, but slower. Inductor needs a C++ compiler on a CPU, and Triton on a GPU.",
            stacklevel=2,
        )
        return function


def _compile_with_inductor(function: Function, signature: Signature, scalars: Tensor, unrolled: bool) -> Function:
    import torch._inductor
    from torch._dynamo.source import ConstantSource
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shape_env = ShapeEnv()
    fake_mode = FakeTensorMode(shape_env=shape_env)
    # Inductor chooses threads and block sizes from the example sizes, so use large ones whichever layer is first.
    sizes: dict[int | str, Any] = {}
    for name, hint in _EXAMPLE_SIZES.items():
        symbol = shape_env.create_symbol(hint, ConstantSource(name), dynamic_dim=DimDynamic.DYNAMIC)
        sizes[name] = shape_env.create_symintnode(symbol, hint=hint)
    input_indices = [index for index, entry in enumerate(signature) if entry] + [len(signature)]
    with fake_mode:
        examples: list[Any] = [
            torch.empty([sizes.get(dim, dim) for dim in dims], dtype=dtype, device=scalars.device)
            for dtype, dims in [*filter(None, signature), (scalars.dtype, tuple(scalars.shape))]
        ]

    def trace_function(*tensors: Tensor) -> tuple[Tensor, ...]:
        tensors_by_index = dict(zip(input_indices, tensors, strict=True))
        result = function(*(tensors_by_index.get(index) for index in range(len(signature) + 1)))
        return (result,) if isinstance(result, Tensor) else result or ()

    # Since torch 2.14, a kernel binds its symbolic sizes only in its size assertions.
    options: dict[str, Any] = {"cpp.dynamic_threads": True, "size_asserts": True}
    if unrolled:
        # Adjacent scopes are strided, so scalar code is faster than vector code with gathers.
        options["cpp.simdlen"] = 0
    with (
        torch._guards.tracing(torch._guards.TracingContext(fake_mode)),
        torch.autocast(scalars.device.type, enabled=False),
    ):
        graph = make_fx(trace_function, tracing_mode="symbolic")(*examples)
        kernel: Any = torch._inductor.compile(graph, examples, options)

    def call_kernel(*tensors: Tensor | None) -> Any:
        outputs = kernel(*[tensors[index] for index in input_indices])
        return outputs[0] if len(outputs) == 1 else outputs

    return call_kernel
