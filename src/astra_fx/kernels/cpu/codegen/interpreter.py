"""Runs a sequence of planned kernels in one native call."""

from __future__ import annotations

from astra_fx.kernels.cpu.codegen.builder import Builder, StructView, create_struct
from astra_fx.kernels.cpu.codegen.values import I64, Value
from astra_fx.kernels.cpu.codegen.weight_packing import copy_words
from astra_fx.kernels.cpu.structs import Context, ProgramHeader


def emit_run_program(b: Builder, header_address: Value, addresses: Value) -> Value:
    """``addresses`` is the table of base addresses, whose entry 0 is the workspace.

    The argument structs are copied to the start of the workspace and relocated there, so that many threads can run
    one program. Returns 1 as soon as a kernel reports a non-finite input.
    """
    header, workspace = StructView(b, ProgramHeader, header_address), b.load_value(I64, addresses)
    copy_words(b, header.args, workspace, header.args_bytes)
    for relocation in b.loop_range(header.relocations_end, start=header.relocations, step=16):
        field = workspace + b.load_value(I64, relocation)
        b.store_value(
            b.load_value(I64, field) + b.load_value(I64, addresses, 8 * b.load_value(I64, relocation, 8)), field
        )
    context = create_struct(
        b, Context, workspace=workspace + header.scratch_offset, parallel_function=header.parallel_function
    )
    for call in b.loop_range(header.calls_end, start=header.calls, step=16):
        b.return_if(
            b.call_address(b.load_value(I64, call), workspace + b.load_value(I64, call, 8), context.address) != 0, 1
        )
    return b.to_value(0)
