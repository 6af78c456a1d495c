"""The operators that programs exported with release 0.2.0 call, implemented on `astra_fx.kernels.ops`.

Their schemas and the JSON keys of ``program`` are a stored format. Each weight is repacked for the host on first use.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from astra_fx._compat.packed_weight import parse_legacy_format
from astra_fx._utils.key_table import KeyTable
from astra_fx.kernels.base import Kernel
from astra_fx.kernels.cpu.gemm import CpuDenseInt8Kernel, CpuSparseFloatKernel, CpuSparseInt8Kernel
from astra_fx.kernels.cpu.onednn import OneDnnInt8Kernel
from astra_fx.kernels.cpu.packing import unpack_values
from astra_fx.kernels.cpu.packing_format import PackingFormat, compute_weight_layout
from astra_fx.kernels.epilogue import Epilogue
from astra_fx.kernels.library import define_operator
from astra_fx.kernels.ops import run_matmul
from astra_fx.kernels.problem import ConvGeometry, GemmProblem, MatmulSpec
from astra_fx.sparsity.layouts import Axes
from astra_fx.sparsity.qparams import QuantizationParams, encode_floats

_STAGE_KEYS = KeyTable(
    "exported stage",
    {
        "format_name": "form",
        "in_features": "inputs",
        "out_features": "rows",
        "geometry": "window",
        "activations": "activations",
        # Not needed: the kernels quantize activations dynamically, and read the block size from the transform.
        "activation_qparams": "grid",
        "input_key": "reads",
        "transform_size": "rotation",
    },
)
_GEOMETRY_KEYS = KeyTable(
    "exported convolution", {"kernel_size": "kernel", "stride": "stride", "dilation": "dilation", "padding": "padding"}
)
_OPERANDS_PER_LAYER = 6
_repacked_weights = WeakIdKeyDictionary()
"""The packing format and the data for this host, by stored weight tensor."""


class _Stage(NamedTuple):
    """Layers that read one input, which is the previous stage's output."""

    stored_format: PackingFormat
    spec: MatmulSpec
    """Its ``packing_format`` is empty."""
    activations: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def _parse_program(program: str) -> tuple[_Stage, ...]:
    stages = []
    for fields in map(_STAGE_KEYS.from_stored, json.loads(program)):
        geometry = None
        if fields["geometry"]:
            sizes = _GEOMETRY_KEYS.from_stored(fields["geometry"])
            geometry = ConvGeometry(**{field: tuple(values) for field, values in sizes.items()})
        spec = MatmulSpec("", fields["in_features"], tuple(fields["out_features"]), geometry=geometry)
        stored_format = parse_legacy_format(fields["format_name"])
        stages.append(_Stage(stored_format, spec, tuple(fields["activations"])))
    return tuple(stages)


def _pack_for_host(kernel: type[Kernel], matrix: Tensor, scales: Sequence[Tensor]) -> tuple[str, Tensor]:
    """Return the packing format and the data. ``scales`` are the row and the input scales, or empty for float."""
    qparams = QuantizationParams(encode_floats(scales[0]), encode_floats(scales[1])) if scales else None
    variant, data = kernel.pack_weight(matrix, GemmProblem(Axes(tuple(matrix.shape), 1), qparams=qparams))
    return f"{kernel.key}:{variant}", data


def _repack_tiles(stage: _Stage, out_features: int, tiles: Tensor, row_constants: Any, input_scales: Any) -> Any:
    """``row_constants`` is ``[groups, 2, rows]``: the bits of the row scales, and the row sums."""
    stored_format, in_features = stage.stored_format, stage.spec.in_features
    layout = compute_weight_layout(stored_format.info, out_features, in_features)
    if tiles.nbytes != layout.input_scales:
        raise RuntimeError(f"tiles: expected {layout.input_scales} bytes for {stored_format.name}, got {tiles.nbytes}")
    data = F.pad(tiles.flatten(), (0, layout.corrections - tiles.nbytes))  # The sections that follow are not read.
    matrix = unpack_values(data, stored_format, out_features, in_features)
    if stored_format.dtype != "int8":
        return _pack_for_host(CpuSparseFloatKernel, matrix.float() if stored_format.dtype == "narrow" else matrix, ())
    row_scales = row_constants[:, 0].view(torch.float32).flatten()[:out_features]
    kernel = CpuDenseInt8Kernel if stored_format.is_dense else CpuSparseInt8Kernel
    return _pack_for_host(kernel, matrix, (row_scales, input_scales))


def _run_layer(
    x: Tensor, cache_key: Tensor, repack_weight: Callable[[], Any], spec: MatmulSpec, transform: Any, epilogue: Epilogue
) -> Tensor:
    if cache_key not in _repacked_weights:
        with torch.inference_mode(False):
            _repacked_weights[cache_key] = repack_weight()
    packing_format, data = _repacked_weights[cache_key]
    return run_matmul(x, [data], spec._replace(packing_format=packing_format), transform, [epilogue])[0]


def _run_layers(x: Tensor, tensors: Sequence[Any], residual: Tensor | None, program: str) -> list[Tensor]:
    stages, outputs, offset = _parse_program(program), [x], 0
    for stage in stages:
        [stage_input], outputs = outputs, []
        for out_features, activation in zip(stage.spec.out_features, stage.activations, strict=True):
            tiles, row_constants, input_scales, bias, scale, transform = tensors[offset : offset + _OPERANDS_PER_LAYER]
            offset += _OPERANDS_PER_LAYER
            repack_weight = functools.partial(_repack_tiles, stage, out_features, tiles, row_constants, input_scales)
            spec = stage.spec._replace(out_features=(out_features,))
            epilogue = Epilogue(scale, bias, None, residual if stage is stages[-1] else None, activation)
            outputs.append(_run_layer(stage_input, tiles, repack_weight, spec, transform, epilogue))
    return outputs


def _create_fake_outputs(x: Tensor, tensors: Any, residual: Any, program: str) -> list[Tensor]:
    outputs = [x]
    for _, spec, _ in _parse_program(program):
        layouts = [spec.compute_output_layout(outputs[0].shape, size) for size in spec.out_features]
        outputs = [x.new_empty_strided(*layout) for layout in layouts]
    return outputs


def _run_onednn_linear(x: Tensor, values: Tensor, row_scales: Tensor, input_scales: Tensor, bias: Any) -> Tensor:
    def repack_weight() -> tuple[str, Tensor]:
        is_unsupported = OneDnnInt8Kernel.check_device_support(x.device, torch.float32)
        kernel = CpuDenseInt8Kernel if is_unsupported else OneDnnInt8Kernel
        return _pack_for_host(kernel, values, (row_scales, input_scales))

    spec = MatmulSpec("", values.shape[1], (len(values),))
    return _run_layer(x, values, repack_weight, spec, None, Epilogue(bias=bias))


def _create_attention_output(query: Tensor, *_: Any) -> Tensor:
    batch_size, head_count, query_count, head_size = query.shape
    return query.new_empty(batch_size, query_count, head_count, head_size).transpose(1, 2)


def _run_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, scale: float | None, _: bool
) -> Tensor:
    """The last parameter allowed bfloat16 matmuls, which this does not use."""
    if is_causal and bias is not None:  # scaled_dot_product_attention takes only one of the two.
        bias, is_causal = bias + bias.new_full((query.shape[2], key.shape[2]), -torch.inf).triu(1), False
    y = F.scaled_dot_product_attention(query, key, value, bias, is_causal=is_causal, scale=scale, enable_gqa=True)
    return _create_attention_output(query).copy_(y)


define_operator(
    "layers(Tensor x, Tensor?[] tensors, Tensor? residual, str program) -> Tensor[]", _run_layers, _create_fake_outputs
)
define_operator(
    "onednn_linear(Tensor x, Tensor values, Tensor row_scales, Tensor input_scales, Tensor? bias) -> Tensor",
    _run_onednn_linear,
    lambda x, values, *_: x.new_empty((*x.shape[:-1], len(values))),
)
define_operator(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? bias, bool causal, float? scale, bool rounds) -> Tensor",
    _run_attention,
    _create_attention_output,
)
