"""A packed matmul on CUDA as three steps: `prepare_rows`, the `cuda_gemm` operator, and the remaining epilogue.

The first and the last can be traced, so that a compiler fuses them with their neighbors.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from astra_fx.kernels.cuda import runtime
from astra_fx.kernels.cuda.backend import GemmEpilogue, GemmShape, get_output_dtype
from astra_fx.kernels.cuda.packing_format import CudaFormat, get_input_scales, get_row_scales, get_stored_spec
from astra_fx.kernels.cuda.scaling import quantize_tokens, scale_product
from astra_fx.kernels.cuda.verification import BACKENDS, find_backend, list_failures
from astra_fx.kernels.epilogue import Epilogue, apply_epilogue
from astra_fx.kernels.library import define_operator
from astra_fx.kernels.problem import MatmulSpec
from astra_fx.sparsity.block_diagonal import multiply_block_diagonal


def run_gemm(
    x: Tensor,
    data: Tensor,
    variant: str,
    out_features: int,
    token_scales: Tensor | None = None,
    row_scales: Tensor | None = None,
    bias: Tensor | None = None,
    has_relu: bool = False,
) -> Tensor:
    """Multiply the matrix ``x`` on the backend that the schedule gives for its token count."""
    packing_format = CudaFormat.parse(variant)
    shape = GemmShape(data.device, packing_format.dtype, out_features, x.shape[1])
    with runtime.select_device(shape.device):
        for layout in (packing_format.select_layout(x.shape[0]), *packing_format.sections):
            if backend := find_backend(layout, shape):
                epilogue = GemmEpilogue(token_scales, row_scales, bias, has_relu)
                return backend.run_padded(x, packing_format.get_section(data, layout), shape, epilogue)
    reasons = "; ".join(list_failures(shape)) or "its architecture is not supported"
    raise RuntimeError(
        f"no backend on {shape.device} reads a {shape.dtype} weight in the layouts {list(packing_format.sections)} "
        f"({reasons}): accelerate the model on this device"
    )


def _create_fake_product(x: Tensor, data: Tensor, variant: str, out_features: int, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], out_features), dtype=get_output_dtype(x.dtype))


cuda_gemm = define_operator(
    "cuda_gemm(Tensor x, Tensor data, str variant, int out_features, Tensor? token_scales, Tensor? row_scales, "
    "Tensor? bias, bool has_relu) -> Tensor",
    run_gemm,
    _create_fake_product,
)
"""`run_gemm`, for inference. The last four parameters are a `GemmEpilogue`."""


def prepare_rows(x: Tensor, data: Tensor, spec: MatmulSpec, transform: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return ``x`` as a rotated matrix in the weight's dtype and, if that has 8 bits, the scale of each token."""
    if x.shape[-1] != spec.in_features:
        raise RuntimeError(f"input: expected {spec.in_features} features, got the shape {list(x.shape)}")
    dtype, rows = CudaFormat.parse(spec.variant).dtype, x.reshape(-1, spec.in_features)
    rows = rows if transform is None else multiply_block_diagonal(rows, transform.to(x.dtype))
    if dtype.itemsize > 1:
        return rows.to(dtype), None
    stored_row_count = get_stored_spec(spec)[0].out_features[0]
    return quantize_tokens(rows, get_input_scales(data, stored_row_count, spec.in_features), dtype)


@functools.cache
def _has_scaled_epilogue(variant: str) -> bool:
    packing_format = CudaFormat.parse(variant)
    backends = [backend for backend in BACKENDS if backend.layout in packing_format.sections]
    return all(backend.has_scaled_epilogue(packing_format.dtype) for backend in backends)


def multiply_rows(
    x: Tensor, rows: Tensor, token_scales: Tensor | None, data: Tensor, spec: MatmulSpec, epilogue: Epilogue
) -> Tensor:
    """Return the output of one weight for the result of `prepare_rows`. ``x`` gives only its shape and dtype."""
    stored_spec, merged_rows = get_stored_spec(spec)
    if merged_rows:
        product = multiply_rows(x, rows, token_scales, data, stored_spec, Epilogue())
        return select_merged_output(product, spec, epilogue).contiguous()
    [out_features], fused = spec.out_features, GemmEpilogue()
    if token_scales is not None:
        row_scales = get_row_scales(data, out_features)
        row_scales = row_scales if epilogue.scale is None else row_scales * epilogue.scale
        if _has_scaled_epilogue(spec.variant):
            fused, token_scales, epilogue = GemmEpilogue(token_scales, row_scales), None, epilogue._replace(scale=None)
        else:
            epilogue = epilogue._replace(scale=row_scales)
    if epilogue.scale is None and x.dtype == get_output_dtype(rows.dtype):
        fused = fused._replace(bias=None if epilogue.bias is None else epilogue.bias.to(x.dtype))
        epilogue = epilogue._replace(bias=None)
        is_last = epilogue.gate is None and epilogue.residual is None
        if epilogue.activation == "relu" and is_last and rows.dtype.itemsize > 1:
            fused, epilogue = fused._replace(has_relu=True), epilogue._replace(activation="")
    y = (run_gemm if type(rows) is Tensor else cuda_gemm)(rows, data, spec.variant, out_features, *fused)
    if token_scales is not None and epilogue.scale is not None:
        y = scale_product(y, token_scales, epilogue.scale, epilogue.bias, x.dtype)
        epilogue = epilogue._replace(scale=None, bias=None)
    y = y.to(x.dtype)
    y = apply_epilogue(y.view(*x.shape[:-1], out_features), epilogue, is_convolution=False)
    return y.to(x.dtype).contiguous()


def multiply_merged_rows(
    x: Tensor, rows: Tensor, token_scales: Tensor | None, data: Tensor, spec: MatmulSpec, biases: Sequence[Tensor]
) -> Tensor:
    """Return the outputs of all siblings in ``data``, side by side. ``biases`` is empty, or has one for each."""
    epilogue = Epilogue(bias=torch.cat(list(biases)) if biases else None)
    return multiply_rows(x, rows, token_scales, data, get_stored_spec(spec)[0], epilogue)


def select_merged_output(product: Tensor, spec: MatmulSpec, epilogue: Epilogue) -> Tensor:
    """Return one weight's output from the result of `multiply_merged_rows`. It may be a view."""
    _, merged_rows = get_stored_spec(spec)
    assert merged_rows is not None
    y = product[..., merged_rows.start : merged_rows.start + spec.out_features[0]]
    return apply_epilogue(y, epilogue, is_convolution=False).to(product.dtype)
