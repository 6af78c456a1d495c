"""The names of the native compilation units and of the functions that they export.

| Unit | Functions |
|---|---|
| ``gemm_{item_bytes}``, ``attention``, ``norm`` | ``plan``, ``run`` |
| ``microkernel_{dtype}_{kept}_{window}`` | ``multiply`` |
| ``packing`` | ``pack_weight``, ``unpack_rows`` |
| ``interpreter`` | ``run_program`` |
"""

from __future__ import annotations

from astra_fx.kernels.cpu.isa import InstructionSet
from astra_fx.kernels.cpu.packing_format import PackingFormat


def get_symbol_name(unit: str, isa: InstructionSet, function: str) -> str:
    """Return the linker's name for a function of a unit."""
    return f"astra_fx_{unit}_{isa.name}_{function}"


def get_gemm_unit(packing_format: PackingFormat) -> str:
    """Return the unit whose ``plan`` and ``run`` serve a format."""
    return f"gemm_{packing_format.info.item_bytes}"


def get_microkernel_unit(packing_format: PackingFormat) -> str:
    """Return the unit that has a format's microkernel."""
    return f"microkernel_{packing_format.dtype}_{packing_format.kept}_{packing_format.window}"
