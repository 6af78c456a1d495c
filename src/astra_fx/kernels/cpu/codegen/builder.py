"""Memory access, control flow and function definitions for generated code."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from astra_fx.kernels.cpu.codegen.values import F32, F64, I8, I32, I64, Value, Variable, call_function
from astra_fx.kernels.cpu.isa import InstructionSet

_POINTER = ir.PointerType()


class Builder:
    """Emits the body of one function for one instruction set.

    A ``for`` statement over `loop_range` runs its Python body once, to emit the body of a native loop.
    """

    def __init__(self, function: Any, isa: InstructionSet) -> None:
        self.isa, self.lane_count, self.vector_bytes = isa, isa.lane_count, 4 * isa.lane_count
        self.floats, self.ints = ir.VectorType(F32, isa.lane_count), ir.VectorType(I32, isa.lane_count)
        self._allocations = ir.IRBuilder(function.append_basic_block())
        self.ir_builder = ir.IRBuilder(function.append_basic_block())
        self._allocations.position_before(self._allocations.branch(self.ir_builder.block))

    def to_value(self, value: Any, ir_type: Any = I64) -> Value:
        """Return a Python number as a constant of ``ir_type``. A `Value` is returned unchanged."""
        return value if isinstance(value, Value) else Value(self.ir_builder, ir_type(None)).create_constant(value)

    def create_variable(self, initial_value: Any, ir_type: Any = I64) -> Variable:
        """Return a variable. ``ir_type`` applies if ``initial_value`` is a Python number."""
        value = self.to_value(initial_value, ir_type)
        variable = Variable(self.ir_builder, self._allocations.alloca(value.type))
        variable.set_value(value)
        return variable

    def reserve_stack(self, byte_count: int) -> Value:
        """Return the address of a constant number of uninitialized bytes in the stack frame."""
        slot = self._allocations.alloca(I8, byte_count)
        slot.align = 64
        return Value(self.ir_builder, self.ir_builder.ptrtoint(slot, I64))

    def to_pointer(self, address: Any, offset: Any = 0) -> Value:
        """Return ``address + offset`` as a pointer. LLVM folds ``offset`` into the addressing mode."""
        base = self.ir_builder.inttoptr(self.to_value(address).ir, _POINTER)
        return Value(self.ir_builder, self.ir_builder.gep(base, [self.to_value(offset).ir], source_etype=I8))

    def load_value(self, ir_type: Any, address: Any, offset: Any = 0) -> Value:
        """Load from an address of any alignment."""
        return Value(self.ir_builder, self.ir_builder.load(self.to_pointer(address, offset).ir, typ=ir_type, align=1))

    def store_value(self, value: Any, address: Any, offset: Any = 0) -> None:
        """Store to an address of any alignment. A Python integer is stored as an ``i64``."""
        self.ir_builder.store(self.to_value(value).ir, self.to_pointer(address, offset).ir, align=1)

    def prefetch_line(self, address: Any, offset: Any = 0, *, cache_level: int = 1) -> None:
        """Prefetch one cache line. The address need not be valid."""
        options = (self.to_value(option, I32) for option in (0, 4 - cache_level, 1))
        self.call_symbol("llvm.prefetch.p0", self.to_pointer(address, offset), *options, return_type=ir.VoidType())

    def update_atomically(self, operation: str, address: Value, operand: Any) -> Value:
        """Apply ``add_values`` or ``max`` to the ``i64`` at ``address``, and return its previous value."""
        pointer, value = self.to_pointer(address).ir, self.to_value(operand).ir
        return Value(self.ir_builder, self.ir_builder.atomic_rmw(operation, pointer, value, "monotonic"))

    def call_symbol(self, name: str, *arguments: Any, return_type: Any = I64) -> Value:
        """Call a function or an intrinsic by name."""
        return call_function(self.ir_builder, name, return_type, [self.to_value(value) for value in arguments])

    def call_address(self, address: Value, *arguments: Any, return_type: Any = I64) -> Value:
        """Call the function at ``address``."""
        operands = [self.to_value(value).ir for value in arguments]
        signature = ir.FunctionType(return_type, [operand.type for operand in operands])
        callee = self.ir_builder.inttoptr(address.ir, signature.as_pointer())
        return Value(self.ir_builder, self.ir_builder.call(callee, operands))

    def get_global_address(self, name: str) -> Value:
        """Return the address of a function or a table that the module already defines."""
        return Value(self.ir_builder, self.ir_builder.ptrtoint(self.ir_builder.module.get_global(name), I64))

    def create_string(self, text: str) -> Value:
        """Return the address of a constant null-terminated string."""
        module, data = self.ir_builder.module, bytearray(text.encode() + b"\0")
        variable = ir.GlobalVariable(module, ir.ArrayType(I8, len(data)), module.get_unique_name("string"))
        variable.initializer, variable.global_constant, variable.linkage = variable.value_type(data), True, "private"
        return self.get_global_address(variable.name)

    def branch_if(self, condition: Value) -> Any:
        """Return a context manager whose body runs if ``condition`` holds."""
        return self.ir_builder.if_then(condition.ir)

    def branch_on(self, condition: Value) -> Iterator[bool]:
        """Emit the body of the ``for`` statement twice: for a true and for a false ``condition``."""
        with self.ir_builder.if_else(condition.ir) as branches:
            for outcome, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield outcome

    def switch_on(self, selector: Value, options: Iterable[int]) -> Iterator[int]:
        """Emit the body of the ``for`` statement once for each option, to run if ``selector`` equals it."""
        for option in options:
            with self.branch_if(selector == option):
                yield option

    def return_if(self, condition: Value, result: Any = 0) -> None:
        """Return ``result`` from the function if ``condition`` holds."""
        with self.branch_if(condition):
            self.ir_builder.ret(self.to_value(result).ir)

    @contextlib.contextmanager
    def loop_while(self, emit_condition: Callable[[], Value]) -> Iterator[Callable[[Value], None]]:
        """Repeat the body of the ``with`` statement while the condition holds. Yields a conditional ``break``."""
        header, body, end = (self.ir_builder.append_basic_block() for _ in range(3))
        self.ir_builder.branch(header)
        self.ir_builder.position_at_end(header)
        self.ir_builder.cbranch(emit_condition().ir, body, end)
        self.ir_builder.position_at_end(body)

        def break_if(condition: Value) -> None:
            with self.branch_if(condition):
                self.ir_builder.branch(end)

        yield break_if
        self.ir_builder.branch(header)
        self.ir_builder.position_at_end(end)

    def loop_range(self, stop: Any, *, start: Any = 0, step: Any = 1) -> Iterator[Value]:
        """Emit a loop over ``range(start, stop, step)``, where ``step`` is positive."""
        index = self.create_variable(start)
        with self.loop_while(lambda: index < stop):
            yield index.get_value()
            index.set_value(index + step)


class Module:
    """A compilation unit. Its functions take and return ``i64`` values."""

    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.ir_module = isa, ir.Module()

    def define_function(self, name: str, emit_body: Callable[..., Any], *, is_exported: bool = False) -> None:
        """Define ``name`` as ``emit_body(builder, *arguments)``, which returns the result or None for 0."""
        parameters = inspect.signature(emit_body).parameters.values()
        argument_count = sum(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters) - 1
        function = ir.Function(self.ir_module, ir.FunctionType(I64, [I64] * argument_count), name)
        function.attributes.add("nounwind")
        function.attributes.add("noinline")
        function.linkage = "" if is_exported else "internal"
        builder = Builder(function, self.isa)
        result = emit_body(builder, *(Value(builder.ir_builder, argument) for argument in function.args))
        builder.ir_builder.ret(builder.to_value(0 if result is None else result).ir)

    def define_table(self, name: str, entries: Sequence[int | str], *, is_constant: bool = True) -> None:
        """Define an ``i64`` array. A string stands for the address of that symbol, which may be another unit's."""
        for entry in entries:
            if isinstance(entry, str) and entry not in self.ir_module.globals:
                ir.Function(self.ir_module, ir.FunctionType(I64, []), entry)
        constants = [
            ir.FormattedConstant(I64, f'ptrtoint (ptr @"{entry}" to i64)') if isinstance(entry, str) else I64(entry)
            for entry in entries
        ]
        table = ir.GlobalVariable(self.ir_module, ir.ArrayType(I64, len(entries)), name)
        table.initializer, table.global_constant, table.linkage = table.value_type(constants), is_constant, "internal"


class StructView:
    """Reads and writes the fields of a struct from `astra_fx.kernels.cpu.structs` as attributes."""

    def __init__(self, builder: Builder, struct_type: Any, address: Value) -> None:
        vars(self).update(_builder=builder, _struct_type=struct_type, address=address)

    def get_field_address(self, name: str) -> Value:
        """Return the address of a field."""
        return self.address + 8 * self._struct_type._fields.index(name)

    def assign_fields(self, **fields: Any) -> StructView:
        """Set the given fields, and all others to their defaults. Return the view."""
        for name, value in {**self._struct_type._field_defaults, **fields}.items():
            setattr(self, name, value)
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in self._struct_type._fields:
            raise AttributeError(f"{self._struct_type.__name__} has no field {name!r}")
        if isinstance(self._struct_type._field_defaults[name], float):
            return self._builder.load_value(F64, self.get_field_address(name)).convert_type(F32)
        return self._builder.load_value(I64, self.get_field_address(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(self._struct_type._field_defaults[name], float):
            value = self._builder.to_value(value, F64).convert_type(F64)
        self._builder.store_value(value, self.get_field_address(name))


def create_struct(b: Builder, struct_type: Any, **fields: Any) -> StructView:
    """Return a struct on the stack. Fields that are not given have their defaults."""
    return StructView(b, struct_type, b.reserve_stack(8 * len(struct_type._fields))).assign_fields(**fields)
