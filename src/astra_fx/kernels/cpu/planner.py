"""Plans a program for inputs of one layout: its memory, its argument structs and their relocations."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from astra_fx._utils.math import round_up
from astra_fx.kernels.cpu import jit
from astra_fx.kernels.cpu.packing import require_host_isa
from astra_fx.kernels.cpu.program import Program
from astra_fx.kernels.cpu.stages import Address, MatmulStage, NativeCall, Operand
from astra_fx.kernels.cpu.structs import ProgramHeader

_ALIGNMENT = 64


@dataclass(frozen=True)
class Plan:
    """``run(header_address, addresses)`` takes the addresses of the workspace, the inputs and the outputs."""

    run: Callable[..., int]
    header_address: int
    workspace_bytes: int
    output_layouts: list[tuple[tuple[int, ...], tuple[int, ...]]]
    referenced_arrays: list[array[int]]


@functools.cache
def _get_parallel_function() -> int:
    """Return the address of ``GOMP_parallel`` in torch's OpenMP runtime, or 0. A second pool would compete with it."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


class _Arena:
    """Assigns offsets to intermediate values, and reuses the memory of dead ones."""

    def __init__(self) -> None:
        self.live_ranges: dict[int, tuple[int, int]] = {}
        self.byte_count = 0

    def allocate_range(self, value_number: int, byte_count: int) -> int:
        offset = 0
        for start, end in sorted(self.live_ranges.values()):
            if start - offset < byte_count:
                offset = max(offset, end)
        self.live_ranges[value_number] = offset, offset + round_up(byte_count, _ALIGNMENT)
        self.byte_count = max(self.byte_count, self.live_ranges[value_number][1])
        return offset


def _create_calls(
    program: Program, inputs: Sequence[Operand], thread_count: int
) -> tuple[list[NativeCall], list[Operand], int]:
    """Return the calls, the outputs, and the size of the intermediate values, which are relative to slot 0."""
    last_uses: dict[int | None, int] = {}
    needs_float32: set[int | None] = set(program.outputs)
    for step, (stage, numbers) in enumerate(program.instructions):
        last_uses |= dict.fromkeys(numbers, step)
        needs_float32 |= {number for index, number in enumerate(numbers) if not stage.accepts_bfloat16(index)}
    values, calls, arena = list(inputs), [], _Arena()
    for step, (stage, numbers) in enumerate(program.instructions):
        operands = [None if number is None else values[number] for number in numbers]
        results: list[Operand] = []
        for shape, strides in stage.compute_output_layouts([operand and operand.shape for operand in operands]):
            number = len(values) + len(results)
            is_narrow = isinstance(stage, MatmulStage) and number not in needs_float32
            dtype = torch.bfloat16 if is_narrow else inputs[0].dtype
            if dtype != torch.float32 and not isinstance(stage, MatmulStage):
                raise RuntimeError(f"{stage.name}: expected a float32 program, got {dtype}")
            if number in program.outputs:
                address = Address(1 + len(inputs) + program.outputs.index(number))
            else:
                address = Address(0, arena.allocate_range(number, math.prod(shape) * dtype.itemsize))
            results.append(Operand(shape, strides, dtype, address))
        calls.append(stage.create_call(operands, results, thread_count))
        values += results
        arena.live_ranges = {key: span for key, span in arena.live_ranges.items() if last_uses.get(key, 0) > step}
    return calls, [values[number] for number in program.outputs], arena.byte_count


def _encode_field(value: Any, intermediates_offset: int) -> int:
    if type(value) is Address:
        return value.offset + (0 if value.slot else intermediates_offset)
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value


@functools.lru_cache(maxsize=4096)
def create_plan(program: Program, input_layouts: tuple[tuple[Any, ...], ...], thread_count: int) -> Plan:
    """``input_layouts`` has the shape, the strides, the dtype and ``is_cpu`` of each input.

    The workspace holds the relocated argument structs, the intermediate values and the kernels' scratch memory.

    Raises:
        StrideMismatchError: If an input has to be copied first.
    """
    if indices := [index for index, layout in enumerate(input_layouts) if not layout[3]]:
        raise RuntimeError(f"expected all tensors of a packed CPU layer on the CPU, but inputs {indices} are not")
    inputs = [
        Operand(tuple(shape), strides, dtype, Address(1 + index))
        for index, (shape, strides, dtype, _) in enumerate(input_layouts)
    ]
    native_calls, outputs, intermediate_bytes = _create_calls(program, inputs, thread_count)
    args_bytes = round_up(8 * sum(len(record) for call in native_calls for record in call.structs), _ALIGNMENT)
    args, relocations, calls, scratch_bytes = array("q"), array("q"), array("q"), 0
    for unit, isa, records in native_calls:
        start, fields = 8 * len(args), [value for record in records for value in record]
        args.extend([_encode_field(value, args_bytes) for value in fields])
        for index, value in enumerate(fields):
            if type(value) is Address:
                relocations.extend((start + 8 * index, value.slot))
        scratch_bytes = max(scratch_bytes, jit.load_function(unit, isa, "plan", 1)(args.buffer_info()[0] + start))
        calls.extend((jit.get_function_address(unit, isa, "run"), start))
    scratch_offset = args_bytes + intermediate_bytes
    header_fields = ProgramHeader(
        args=args.buffer_info()[0],
        args_bytes=8 * len(args),
        relocations=relocations.buffer_info()[0],
        relocations_end=relocations.buffer_info()[0] + 8 * len(relocations),
        calls=calls.buffer_info()[0],
        calls_end=calls.buffer_info()[0] + 8 * len(calls),
        scratch_offset=scratch_offset,
        parallel_function=_get_parallel_function(),
    )
    header = array("q", header_fields)
    run = jit.load_function("interpreter", require_host_isa(), "run_program", 2)
    output_layouts = [(output.shape, output.strides) for output in outputs]
    return Plan(
        run, header.buffer_info()[0], scratch_offset + scratch_bytes, output_layouts, [header, args, relocations, calls]
    )
