"""The device-neutral operators on packed weights. Each dispatches to the kernel that its packing format names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from astra_fx.kernels.base import multiply_dense, split_spec
from astra_fx.kernels.epilogue import Epilogue, apply_epilogue
from astra_fx.kernels.library import define_operator
from astra_fx.kernels.problem import ConvGeometry, MatmulSpec
from astra_fx.kernels.registry import get_kernel

MatmulCall = tuple[Tensor, Sequence[Tensor], MatmulSpec, Tensor | None, Sequence[Epilogue]]
"""``(x, weights, spec, transform, epilogues)``, the parameters of `Kernel.run_matmul`."""


def flatten_matmul_call(
    x: Any, weights: Sequence[Any], spec: MatmulSpec, transform: Any, epilogues: Sequence[Epilogue]
) -> tuple[Any, ...]:
    """Return the arguments of `packed_matmul`. Tensors may also be FX nodes."""
    # AOTInductor's runtime cannot pass an empty list.
    geometry = [list(field) for field in spec.geometry] if spec.geometry else [None] * len(ConvGeometry._fields)
    epilogue_fields = [[epilogue[index] for epilogue in epilogues] for index in range(len(Epilogue._fields))]
    static_arguments = spec.packing_format, spec.in_features, list(spec.out_features), spec.input_key
    return x, list(weights), transform, *static_arguments, *geometry, *epilogue_fields


def unflatten_matmul_call(arguments: Sequence[Any]) -> MatmulCall:
    """The inverse of `flatten_matmul_call`."""
    x, weights, transform, packing_format, in_features, out_features, input_key = arguments[:7]
    geometry = ConvGeometry(*map(tuple, arguments[7:11])) if arguments[7] else None
    spec = MatmulSpec(packing_format, in_features, tuple(out_features), input_key, geometry)
    return x, list(weights), spec, transform, [Epilogue(*fields) for fields in zip(*arguments[11:], strict=True)]


def _run_matmul(*arguments: Any) -> list[Tensor]:
    return get_kernel(arguments[3]).run_matmul(*unflatten_matmul_call(arguments))


def _create_fake_outputs(*arguments: Any) -> list[Tensor]:
    x, _, spec, _, _ = unflatten_matmul_call(arguments)
    return [x.new_empty_strided(*spec.compute_output_layout(x.shape, size)) for size in spec.out_features]


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    leaves, ctx.structure = pytree.tree_flatten(list(inputs))
    ctx.constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))


def _compute_gradients(ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
    """Differentiate the dense computation. The packed weights get no gradient."""
    leaves = [
        constant if saved is None else saved for saved, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
    ]
    indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    arguments = pytree.tree_unflatten(leaves, ctx.structure)
    x, weights, spec, _, _ = unflatten_matmul_call(arguments)
    matrices = [
        unpack_weight(data, weight_spec, x.dtype) for data, weight_spec in zip(weights, split_spec(spec), strict=True)
    ]
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        for index in indices:  # The view keeps the gradients of one tensor in two roles apart.
            leaf = leaves[index]
            leaves[index] = (
                leaf.view_as(leaf) if creates_graph and leaf.requires_grad else leaf.detach().requires_grad_()
            )
        x, _, _, transform, epilogues = unflatten_matmul_call(pytree.tree_unflatten(leaves, ctx.structure))
        outputs = [
            apply_epilogue(multiply_dense(x, matrix, spec, transform), epilogue, is_convolution=bool(spec.geometry)).to(
                x.dtype
            )
            for matrix, epilogue in zip(matrices, epilogues, strict=True)
        ]
    inputs = [leaves[index] for index in indices]
    gradients = torch.autograd.grad(outputs, inputs, output_gradients, create_graph=creates_graph, allow_unused=True)
    by_index = dict(zip(indices, gradients, strict=True))
    nested = pytree.tree_unflatten([by_index.get(index) for index in range(len(leaves))], ctx.structure)
    return tuple(
        gradient if isinstance(required, bool) == isinstance(gradient, Tensor | None) else None
        for gradient, required in zip(nested, ctx.needs_input_grad, strict=True)
    )


packed_matmul = define_operator(
    "packed_matmul(Tensor x, Tensor[] weights, Tensor? transform, str packing_format, int in_features, "
    "int[] out_features, str input_key, int[]? kernel_size, int[]? stride, int[]? padding, int[]? dilation, "
    "Tensor?[] scales, Tensor?[] biases, Tensor?[] gates, Tensor?[] residuals, str[] activations) -> Tensor[]",
    _run_matmul,
    _create_fake_outputs,
)
"""Multiplies ``x``, after an optional block-diagonal transform, by each packed weight, and applies its `Epilogue`."""
torch.library.register_autograd(packed_matmul, _compute_gradients, setup_context=_save_arguments)


def run_matmul(
    x: Tensor, weights: Sequence[Tensor], spec: MatmulSpec, transform: Tensor | None, epilogues: Sequence[Epilogue]
) -> list[Tensor]:
    """Call `packed_matmul`. A plain inference call bypasses the dispatcher, which costs as much as a small layer."""
    is_traced = torch.compiler.is_compiling() or type(x) is not Tensor or torch._C._len_torch_dispatch_stack()
    if is_traced or (torch.is_grad_enabled() and _requires_grad(x, transform, epilogues)):
        return packed_matmul(*flatten_matmul_call(x, weights, spec, transform, epilogues))
    return get_kernel(spec.packing_format).run_matmul(x, weights, spec, transform, epilogues)


def _requires_grad(x: Tensor, transform: Tensor | None, epilogues: Sequence[Epilogue]) -> bool:
    operands = [x, transform, *(operand for epilogue in epilogues for operand in epilogue[:-1])]
    return any(operand is not None and operand.requires_grad for operand in operands)


def _run_unpack(
    data: Tensor, packing_format: str, in_features: int, out_features: int, indices: Tensor | None, dtype: torch.dtype
) -> Tensor:
    kernel, spec = get_kernel(packing_format), MatmulSpec(packing_format, in_features, (out_features,))
    if indices is None:
        return kernel.unpack_weight(data, spec).to(dtype).contiguous()
    if indices.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"indices: expected int32 or int64, got {indices.dtype}")
    return kernel.unpack_weight(data, spec, indices.reshape(-1).long()).to(dtype).view(*indices.shape, in_features)


def _create_fake_rows(
    data: Tensor, _: str, in_features: int, out_features: int, indices: Any, dtype: torch.dtype
) -> Tensor:
    return data.new_empty((*((out_features,) if indices is None else indices.shape), in_features), dtype=dtype)


unpack_rows = define_operator(
    "unpack_rows(Tensor data, str packing_format, int in_features, int out_features, Tensor? indices, "
    "ScalarType dtype) -> Tensor",
    _run_unpack,
    _create_fake_rows,
)
"""Returns the dequantized rows at ``indices``, as an embedding does, or the whole matrix."""


def unpack_weight(data: Tensor, spec: MatmulSpec, dtype: torch.dtype, indices: Tensor | None = None) -> Tensor:
    """Call `unpack_rows` for the one weight of ``spec``."""
    return unpack_rows(data, spec.packing_format, spec.in_features, spec.out_features[0], indices, dtype)
