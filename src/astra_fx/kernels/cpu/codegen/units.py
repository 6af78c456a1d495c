"""The compilation units, and their translation to position-independent object code.

The JIT loader and the onnxruntime library link the same objects. They refer to nothing outside libc.
"""

from __future__ import annotations

import functools

from llvmlite import binding

from astra_fx.kernels.cpu.codegen.attention_driver import define_attention_functions
from astra_fx.kernels.cpu.codegen.builder import Module
from astra_fx.kernels.cpu.codegen.gemm_driver import define_gemm_functions
from astra_fx.kernels.cpu.codegen.interpreter import emit_run_program
from astra_fx.kernels.cpu.codegen.microkernel import emit_microkernel
from astra_fx.kernels.cpu.codegen.norm_driver import define_norm_functions
from astra_fx.kernels.cpu.codegen.weight_packing import define_packing_functions
from astra_fx.kernels.cpu.isa import InstructionSet
from astra_fx.kernels.cpu.packing_format import PackingFormat
from astra_fx.kernels.cpu.symbols import get_symbol_name


def generate_unit(unit: str, isa: InstructionSet) -> Module:
    """Return the IR of a unit that `astra_fx.kernels.cpu.symbols` lists."""
    module, prefix = Module(isa), get_symbol_name(unit, isa, "")
    family, _, variant = unit.partition("_")
    if family == "gemm":
        define_gemm_functions(module, prefix, int(variant))
    elif family == "microkernel":
        emit_body = functools.partial(emit_microkernel, packing_format=PackingFormat.parse(f"{variant}_{isa.name}"))
        module.define_function(prefix + "multiply", emit_body, is_exported=True)
    elif family == "interpreter":
        module.define_function(prefix + "run_program", emit_run_program, is_exported=True)
    else:
        definitions = {"packing": define_packing_functions, "attention": define_attention_functions}
        {**definitions, "norm": define_norm_functions}[unit](module, prefix)
    return module


def compile_ir(source: str, features: tuple[str, ...]) -> bytes:
    """Return the object code of an IR module for x86-64 with ``features``, whether or not the host has them."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target_machine = binding.Target.from_default_triple().create_target_machine(
        cpu="x86-64", features=",".join(f"+{feature}" for feature in features), reloc="pic", codemodel="small"
    )
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = target_machine.triple, str(target_machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # The IR is vectorized.
    pass_builder = binding.create_pass_builder(target_machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return target_machine.emit_object(module)
