"""The ONNX operators that the library implements. They are a stored format.

Every node has the int attribute ``version``, and the ints attribute ``operands``: for each role of the operator in
turn, the index of the node's input that has it, or 0 for none. Input 0 is always ``x`` or ``query``. Activations are
float32.

``PackedMatMul`` multiplies ``x`` by up to `MAX_WEIGHTS` weights, and has one output for each:
``activation((x @ weight.T * scale + bias) * gate + residual)``.

- Its roles are `MATMUL_SHARED_ROLES`, and then `MATMUL_WEIGHT_ROLES` for each weight.
- ``values`` are the int8 or float32 elements of the row-major ``[out_features, in_features]`` matrix whose bit is set
  in the uint8 ``mask``, lowest bit first. Without a mask they are all elements. A float32 matrix has to be sparse.
- An int8 weight is ``values * row_scales[:, None] * input_scales``. These four have to be initializers, at the
  latest after constant folding.
- ``transform`` is ``[block_count, size, size]``, where size is a multiple of 16. It multiplies ``x`` first.
- Its other attributes are ``in_features``, and the ints ``out_features``, ``activations`` (indices into
  `astra_fx.kernels.cpu.structs.ACTIVATIONS`) and ``geometry`` (a `Geometry`).
- A convolution's ``x`` and outputs are NHWC, and its matrix columns are ordered by kernel row, kernel column, channel.

``Attention`` has `ATTENTION_ROLES`, and the attributes ``head_size``, ``scale``, ``is_causal`` and ``allow_int16``. Its
shapes are those of `astra_fx.kernels.cpu.stages.AttentionStage`.

``Norm`` has `NORM_ROLES`, and the attributes ``epsilon`` and ``subtracts_mean``.
"""

from __future__ import annotations

from typing import NamedTuple

DOMAIN = "ai.astra_fx"
VERSION = 1
LIBRARY_NAME = "libastra_fx_ops.so"
MAX_WEIGHTS = 16
MATMUL_SHARED_ROLES = ("input_scales", "transform")
MATMUL_WEIGHT_ROLES = ("mask", "values", "row_scales", "scale", "bias", "gate", "residual")
ATTENTION_ROLES = ("key", "value", "bias")
NORM_ROLES = ("weight", "bias")


class Geometry(NamedTuple):
    """The ``geometry`` attribute. The defaults describe a linear layer."""

    is_convolution: int = 0
    kernel_height: int = 1
    kernel_width: int = 1
    stride_height: int = 1
    stride_width: int = 1
    padding_top: int = 0
    padding_left: int = 0
    padding_bottom: int = 0
    padding_right: int = 0
    dilation_height: int = 1
    dilation_width: int = 1
