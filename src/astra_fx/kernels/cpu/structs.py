"""The argument structs of the native kernels.

Every field has 8 bytes: a double if its default is a float, and otherwise an int64. An address of 0 means None. An
``*_item_bytes`` field selects an activation dtype: 4 is float32, and 2 is bfloat16.

Each kernel has two functions. ``plan(args)`` fills in the fields marked as planned and returns the size of the
workspace; it reads no tensor. ``run(args, context)`` only reads ``args``, and returns 1 if an input was not finite.
"""

from __future__ import annotations

from typing import Any, NamedTuple

ACTIVATIONS = ("", "relu", "gelu", "gelu_tanh", "silu")
"""`GemmOutput.activation` is an index into this."""
TRANSFORM_MULTIPLE = 16
"""The rotation needs blocks of whole vectors."""


class Context(NamedTuple):
    """The resources that the caller provides to ``run``."""

    workspace: int = 0
    """Uninitialized memory of the size that ``plan`` returned."""
    parallel_function: int = 0
    """``f(worker, data, thread_count, parallel_argument)`` calls ``worker(data)`` from 1 to ``thread_count`` times,
    concurrently, and waits. This is the signature of ``GOMP_parallel``."""
    parallel_argument: int = 0


class FormatInfo(NamedTuple):
    """The sizes of a `astra_fx.kernels.cpu.packing_format.PackingFormat`."""

    item_bytes: int = 0
    """The size of an activation in the microkernel."""
    value_bytes: int = 0
    """The size of a stored weight."""
    kept: int = 0
    window: int = 0
    position_bits: int = 0
    field_count: int = 0
    group_rows: int = 0
    chunk_inputs: int = 0
    chunk_bytes: int = 0
    pass_tokens: int = 0
    """The tokens that the microkernel multiplies at once. Their sums fill the vector registers."""
    has_corrections: int = 0
    microkernel: int = 0
    """The address of the format's microkernel."""


class GemmArgs(NamedTuple):
    """Multiplies contiguous channels-last images by weights that share a format and input scales.

    A linear layer is a 1x1 convolution of one image with a height of 1. ``output_count`` `GemmOutput` structs follow.
    """

    thread_count: int = 1
    """An upper bound, which ``plan`` may lower."""
    format_info: int = 0
    x: Any = 0
    x_item_bytes: int = 4
    transform: Any = 0
    """float32 blocks ``[channel_count / transform_size, transform_size, transform_size]``, for a linear layer."""
    transform_size: int = 0
    """0 or a multiple of `TRANSFORM_MULTIPLE`."""
    output_count: int = 1
    image_count: int = 1
    channel_count: int = 0
    height: int = 1
    width: int = 0
    out_height: int = 1
    out_width: int = 0
    kernel_height: int = 1
    kernel_width: int = 1
    stride_height: int = 1
    stride_width: int = 1
    padding_top: int = 0
    padding_left: int = 0
    dilation_height: int = 1
    dilation_width: int = 1
    # Planned.
    in_features: int = 0
    token_count: int = 0
    is_pointwise: int = 0
    panel_tokens: int = 0
    row_stride: int = 0
    block_count: int = 0
    slice_pixels: int = 0
    slice_count: int = 0
    shared_bytes: int = 0
    thread_bytes: int = 0


class GemmOutput(NamedTuple):
    """``y = activation((x @ weight.T * scale + bias) * gate + residual)``, where the last two have the shape of y."""

    weight: Any = 0
    out_features: int = 0
    scale: Any = 0
    """float32."""
    bias: Any = 0
    bias_item_bytes: int = 4
    gate: Any = 0
    gate_item_bytes: int = 4
    residual: Any = 0
    residual_item_bytes: int = 4
    activation: int = 0
    y: Any = 0
    y_item_bytes: int = 4


class AttentionArgs(NamedTuple):
    """Scaled dot-product attention in float32. Strides are in bytes, and the last dimension is contiguous."""

    thread_count: int = 1
    batch_size: int = 0
    head_count: int = 0
    heads_per_key: int = 1
    query_count: int = 0
    key_count: int = 0
    """At least 1."""
    head_size: int = 0
    is_causal: int = 0
    allow_int16: int = 0
    """Whether a head may use 16-bit integer matmuls where their rounding error is small."""
    scale: float = 1.0
    y: Any = 0
    """Contiguous ``[batch_size, query_count, head_count, head_size]``."""
    query: Any = 0
    query_batch_stride: int = 0
    query_head_stride: int = 0
    query_token_stride: int = 0
    key: Any = 0
    key_batch_stride: int = 0
    key_head_stride: int = 0
    key_token_stride: int = 0
    value: Any = 0
    value_batch_stride: int = 0
    value_head_stride: int = 0
    value_token_stride: int = 0
    bias: Any = 0
    bias_batch_stride: int = 0
    bias_head_stride: int = 0
    bias_token_stride: int = 0
    # Planned.
    shared_bytes: int = 0
    thread_bytes: int = 0


class NormArgs(NamedTuple):
    """LayerNorm or RMSNorm over the rows of a contiguous float32 matrix."""

    thread_count: int = 1
    row_count: int = 0
    feature_count: int = 0
    subtracts_mean: int = 1
    epsilon: float = 0.0
    x: Any = 0
    weight: Any = 0
    bias: Any = 0
    y: Any = 0
    # Planned.
    shared_bytes: int = 0
    thread_bytes: int = 0


class ProgramHeader(NamedTuple):
    """A sequence of planned kernel calls."""

    args: int = 0
    """The argument structs of all calls. Their address fields hold offsets."""
    args_bytes: int = 0
    relocations: int = 0
    """Pairs of a field's offset in ``args`` and the index of the base address to add to it."""
    relocations_end: int = 0
    calls: int = 0
    """Pairs of a ``run`` function and the offset of its struct in ``args``."""
    calls_end: int = 0
    scratch_offset: int = 0
    """Where `Context.workspace` starts in the program's workspace."""
    parallel_function: int = 0
