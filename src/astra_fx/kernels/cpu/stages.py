"""The operations of a CPU program. Each checks its operands, fills a native argument struct, and has a reference."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from astra_fx.kernels.base import multiply_dense
from astra_fx.kernels.cpu import jit, packing
from astra_fx.kernels.cpu.isa import InstructionSet, list_supported_isas
from astra_fx.kernels.cpu.packing_format import PackingFormat
from astra_fx.kernels.cpu.structs import ACTIVATIONS, TRANSFORM_MULTIPLE, AttentionArgs, GemmArgs, GemmOutput, NormArgs
from astra_fx.kernels.cpu.symbols import get_gemm_unit
from astra_fx.kernels.epilogue import Epilogue, apply_epilogue
from astra_fx.kernels.problem import ConvGeometry, MatmulSpec, compute_contiguous_strides

NATIVE_DTYPES = (torch.float32, torch.bfloat16)
Layout = tuple[tuple[Any, ...], ...]
"""A shape and its strides."""


class Address(NamedTuple):
    """An offset from the base address at ``slot``, which is known only when the program runs."""

    slot: int
    offset: int = 0


class Operand(NamedTuple):
    """A tensor at planning time."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    address: Address


class NativeCall(NamedTuple):
    """A kernel's unit, and its argument structs in memory order."""

    unit: str
    isa: InstructionSet
    structs: list[Any]


class StrideMismatchError(RuntimeError):
    """An operand has to be copied to other strides."""

    def __init__(self, name: str, operand: Operand, strides: tuple[int, ...]) -> None:
        super().__init__(f"{name}: expected strides {strides}, got {operand.strides}")
        self.operand, self.strides = operand, strides


def _get_address(name: str, operand: Operand | None, layout: Layout, dtypes: Sequence[torch.dtype]) -> Any:
    """Return the address of an operand that has ``layout``, or 0 for None. The kernels read raw memory."""
    if operand is None:
        return 0
    shape, strides = layout
    if operand.shape != shape or operand.dtype not in dtypes:
        raise RuntimeError(
            f"{name}: expected shape {list(shape)} in {dtypes}, got {list(operand.shape)} in {operand.dtype}"
        )
    if all(shape) and any(size > 1 and a != b for size, a, b in zip(shape, operand.strides, strides, strict=True)):
        raise StrideMismatchError(name, operand, strides)
    return operand.address


def _create_contiguous_layout(*shape: Any) -> Layout:
    return shape, compute_contiguous_strides(shape)


@dataclass(frozen=True)
class MatmulStage:
    """Its operands are ``x``, ``transform``, and then ``weight, scale, bias, gate, residual`` for each weight."""

    spec: MatmulSpec
    activations: tuple[str, ...]
    name: ClassVar[str] = "matmul"

    @functools.cached_property
    def packing_format(self) -> PackingFormat:
        """The format of all weights."""
        return PackingFormat.parse(self.spec.variant)

    def accepts_bfloat16(self, operand_index: int) -> bool:
        """Return whether this operand of a float32 program may be stored in bfloat16, as it is rounded anyway."""
        is_input_or_gate = operand_index == 0 or operand_index % 5 == 0
        return self.packing_format.dtype == "int8" and (is_input_or_gate or self.spec.geometry is not None)

    def compute_output_layouts(self, shapes: Sequence[Any]) -> list[Layout]:
        """Return the layout of each output, from the shapes of the operands."""
        if len(shapes[0]) != 4 if self.spec.geometry else not len(shapes[0]):
            raise RuntimeError(
                f"x: expected {'4' if self.spec.geometry else 'at least 1'} dimensions, got {list(shapes[0])}"
            )
        return [self.spec.compute_output_layout(shapes[0], size) for size in self.spec.out_features]

    def create_call(self, operands: Sequence[Any], outputs: Sequence[Operand], thread_count: int) -> NativeCall:
        """Return the unplanned native call."""
        spec, packing_format, (x, transform) = self.spec, self.packing_format, operands[:2]
        if packing_format.isa not in list_supported_isas():
            raise RuntimeError(
                f"the weight was packed for {packing_format.isa.name}, which this CPU lacks: call accelerate here"
            )
        geometry = spec.geometry or ConvGeometry()
        channel_count = spec.in_features // math.prod(geometry.kernel_size)
        if spec.geometry:
            (image_count, _, height, width), (out_height, out_width) = x.shape, outputs[0].shape[2:]
            x_layout = spec._replace(geometry=ConvGeometry()).compute_output_layout(x.shape, channel_count)
            if min(out_height, out_width, *geometry.stride, *geometry.dilation) < 1 or min(geometry.padding) < 0:
                raise RuntimeError(f"x: an image of {height} x {width} is not valid for {geometry}")
        else:
            image_count = height = out_height = 1
            width = out_width = math.prod(x.shape[:-1])
            x_layout = _create_contiguous_layout(*x.shape[:-1], channel_count)
        block_size = transform.shape[-1] if transform else TRANSFORM_MULTIPLE
        if transform and (spec.geometry or block_size % TRANSFORM_MULTIPLE or channel_count % block_size):
            raise RuntimeError(f"transform: expected a linear layer and a multiple of 16, got block_size={block_size}")
        transform_layout = _create_contiguous_layout(channel_count // block_size, block_size, block_size)
        args = GemmArgs(
            thread_count,
            jit.get_format_info_address(packing_format, with_microkernel=True),
            _get_address("x", x, x_layout, NATIVE_DTYPES),
            x.dtype.itemsize,
            _get_address("transform", transform, transform_layout, [torch.float32]),
            block_size if transform else 0,
            len(outputs),
            *(image_count, channel_count, height, width, out_height, out_width),
            *(*geometry.kernel_size, *geometry.stride, *geometry.padding[:2], *geometry.dilation),
        )
        structs = [self._describe_output(index, operands[2 + 5 * index :][:5], y) for index, y in enumerate(outputs)]
        return NativeCall(get_gemm_unit(packing_format), packing_format.isa, [args, *structs])

    def _describe_output(self, index: int, operands: Sequence[Any], y: Operand) -> GemmOutput:
        (weight, scale, bias, gate, residual), out_features = operands, self.spec.out_features[index]
        packing.check_packed_size(math.prod(weight.shape), self.packing_format, out_features, self.spec.in_features)
        vector_layout, fields = _create_contiguous_layout(out_features), {}
        for name, operand, layout in (
            ("bias", bias, vector_layout),
            ("gate", gate, y[:2]),
            ("residual", residual, y[:2]),
        ):
            fields[name] = _get_address(name, operand, layout, NATIVE_DTYPES)
            fields[f"{name}_item_bytes"] = operand.dtype.itemsize if operand else 4
        return GemmOutput(
            weight=_get_address("weight", weight, _create_contiguous_layout(*weight.shape), [torch.uint8]),
            out_features=out_features,
            scale=_get_address("scale", scale, vector_layout, [torch.float32]),
            activation=ACTIVATIONS.index(self.activations[index]),
            y=y.address,
            y_item_bytes=y.dtype.itemsize,
            **fields,
        )

    def run_reference(self, operands: Sequence[Any]) -> list[Tensor]:
        """Compute the outputs in float32 with dense operators."""
        (x, transform), spec, outputs = operands[:2], self.spec, []
        for index, (out_features, activation) in enumerate(zip(spec.out_features, self.activations, strict=True)):
            weight, scale, bias, gate, residual = operands[2 + 5 * index :][:5]
            matrix = packing.unpack_matrix(weight, self.packing_format, out_features, spec.in_features)
            product, epilogue = (
                multiply_dense(x.float(), matrix, spec, transform),
                Epilogue(scale, bias, gate, residual, activation),
            )
            outputs.append(apply_epilogue(product, epilogue, is_convolution=bool(spec.geometry)))
        return outputs


@dataclass(frozen=True)
class AttentionStage:
    """Its operands are the float32 ``query, key, value, bias``, and its output is ``[batch, queries, features]``.

    Each of the first three is ``[batch, tokens, heads * head_size]`` or ``[batch, heads, tokens, head_size]``.
    """

    head_size: int
    scale: float
    is_causal: bool = False
    allow_int16: bool = False
    name: ClassVar[str] = "attention"

    def accepts_bfloat16(self, operand_index: int) -> bool:
        """Return False: the kernel reads float32."""
        return False

    def compute_output_layouts(self, shapes: Sequence[Any]) -> list[Layout]:
        """Return the layout of the output, from the shapes of the operands."""
        shape = shapes[0]
        return [_create_contiguous_layout(*(shape if len(shape) == 3 else (shape[0], shape[2], shape[1] * shape[3])))]

    def _split_heads(self, operand: Operand) -> Layout:
        if len(operand.shape) != 3 or operand.shape[2] % self.head_size:
            return operand.shape, operand.strides
        (batch_size, token_count, feature_count), (batch_stride, token_stride, _) = operand.shape, operand.strides
        shape = batch_size, feature_count // self.head_size, token_count, self.head_size
        return shape, (batch_stride, self.head_size, token_stride, 1)

    def create_call(self, operands: Sequence[Any], outputs: Sequence[Operand], thread_count: int) -> NativeCall:
        """Return the unplanned native call."""
        *inputs, bias = operands
        layouts = [self._split_heads(operand) for operand in inputs]
        query_shape, key_shape, value_shape = (shape for shape, _ in layouts)
        is_valid = len(query_shape) == len(key_shape) == 4 and key_shape == value_shape and min(key_shape[1:]) > 0
        is_valid = is_valid and query_shape[::3] == key_shape[::3] == (key_shape[0], self.head_size)
        if not (is_valid and query_shape[1] and query_shape[1] % key_shape[1] == 0):
            shapes = [list(operand.shape) for operand in inputs]
            raise RuntimeError(f"query, key and value: shapes {shapes} do not match head_size={self.head_size}")
        score_shape, fields = (*query_shape[:3], key_shape[2]), []
        if bias:
            sizes, strides = (1,) * (4 - len(bias.shape)) + bias.shape, (0,) * (4 - len(bias.shape)) + bias.strides
            is_valid = len(sizes) == 4 and all(size in (1, full) for size, full in zip(sizes, score_shape, strict=True))
            if not is_valid or sizes[3] != score_shape[3]:
                raise RuntimeError(
                    f"bias: expected a shape that expands to {list(score_shape)}, got {list(bias.shape)}"
                )
            layouts.append((sizes, tuple(stride * (size > 1) for size, stride in zip(sizes, strides, strict=True))))
        for name, operand, (_, strides) in zip(("query", "key", "value", "bias"), operands, layouts, strict=False):
            is_usable = operand.strides[-1] == 1 or operand.shape[-1] == 1
            layout = operand[:2] if is_usable else _create_contiguous_layout(*operand.shape)
            fields += [_get_address(name, operand, layout, [torch.float32]), *(4 * stride for stride in strides[:3])]
        counts = *query_shape[:2], query_shape[1] // key_shape[1], *score_shape[2:], self.head_size
        options: list[Any] = [self.is_causal, self.allow_int16, float(self.scale), outputs[0].address]
        args = AttentionArgs(thread_count, *counts, *options, *fields)
        return NativeCall("attention", packing.require_host_isa(), [args])

    def run_reference(self, operands: Sequence[Any]) -> list[Tensor]:
        """Compute the output with torch's attention."""
        *inputs, bias = operands
        query, key, value = (
            x if x.dim() == 4 else x.unflatten(2, (-1, self.head_size)).transpose(1, 2) for x in inputs
        )
        y = F.scaled_dot_product_attention(
            query, key, value, bias, 0.0, self.is_causal, scale=self.scale, enable_gqa=True
        )
        return [y.transpose(1, 2).flatten(2)]


@dataclass(frozen=True)
class NormStage:
    """LayerNorm or RMSNorm over the last dimension. Its operands are the float32 ``x, weight, bias``."""

    epsilon: float
    subtracts_mean: bool = True
    name: ClassVar[str] = "norm"

    def accepts_bfloat16(self, operand_index: int) -> bool:
        """Return False: the kernel reads float32."""
        return False

    def compute_output_layouts(self, shapes: Sequence[Any]) -> list[Layout]:
        """Return the layout of the output, from the shapes of the operands."""
        return [_create_contiguous_layout(*shapes[0])]

    def create_call(self, operands: Sequence[Any], outputs: Sequence[Operand], thread_count: int) -> NativeCall:
        """Return the unplanned native call."""
        [y], vector_layout = outputs, _create_contiguous_layout(outputs[0].shape[-1])
        addresses = [
            _get_address(name, operand, y[:2] if name in ("x", "y") else vector_layout, [torch.float32])
            for name, operand in zip(("x", "weight", "bias", "y"), [*operands, y], strict=True)
        ]
        options = math.prod(y.shape[:-1]), y.shape[-1], self.subtracts_mean, float(self.epsilon)
        return NativeCall("norm", packing.require_host_isa(), [NormArgs(thread_count, *options, *addresses)])

    def run_reference(self, operands: Sequence[Any]) -> list[Tensor]:
        """Compute the output with torch's operators."""
        x, weight, bias = operands
        y = (F.layer_norm if self.subtracts_mean else F.rms_norm)(x, x.shape[-1:], weight, eps=self.epsilon)
        return [y if bias is None else y + bias]


Stage = MatmulStage | AttentionStage | NormStage
