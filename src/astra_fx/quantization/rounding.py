"""Rounding of weights, with error compensation that preserves zeros, and of activations."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from astra_fx.kernels.cpu.packing_format import SPARSE_WINDOWS
from astra_fx.sparsity.qparams import MAX_VALUES, QUANT_MAX, quantize_rows

_SWEEP_COUNT = 2
_COLUMN_CHUNK_SIZE = 64
_DAMPING = 0.03


def round_values_(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    """Round ``scaled`` in place to the nearest values of ``dtype`` within its symmetric range."""
    scaled.clamp_(-MAX_VALUES[dtype], MAX_VALUES[dtype])
    return scaled.copy_(scaled.to(dtype)) if dtype.is_floating_point else scaled.round_()


def compute_row_scales(matrix: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    """Return the symmetric scale of each row of ``matrix``."""
    row_max = matrix.abs().amax(1)
    return torch.where(row_max > 1e-30, row_max / MAX_VALUES[dtype], 1.0)


def compute_pair_bounded_scales(matrix: Tensor) -> Tensor:
    """Return row scales under which the CPU kernel without VNNI needs almost no corrections for ``matrix``.

    That kernel adds pairs of products in 16 bits. Bounding the pairs costs a typical row 0.1 bit if it is sparse, and
    0.4 bit if it is dense. Without the bound, the corrections would take a third of the kernel's time.
    """
    return compute_row_scales(matrix).maximum(_compute_pair_sums(matrix).abs_().flatten(1).amax(1) / QUANT_MAX)


def _compute_pair_sums(matrix: Tensor) -> Tensor:
    """Return the sums of the weights that the fastest format for ``matrix`` pairs.

    A sparse format pairs the extreme and the middle values of each four nonzeros, and the dense one adjacent weights.
    """
    matrix = F.pad(matrix, (0, -matrix.shape[1] % 16))
    for kept, window in SPARSE_WINDOWS[1]:
        windows = matrix.unflatten(1, (-1, window))
        if windows.count_nonzero(2).amax() <= kept:
            indices = (windows == 0).to(torch.uint8).argsort(dim=2, stable=True)[..., :kept]
            quads = windows.gather(2, indices).unflatten(2, (-1, 4)).sort().values
            return quads + quads.flip(3)
    return matrix[:, ::2] + matrix[:, 1::2]


def round_with_compensation(scaled_weight: Tensor, hessian: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    """Round ``scaled_weight`` to ``dtype`` with a smaller ``error @ hessian @ error.T`` than round-to-nearest.

    Coordinate descent starts from round-to-nearest, and changes a value if that cancels the other values' errors.
    Unlike GPTQ, it never propagates error to a weight that must stay zero.
    """
    hessian = hessian / hessian.diagonal().mean().clamp_min(1e-30)
    hessian.diagonal().mul_(1 + _DAMPING).add_(_DAMPING)
    couplings = hessian / hessian.diagonal()[:, None]
    columns = round_values_(scaled_weight.T.clone(memory_format=torch.contiguous_format), dtype)
    nonzero_masks = (scaled_weight.T != 0).float().contiguous()
    errors = columns - scaled_weight.T
    for _ in range(_SWEEP_COUNT):
        for start in range(0, len(columns), _COLUMN_CHUNK_SIZE):
            chunk = slice(start, start + _COLUMN_CHUNK_SIZE)
            gradients, previous_columns = couplings[chunk] @ errors, columns[chunk].clone()
            for column, mask, gradient, coupling in zip(
                columns[chunk], nonzero_masks[chunk], gradients, couplings[chunk, chunk].T, strict=True
            ):
                delta = round_values_(torch.addcmul(column, gradient, mask, value=-1), dtype)
                column.add_(delta.sub_(column))
                gradients.addr_(coupling, delta)
            errors[chunk] += columns[chunk] - previous_columns
    return columns.T


def fake_quantize_activations(inputs: Tensor, dims: tuple[int, ...] = (-1,), dtype: torch.dtype = torch.int8) -> Tensor:
    """Round the smoothed ``inputs`` as the kernels do, with one dynamic range over ``dims``, or per token in float8."""
    if dtype.is_floating_point:
        values, token_scales = quantize_rows(inputs.float(), dtype)
        return values.float() * token_scales[..., None]
    ranges = inputs.amax(dims, keepdim=True).clamp_min(0) - inputs.amin(dims, keepdim=True).clamp_max(0)
    scales = ranges.clamp_min(1e-30) / 254
    return (inputs / scales).round() * scales
