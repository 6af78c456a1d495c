"""Links the shared library. It refers only to libc, and holds the kernels of every instruction set."""

from __future__ import annotations

import functools
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from astra_fx.kernels.cpu import jit
from astra_fx.kernels.onnxruntime.opset import LIBRARY_NAME

_LINKERS = ("ld", "ld.lld", "ld.gold")


def find_linker() -> str:
    """Return the path of the system's linker.

    Raises:
        RuntimeError: If this is not x86-64 Linux, or no linker is installed.
    """
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise RuntimeError(
            f"runtime='onnxruntime' needs x86-64 Linux to export, got {platform.machine()} {sys.platform}"
        )
    if (linker := next(filter(None, map(shutil.which, _LINKERS)), None)) is None:
        raise RuntimeError(f"runtime='onnxruntime' needs a linker, but none of {_LINKERS} is on PATH: install binutils")
    return linker


def build_library() -> bytes:
    """Return the contents of the library. The first call on a machine compiles for several seconds."""
    return jit.get_cached_object("onnxruntime_library", _link_library)


@functools.cache
def get_library_path() -> str:
    """Return a path from which this process can load the library. It is in memory, so a noexec mount is no obstacle."""
    contents, descriptor = build_library(), os.memfd_create(LIBRARY_NAME)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(contents)
    return f"/proc/self/fd/{descriptor}"


def _link_library() -> bytes:
    from astra_fx.kernels.cpu.codegen.units import compile_ir
    from astra_fx.kernels.onnxruntime.registration import ENTRY_POINT, generate_registration

    linker, (module, units) = find_linker(), generate_registration()
    objects = [compile_ir(str(module.ir_module), ()), *(jit.get_object_code(unit, isa) for unit, isa in units)]
    with tempfile.TemporaryDirectory() as directory:
        for index, object_code in enumerate(objects):
            Path(directory, f"{index}.o").write_bytes(object_code)
        Path(directory, "exports").write_text(f"{{ global: {ENTRY_POINT}; local: *; }};")
        options = "-shared -s -z noexecstack -z relro -z now --eh-frame-hdr --version-script exports -o library.so"
        command = [linker, *options.split(), *(f"{index}.o" for index in range(len(objects)))]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"{linker} failed with exit code {result.returncode}: {result.stderr.strip()}")
        return Path(directory, "library.so").read_bytes()
