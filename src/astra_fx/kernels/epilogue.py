"""The elementwise operations that can follow a packed matmul inside its kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class Epilogue(NamedTuple):
    """``activation((product * scale + bias) * gate + residual)``

    ``scale`` and ``bias`` have one element per output feature. ``gate`` and ``residual`` have the output's shape.
    """

    scale: Tensor | None = None
    bias: Tensor | None = None
    gate: Tensor | None = None
    residual: Tensor | None = None
    activation: str = ""


def apply_epilogue(product: Tensor, epilogue: Epilogue, *, is_convolution: bool) -> Tensor:
    """Apply an epilogue with torch's operators. The result has the promoted dtype of its operands."""
    scale, bias, gate, residual, activation = epilogue
    y, feature_shape = product, (-1, 1, 1) if is_convolution else (-1,)
    y = y if scale is None else y * scale.view(feature_shape)
    y = y if bias is None else y + bias.view(feature_shape)
    y = y if gate is None else y * gate
    return ACTIVATION_FUNCTIONS[activation](y if residual is None else y + residual)
