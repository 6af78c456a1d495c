"""The ATen operators that the passes and calibration recognize, by category.

An operator is identified by its base name, which its overloads and its in-place variant share.
"""

from __future__ import annotations

from typing import Any

from torch import fx

COPY_OPS = {"to", "to_copy", "type_as", "clone", "contiguous", "detach", "alias"}
"""Operators that preserve the values and the shape."""
RESHAPE_OPS = {"view", "reshape", "unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
"""Operators that preserve the values and their order."""
VIEW_OPS = RESHAPE_OPS | {"t", "transpose", "permute", "numpy_T", "mT", "expand"}
SLICE_OPS = {"select", "slice", "narrow", "split", "split_with_sizes", "chunk", "unbind", "getitem"}
ZERO_PRESERVING_OPS = COPY_OPS | {"dropout", "neg", "tanh"}
ZERO_PRESERVING_OPS |= {"relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish"}
"""Elementwise operators with ``f(0) == 0``."""
ELEMENTWISE_OPS = ZERO_PRESERVING_OPS | {"hardtanh", "prelu", "softplus", "hardsigmoid", "feature_dropout"}
POOLING_OPS = {f"{reduction}_pool{dims}d": dims for reduction in ("max", "avg", "adaptive_avg") for dims in (1, 2, 3)}
"""The number of pooled dimensions of each operator."""
SELECTION_OPS = {"topk", "nonzero", "sort", "argsort", "masked_select"}
"""Operators whose output rows are data-dependent."""
MATMUL_OPS = {"mm": 0, "bmm": 0, "matmul": 0, "grouped_mm": 0, "grouped_mm_fallback": 0, "addmm": 1, "baddbmm": 1}
"""The argument index of each operator's left operand. The right operand follows it."""
CONVOLUTION_OPS = {"conv1d": 6, "conv2d": 6, "conv3d": 6, "convolution": 8}
"""The argument index of each operator's ``groups``."""
LAYER_OPS = {"linear", "conv1d", "conv2d", "conv3d"}
"""Operators whose first arguments are ``input``, ``weight`` and ``bias``."""
ATTENTION_OPS = {"scaled_dot_product_attention", "matmul", "bmm", "baddbmm"}
"""Operators that can multiply two activations."""


def get_base_name(function: Any) -> str:
    """Return the base name of ``function``, such as ``"add"`` for ``aten.add_.Tensor``."""
    return getattr(function, "__name__", "").partition(".")[0].strip("_")


def get_op_name(node: Any) -> str:
    """Return the base name of the function that ``node`` calls, or an empty string if it is not a function call."""
    return get_base_name(node.target) if isinstance(node, fx.Node) and node.op == "call_function" else ""


def is_in_place(node: fx.Node) -> bool:
    """Return whether the name of the function or method of ``node`` has a trailing underscore."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0].endswith("_")
