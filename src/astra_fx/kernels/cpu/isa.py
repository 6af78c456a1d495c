"""The x86-64 instruction sets that the CPU kernels are generated for."""

from __future__ import annotations

import functools
import os
import platform
from dataclasses import dataclass

_AVX2 = ("avx", "avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512vl", "avx512dq")


@dataclass(frozen=True)
class InstructionSet:
    """A code generation target. ``features`` are LLVM's names."""

    name: str
    features: tuple[str, ...]

    @property
    def lane_count(self) -> int:
        """The 32-bit lanes of a vector register."""
        return 16 if "avx512f" in self.features else 8

    @property
    def has_vnni(self) -> bool:
        """Whether ``vpdpbusd`` is available."""
        return bool({"avxvnni", "avx512vnni"} & set(self.features))

    @property
    def has_bfloat16(self) -> bool:
        """Whether ``vdpbf16ps`` is available."""
        return "avx512bf16" in self.features


INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx512_bf16", (*_AVX512, "avx512vnni", "avx512bf16")),
        InstructionSet("avx512_vnni", (*_AVX512, "avx512vnni")),
        InstructionSet("avx512", _AVX512),
        InstructionSet("avx_vnni", (*_AVX2, "avxvnni")),
        InstructionSet("avx2", _AVX2),
    )
}
"""In order of preference."""


@functools.cache
def list_supported_isas() -> list[InstructionSet]:
    """Return the instruction sets that this CPU can run, in order of preference."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return []
    from llvmlite import binding

    host_features = binding.get_host_cpu_features()
    return [isa for isa in INSTRUCTION_SETS.values() if all(host_features.get(name) for name in isa.features)]


@functools.cache
def get_host_isa() -> InstructionSet | None:
    """Return the instruction set that ``ASTRA_FX_CPU_ISA`` names, or else the best one. None if the CPU lacks AVX2."""
    supported_isas, name = list_supported_isas(), os.environ.get("ASTRA_FX_CPU_ISA")
    if not name:
        return next(iter(supported_isas), None)
    if INSTRUCTION_SETS.get(name) not in supported_isas:
        raise ValueError(f"ASTRA_FX_CPU_ISA: expected one of {[isa.name for isa in supported_isas]}, got {name!r}")
    return INSTRUCTION_SETS[name]
