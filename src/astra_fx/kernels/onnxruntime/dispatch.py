"""Selects the kernels of the best instruction set that the CPU and the operating system support."""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir

from astra_fx.kernels.cpu.codegen.builder import Builder, Module
from astra_fx.kernels.cpu.codegen.values import I8, I32, I64, Value
from astra_fx.kernels.cpu.isa import INSTRUCTION_SETS, InstructionSet
from astra_fx.kernels.cpu.packing_format import PackingFormat
from astra_fx.kernels.cpu.symbols import get_microkernel_unit, get_symbol_name

_TARGETS = {"avx512_vnni": "avx512", "avx512": "avx512", "avx_vnni": "avx2", "avx2": "avx2"}
"""Each instruction set in order of preference, and the one whose float32 code it shares."""
_CPUID_BITS = {
    "fma": (1, 0, 2, 12),
    "avx": (1, 0, 2, 28),
    "avx2": (7, 0, 1, 5),
    "avx512f": (7, 0, 1, 16),
    "avx512dq": (7, 0, 1, 17),
    "avx512bw": (7, 0, 1, 30),
    "avx512vl": (7, 0, 1, 31),
    "avx512vnni": (7, 0, 2, 11),
    "avxvnni": (7, 1, 0, 4),
}
"""The leaf, the subleaf, the register (eax to edx) and the bit of each feature."""
_OSXSAVE_BIT = 27
_ENABLED_STATE = {8: 0x06, 16: 0xE6}
"""The bits of XCR0 that show that the operating system saves the registers, by lane count."""


class FunctionTable(NamedTuple):
    """The addresses of one instruction set's functions. Each ``run`` follows its ``plan``."""

    int8_plan: Any = 0
    int8_run: Any = 0
    float32_plan: Any = 0
    float32_run: Any = 0
    attention_plan: Any = 0
    attention_run: Any = 0
    norm_plan: Any = 0
    norm_run: Any = 0
    pack_weight: Any = 0
    int8_formats: Any = 0
    """`FormatInfo` structs, fastest first, followed by a zero."""
    float32_formats: Any = 0


def define_dispatch(module: Module) -> list[tuple[str, InstructionSet]]:
    """Define ``select_function_table``, and return the units that the tables refer to."""
    units: dict[tuple[str, InstructionSet], None] = {}

    def use_symbol(unit: str, isa: InstructionSet, function: str) -> str:
        units[unit, isa] = None
        return get_symbol_name(unit, isa, function)

    for name, float_name in _TARGETS.items():
        isa, float_isa = INSTRUCTION_SETS[name], INSTRUCTION_SETS[float_name]
        int8_formats = [*PackingFormat.list_sparse("int8", isa), PackingFormat.create_dense("int8", isa)]
        for dtype, formats in (("int8", int8_formats), ("float32", PackingFormat.list_sparse("float32", float_isa))):
            infos: list[list[int | str]] = [
                [*item.info[:-1], use_symbol(get_microkernel_unit(item), item.isa, "multiply")] for item in formats
            ]
            module.define_table(f"{dtype}_formats_{name}", [*(field for info in infos for field in info), 0])
        kernels = ("gemm_1", isa), ("gemm_4", float_isa), ("attention", isa), ("norm", float_isa)
        functions = [use_symbol(unit, unit_isa, function) for unit, unit_isa in kernels for function in ("plan", "run")]
        pack_weight = use_symbol("packing", INSTRUCTION_SETS["avx2"], "pack_weight")
        module.define_table(
            f"functions_{name}", [*functions, pack_weight, f"int8_formats_{name}", f"float32_formats_{name}"]
        )
    module.define_function("select_function_table", _emit_select_function_table)
    return list(units)


def _run_instruction(b: Builder, instruction: str, constraints: str, *inputs: int) -> list[Value]:
    output_count = constraints.count("=")
    signature = ir.FunctionType(ir.LiteralStructType([I32] * output_count), [I32] * len(inputs))
    result = b.ir_builder.asm(signature, instruction, constraints, [I32(value) for value in inputs], side_effect=True)
    return [Value(b.ir_builder, b.ir_builder.extract_value(result, index)) for index in range(output_count)]


def _emit_select_function_table(b: Builder) -> Value:
    """Return a `FunctionTable`, or 0 for none. ``ASTRA_FX_CPU_ISA`` restricts the choice to one instruction set."""
    leaves = {
        leaf: _run_instruction(b, "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}", *leaf)
        for leaf in ((0, 0), (1, 0), (7, 0), (7, 1))
    }
    b.return_if((leaves[0, 0][0] < 7) | (leaves[1, 0][2] >> _OSXSAVE_BIT & 1 == 0))
    enabled_state, _ = _run_instruction(b, "xgetbv", "={ax},={dx},{cx}", 0)
    requested_name = b.call_symbol("getenv", b.create_string("ASTRA_FX_CPU_ISA"))
    for name in _TARGETS:
        isa = INSTRUCTION_SETS[name]
        is_usable = b.create_variable(enabled_state & _ENABLED_STATE[isa.lane_count] == _ENABLED_STATE[isa.lane_count])
        for leaf, subleaf, register, bit in map(_CPUID_BITS.__getitem__, isa.features):
            has_subleaf = leaves[7, 0][0] >= subleaf
            is_usable.set_value(is_usable & has_subleaf & (leaves[leaf, subleaf][register] >> bit & 1 != 0))
        with b.branch_if(requested_name != 0), b.branch_if(b.load_value(I8, requested_name) != 0):
            is_usable.set_value(
                is_usable & (b.call_symbol("strcmp", requested_name, b.create_string(name), return_type=I32) == 0)
            )
        b.return_if(is_usable.get_value(), b.get_global_address(f"functions_{name}"))
    return b.to_value(0, I64)
