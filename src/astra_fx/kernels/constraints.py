"""The shape constraints of the CUDA kernels, which both planning and `accelerate` check."""

from __future__ import annotations

from astra_fx.sparsity.layouts import Axes

_GPU_MULTIPLE = 16


def check_gpu_shape_support(axes: Axes) -> str | None:
    """Return why no GPU kernel can serve a 2:4 weight of this shape, or None if one can."""
    if not axes.is_matrix:
        return f"no GPU kernel in torch for {'convolutions' if axes.is_conv else 'weights of three dimensions'}"
    if any(size % _GPU_MULTIPLE for size in axes.shape[:2]):
        return f"no GPU kernel: its sizes are not multiples of {_GPU_MULTIPLE}"
    return None
