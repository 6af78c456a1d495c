"""LLVM IR values with Python's operators. Evaluating an expression emits its instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()


def get_element_type(ir_type: Any) -> Any:
    """Return the element type of a vector type, or the scalar type itself."""
    return ir_type.element if isinstance(ir_type, ir.VectorType) else ir_type


def get_type_suffix(ir_type: Any) -> str:
    """Return the suffix that selects an overloaded LLVM intrinsic, such as ``v8f32``."""
    prefix = f"v{ir_type.count}" if isinstance(ir_type, ir.VectorType) else ""
    return prefix + get_element_type(ir_type).intrinsic_name


def _define_arithmetic(integer_opcode: str, float_opcode: str = "", *, reflected: bool = False) -> Callable[..., Value]:
    def emit_operation(self: Value, other: Any) -> Value:
        left, right = self.match_types(other)
        opcode = getattr(self.ir_builder, float_opcode if left.is_float else integer_opcode)
        return self.wrap_value(opcode(right.ir, left.ir) if reflected else opcode(left.ir, right.ir))

    return emit_operation


def _define_comparison(relation: str) -> Callable[..., Any]:
    def emit_comparison(self: Value, other: Any) -> Value:
        left, right = self.match_types(other)
        float_opcode = self.ir_builder.fcmp_unordered if relation == "!=" else self.ir_builder.fcmp_ordered
        return self.wrap_value(
            (float_opcode if left.is_float else self.ir_builder.icmp_signed)(relation, left.ir, right.ir)
        )

    return emit_comparison


class Value:
    """A scalar or a vector. Addresses are ``i64`` values.

    A Python number takes the type of the other operand, and a scalar is broadcast to match a vector. Integers are
    signed, except that ``>>`` is a logical shift. ``//`` and ``%`` require nonnegative operands.
    """

    def __init__(self, ir_builder: Any, ir_value: Any) -> None:
        self.ir_builder, self._ir_value = ir_builder, ir_value

    @property
    def ir(self) -> Any:
        """The llvmlite value."""
        return self._ir_value

    @property
    def type(self) -> Any:
        """The llvmlite type."""
        return self._ir_value.type

    @property
    def is_float(self) -> bool:
        """Whether the elements are floating-point numbers."""
        return not isinstance(get_element_type(self.type), ir.IntType)

    @property
    def lane_count(self) -> int:
        """The number of vector elements, or 0 for a scalar."""
        return getattr(self.type, "count", 0)

    def wrap_value(self, ir_value: Any) -> Value:
        """Return ``ir_value`` as a `Value` of the same function."""
        return Value(self.ir_builder, ir_value)

    def create_constant(self, number: float) -> Value:
        """Return ``number`` with this value's type."""
        number = float(number) if self.is_float else number
        return self.wrap_value(self.type([number] * self.lane_count if self.lane_count else number))

    def match_types(self, other: Any) -> tuple[Value, Value]:
        """Return both operands of a binary operation with one type."""
        if not isinstance(other, Value):
            return self, self.create_constant(other)
        lane_count = max(self.lane_count, other.lane_count)
        return self.broadcast_scalar(lane_count), other.broadcast_scalar(lane_count)

    def broadcast_scalar(self, lane_count: int) -> Value:
        """Return a scalar repeated ``lane_count`` times. A vector is returned unchanged."""
        if self.lane_count or not lane_count:
            return self
        single = self.wrap_value(self.ir_builder.insert_element(ir.VectorType(self.type, 1)(None), self.ir, I32(0)))
        return single.shuffle_lanes([0] * lane_count)

    def shuffle_lanes(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Return the elements at constant ``indices`` of this vector concatenated with ``other``."""
        mask = ir.VectorType(I32, len(indices))(list(indices))
        return self.wrap_value(self.ir_builder.shuffle_vector(self.ir, (self if other is None else other).ir, mask))

    def extract_lane(self, index: int) -> Value:
        """Return one element of a vector."""
        return self.wrap_value(self.ir_builder.extract_element(self.ir, I32(index)))

    def cast_bits(self, ir_type: Any) -> Value:
        """Return the same bits with another type."""
        return self.wrap_value(self.ir_builder.bitcast(self.ir, ir_type))

    def convert_type(self, element_type: Any, *, signed: bool = True) -> Value:
        """Convert each element to ``element_type``. ``signed`` selects how an integer is extended."""
        source_type, builder = get_element_type(self.type), self.ir_builder
        if not isinstance(element_type, ir.IntType):
            opcode = (builder.fptrunc if element_type == F32 else builder.fpext) if self.is_float else builder.sitofp
        elif self.is_float:
            opcode = builder.fptosi
        elif element_type.width < source_type.width:
            opcode = builder.trunc
        else:
            opcode = builder.sext if signed and source_type != I1 else builder.zext
        result_type = ir.VectorType(element_type, self.lane_count) if self.lane_count else element_type
        return self.wrap_value(opcode(self.ir, result_type))

    def call_intrinsic(self, name: str, *operands: Any) -> Value:
        """Call the elementwise intrinsic ``llvm.{name}`` on this value and ``operands`` of the same type."""
        arguments = [self, *(self.match_types(operand)[1] for operand in operands)]
        return call_function(self.ir_builder, f"llvm.{name}.{get_type_suffix(self.type)}", self.type, arguments)

    def select_value(self, if_true: Any, if_false: Any) -> Value:
        """Choose between two values by this condition. Two Python integers give an ``i64``."""
        if isinstance(if_true, Value):
            if_true, if_false = if_true.match_types(if_false)
        elif isinstance(if_false, Value):
            if_false, if_true = if_false.match_types(if_true)
        else:
            if_true, if_false = self.wrap_value(I64(if_true)), self.wrap_value(I64(if_false))
        return self.wrap_value(self.ir_builder.select(self.ir, if_true.ir, if_false.ir))

    def clamp_min(self, bound: Any) -> Value:
        """Return the maximum of this value and ``bound``. A NaN in this value propagates."""
        return (self < bound).select_value(bound, self)

    def clamp_max(self, bound: Any) -> Value:
        """Return the minimum of this value and ``bound``. A NaN in this value propagates."""
        return (self > bound).select_value(bound, self)

    def multiply_add(self, factor: Any, addend: Any) -> Value:
        """Return ``self * factor + addend`` with one rounding."""
        return self.call_intrinsic("fma", factor, addend)

    def reduce_lanes(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Return a vector that has the reduction of all lanes in every lane."""
        result, distance = self.wrap_value(self.ir), self.lane_count // 2
        while distance:
            result = combine(result, result.shuffle_lanes([lane ^ distance for lane in range(self.lane_count)]))
            distance //= 2
        return result

    def create_barrier(self) -> Value:
        """Return this vector through empty inline assembly, across which LLVM moves no other barrier."""
        signature = ir.FunctionType(self.type, [self.type])
        return self.wrap_value(self.ir_builder.asm(signature, "", "=v,0", [self.ir], side_effect=True))

    def has_any_lane(self) -> Value:
        """Return whether any lane of a mask is true."""
        return self.cast_bits(ir.IntType(self.lane_count)) != 0

    def __bool__(self) -> bool:
        raise TypeError(
            "an IR value has no truth value during code generation: use Builder.branch_if or Value.select_value"
        )

    def __neg__(self) -> Value:
        return self.wrap_value((self.ir_builder.fneg if self.is_float else self.ir_builder.neg)(self.ir))

    def __invert__(self) -> Value:
        return self ^ -1

    __add__ = __radd__ = _define_arithmetic("add", "fadd")
    __mul__ = __rmul__ = _define_arithmetic("mul", "fmul")
    __sub__, __rsub__ = _define_arithmetic("sub", "fsub"), _define_arithmetic("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _define_arithmetic("", "fdiv"), _define_arithmetic("", "fdiv", reflected=True)
    __floordiv__, __rfloordiv__ = _define_arithmetic("udiv"), _define_arithmetic("udiv", reflected=True)
    __mod__ = _define_arithmetic("urem")
    __and__ = __rand__ = _define_arithmetic("and_")
    __or__ = __ror__ = _define_arithmetic("or_")
    __xor__ = _define_arithmetic("xor")
    __lshift__, __rshift__ = _define_arithmetic("shl"), _define_arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = (_define_comparison(relation) for relation in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _define_comparison("=="), _define_comparison("!=")  # type: ignore[assignment]


class Variable(Value):
    """A mutable value. Each use reads its current contents, and LLVM keeps it in a register."""

    @property
    def ir(self) -> Any:
        return self.ir_builder.load(self._ir_value)

    @property
    def type(self) -> Any:
        return self._ir_value.allocated_type

    def set_value(self, value: Any) -> None:
        """Assign a new value."""
        self.ir_builder.store(self.match_types(value)[1].ir, self._ir_value)

    def get_value(self) -> Value:
        """Return the current value, which later assignments do not affect."""
        return self.wrap_value(self.ir)


def call_function(ir_builder: Any, name: str, return_type: Any, arguments: Sequence[Value]) -> Value:
    """Call the function ``name`` of the module, declaring it first if necessary."""
    operands, module = [argument.ir for argument in arguments], ir_builder.module
    function = module.globals.get(name)
    if function is None:
        function = ir.Function(module, ir.FunctionType(return_type, [operand.type for operand in operands]), name)
    return Value(ir_builder, ir_builder.call(function, operands))
