"""Compiles the native units on first use, caches their object code on disk, and loads them into the process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import itertools
import os
import sys
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

from astra_fx._utils.atomic_write import atomic_write
from astra_fx.kernels.cpu.isa import InstructionSet
from astra_fx.kernels.cpu.packing_format import PackingFormat
from astra_fx.kernels.cpu.symbols import get_microkernel_unit, get_symbol_name

_SOURCE_PATTERNS = (
    "cpu/codegen/*.py",
    "onnxruntime/*.py",
    *(f"cpu/{name}.py" for name in ("isa", "packing_format", "structs", "symbols")),
)
"""The files that generated code depends on."""
_library_numbers = itertools.count()
_loaded_objects: list[Any] = []
"""Keeps loaded code and data alive, including duplicates that two threads created at the same time."""


@functools.cache
def _compute_source_digest() -> str:
    import llvmlite

    directory = Path(__file__).parent.parent
    contents = [file.read_bytes() for pattern in _SOURCE_PATTERNS for file in sorted(directory.glob(pattern))]
    return hashlib.sha256(b"".join([*contents, llvmlite.__version__.encode(), sys.platform.encode()])).hexdigest()[:16]


def get_cached_object(name: str, compile_object: Callable[[], bytes]) -> bytes:
    """Return the cached result of ``compile_object``. Without a writable cache, it is compiled in each process."""
    root = os.environ.get("ASTRA_FX_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "astra_fx")
    path = Path(os.path.expanduser(root), _compute_source_digest(), f"{name}.o")  # noqa: PTH111 - this never raises
    with contextlib.suppress(OSError):
        contents = path.read_bytes()
        if hashlib.sha256(contents[32:]).digest() == contents[:32]:
            return contents[32:]
    object_code = compile_object()
    with contextlib.suppress(OSError), atomic_write(path) as temporary_path:
        temporary_path.write_bytes(hashlib.sha256(object_code).digest() + object_code)
    return object_code


def get_object_code(unit: str, isa: InstructionSet) -> bytes:
    """Return the object file of a unit. The host need not support ``isa``."""

    def compile_unit() -> bytes:
        from astra_fx.kernels.cpu.codegen import units

        return units.compile_ir(str(units.generate_unit(unit, isa).ir_module), isa.features)

    return get_cached_object(f"{unit}_{isa.name}", compile_unit)


@functools.cache
def _create_linker() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    linker = binding.create_lljit_compiler(use_jit_link=sys.platform != "win32")
    _loaded_objects.append(linker)
    return linker


@functools.cache
def get_function_address(unit: str, isa: InstructionSet, function: str) -> int:
    """Return the address of a function of a unit, which stays valid for the life of the process."""
    from llvmlite import binding

    symbol, linker = get_symbol_name(unit, isa, function), _create_linker()
    builder = binding.JITLibraryBuilder().add_object_img(get_object_code(unit, isa)).add_current_process()
    library = builder.export_symbol(symbol).link(linker, f"astra_fx_{next(_library_numbers)}")
    _loaded_objects.append(library)
    return library[symbol]


@functools.cache
def load_function(unit: str, isa: InstructionSet, function: str, argument_count: int) -> Callable[..., int]:
    """Return a function of a unit as a callable that releases the GIL."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * argument_count)
    return signature(get_function_address(unit, isa, function))


@functools.cache
def get_format_info_address(packing_format: PackingFormat, *, with_microkernel: bool) -> int:
    """Return the address of the format's `FormatInfo`. Packing and unpacking need no microkernel."""
    unit, isa = get_microkernel_unit(packing_format), packing_format.isa
    microkernel = get_function_address(unit, isa, "multiply") if with_microkernel else 0
    info = array("q", packing_format.info._replace(microkernel=microkernel))
    _loaded_objects.append(info)
    return info.buffer_info()[0]
