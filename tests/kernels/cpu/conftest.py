"""Runs the native kernels of every instruction set, and between guard pages."""

import ctypes
import functools
import mmap
import re
from array import array

import pytest
import torch
from llvmlite import ir

from astra_fx.kernels.cpu import isa as isa_module
from astra_fx.kernels.cpu import jit, packing, planner, stages
from astra_fx.kernels.cpu.codegen import units
from astra_fx.kernels.cpu.codegen.values import F32, I8, I16, I32, Value


def multiply_adjacent(left, right, element_type, result_type, group_size, is_left_signed=True):
    """Return the sums of the products of ``group_size`` adjacent elements."""
    count = left.lane_count * left.type.element.width // element_type.width
    left, right = (operand.cast_bits(ir.VectorType(element_type, count)) for operand in (left, right))
    if result_type == F32:
        left, right = ((half.convert_type(I32) << 16).cast_bits(ir.VectorType(F32, count)) for half in (left, right))
    else:
        left, right = left.convert_type(I32, signed=is_left_signed), right.convert_type(I32)
    return sum((left * right).shuffle_lanes(range(start, count, group_size)) for start in range(group_size))


def permute_lanes(data, indices, segment_length):
    """Select within segments of ``segment_length`` elements."""
    builder, result = data.ir_builder, data.type(None)
    for lane in range(data.lane_count):
        index = (
            indices.extract_lane(lane).convert_type(I32) & segment_length - 1 | lane // segment_length * segment_length
        )
        result = builder.insert_element(result, builder.extract_element(data.ir, index.ir), I32(lane))
    return data.wrap_value(result)


# The semantics of each instruction, from Intel's manual.
EMULATIONS = {
    "pshuf.b": lambda data, indices: (indices < 0).select_value(0, permute_lanes(data, indices, 16)),
    "vpermilvar": lambda data, indices: permute_lanes(data, indices, 4),
    "permvar": lambda data, indices: permute_lanes(data, indices, data.lane_count),
    "pmaddubs": lambda a, b: (
        multiply_adjacent(a, b, I8, I32, 2, False).clamp_min(-32768).clamp_max(32767).convert_type(I16)
    ),
    "pmaddw": lambda a, b: multiply_adjacent(a, b, I16, I32, 2),
    "vpdpbusd": lambda total, a, b: total + multiply_adjacent(a, b, I8, I32, 4, False),
    "vpdpwssd": lambda total, a, b: total + multiply_adjacent(a, b, I16, I32, 2),
    "dpbf16ps": lambda total, a, b: total + multiply_adjacent(a, b, I16, F32, 2),
}


def compile_for_avx2(unit, isa):
    """Compile the IR of ``isa`` with its newer instructions replaced by portable IR."""
    module = units.generate_unit(unit, isa).ir_module
    for function in [function for function in module.functions if function.name.startswith("llvm.x86.avx512")]:
        builder = ir.IRBuilder(function.append_basic_block())
        emulate = next(emulate for name, emulate in EMULATIONS.items() if name in function.name)
        builder.ret(emulate(*(Value(builder, argument) for argument in function.args)).ir)
        function.linkage = "internal"
        function.attributes.add("noinline")
    source = re.sub(r"llvm\.x86\.avx512", "emulated", str(module))
    return units.compile_ir(source, isa_module.INSTRUCTION_SETS["avx2"].features)


@pytest.fixture(params=list(isa_module.INSTRUCTION_SETS))
def isa(request, monkeypatch):
    """Each instruction set as the host's. One that the CPU lacks is emulated."""
    selected, supported, get_object_code = (
        isa_module.INSTRUCTION_SETS[request.param],
        isa_module.list_supported_isas(),
        jit.get_object_code,
    )
    if not supported:
        pytest.skip("this CPU has no AVX2")

    def get_runnable_code(unit, isa):
        if isa in supported:
            return get_object_code(unit, isa)
        return jit.get_cached_object(f"emulated_{unit}_{isa.name}", functools.partial(compile_for_avx2, unit, isa))

    monkeypatch.setattr(jit, "get_object_code", get_runnable_code)
    monkeypatch.setattr(stages, "list_supported_isas", lambda: [selected])
    monkeypatch.setattr(stages.packing, "require_host_isa", lambda: selected)
    for function in ("pack_weight", "unpack_rows"):  # Packing has no code that depends on the instruction set.
        assert jit.get_function_address("packing", supported[0], function)
    load_function = jit.load_function
    monkeypatch.setattr(
        jit,
        "load_function",
        lambda unit, isa, *rest: load_function(unit, supported[0] if unit == "packing" else isa, *rest),
    )
    planner.create_plan.cache_clear()
    assert packing.require_host_isa() is selected
    yield selected
    planner.create_plan.cache_clear()


@pytest.fixture
def set_thread_count():
    previous_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_count)


def allocate_guarded(byte_count, is_at_end):
    """Return bytes of 0xFF, which are NaNs, that touch an inaccessible page at their end or at their start."""
    size = -(-byte_count // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), dtype=torch.uint8).fill_(255)
    for offset in (0, size + mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - byte_count if is_at_end else 0)
    return memory[start : start + byte_count]


def allocate_guarded_strided(shape, strides, dtype, is_at_end):
    element_count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return allocate_guarded(element_count * dtype.itemsize, is_at_end).view(dtype).as_strided(shape, strides)


def copy_guarded(tensor, is_at_end):
    copy = allocate_guarded_strided(tensor.shape, tensor.stride(), tensor.dtype, is_at_end)
    return copy.copy_(tensor)


@pytest.fixture
def guarded():
    """``guarded.run(program, inputs)`` puts every buffer next to a guard page, at its end and then at its start."""

    class Guarded:
        allocate, copy = staticmethod(allocate_guarded), staticmethod(copy_guarded)

        @staticmethod
        def run(program, inputs):
            layouts = tuple((tensor.shape, tensor.stride(), tensor.dtype, True) for tensor in inputs)
            plan, results = planner.create_plan(program, layouts, torch.get_num_threads()), []
            for is_at_end in (True, False):
                outputs = [
                    allocate_guarded_strided(*layout, inputs[0].dtype, is_at_end) for layout in plan.output_layouts
                ]
                copies = [copy_guarded(tensor, is_at_end) for tensor in inputs]
                buffers = [allocate_guarded(plan.workspace_bytes, is_at_end), *copies, *outputs]
                addresses = array("q", [buffer.data_ptr() for buffer in buffers])
                assert plan.run(plan.header_address, addresses.buffer_info()[0]) == 0
                assert all(copy.equal(tensor) for copy, tensor in zip(copies, inputs, strict=True))
                results.append([output.clone() for output in outputs])
            torch.testing.assert_close(*results, rtol=0, atol=0)
            return results[0]

    return Guarded
