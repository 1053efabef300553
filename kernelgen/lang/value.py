"""The one value type: a scalar or a vector, with NumPy's operators.

Python numbers take the type of the value they meet, and scalars are repeated to the width of a vector. The free
functions also take plain ints and fold them, so the same code serves sizes known at build time and at run time.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from llvmlite import ir

from kernelgen.dtypes import BOOL, F32, F64, POINTER, S64, DType

if TYPE_CHECKING:
    from kernelgen.lang.function import Function

I32 = ir.IntType(32)


def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    """Floats narrower than f32 are held as their bits."""
    element = {F32: ir.FloatType(), F64: ir.DoubleType(), POINTER: ir.PointerType()}.get(dtype)
    element = element or ir.IntType(dtype.bits)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def llvm_constant(number: float, dtype: DType) -> Any:
    if dtype == POINTER:
        return ir.Constant(ir.PointerType(), None)
    if dtype == F32:
        with np.errstate(over="ignore"):
            return ir.Constant(ir.FloatType(), float(np.float32(number)))
    if dtype == F64:
        return ir.Constant(ir.DoubleType(), float(number))
    half = 1 << dtype.bits - 1
    return ir.Constant(ir.IntType(dtype.bits), (int(number) + half) % (2 * half) - half)


class Value:
    __slots__ = ("dtype", "f", "ir", "lanes")

    def __init__(self, f: "Function", llvm: Any, dtype: DType, lanes: int = 1) -> None:
        self.f, self.ir, self.dtype, self.lanes = f, llvm, dtype, lanes

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time: use f.when, f.branch or select")

    @property
    def suffix(self) -> str:
        """How the names of LLVM's intrinsics spell this type."""
        element = f"{'f' if self.dtype in (F32, F64) else 'i'}{self.dtype.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def like(self, other: "Operand") -> "Value":
        """`other` with this value's type and at least its width."""
        if not isinstance(other, Value):
            return self.f.const(other, self.dtype, self.lanes)
        if other.dtype != self.dtype:
            raise TypeError(f"{self.dtype} meets {other.dtype}")
        return other.splat(max(self.lanes, other.lanes))

    def apply(self, name: str, *others: "Operand") -> "Value":
        """One of LLVM's overloaded intrinsics, all of whose operands have the type of the result."""
        lanes = max(x.lanes for x in (self, *others) if isinstance(x, Value))
        first = self.splat(lanes)
        return self.f.intrinsic(f"llvm.{name}.{first.suffix}", self.dtype, lanes, first, *map(first.like, others))

    def _binary(self, other: "Operand", floats: str, signed: str, unsigned: str = "") -> "Value":
        if isinstance(other, np.ndarray):
            return NotImplemented
        right = self.like(other)
        name = floats if self.dtype.is_float else signed if self.dtype.kind == "signed" else unsigned or signed
        llvm = getattr(self.f.builder, name)(self.splat(right.lanes).ir, right.ir)
        return Value(self.f, llvm, self.dtype, right.lanes)

    def compare(self, relation: str, other: "Operand") -> "Value":
        """False where either side is NaN, except for `!=`."""
        right, builder = self.like(other), self.f.builder
        if self.dtype.is_float:
            compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if self.dtype.kind == "signed" else builder.icmp_unsigned
        return Value(self.f, compare(relation, self.splat(right.lanes).ir, right.ir), BOOL, right.lanes)

    def __add__(self, other: "Operand") -> "Value":
        """On a pointer, `other` counts bytes."""
        if type(other) is int and other == 0:
            return self
        if self.dtype == POINTER:
            offset = self.f.value(other).to(S64)
            return Value(self.f, self.f.builder.gep(self.ir, [offset.ir], source_etype=ir.IntType(8)), POINTER)
        return self._binary(other, "fadd", "add")

    def __mul__(self, other: "Operand") -> "Value":
        return self if not isinstance(other, Value | np.ndarray) and other == 1 else self._binary(other, "fmul", "mul")

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Operand") -> "Value":
        return self + -other if self.dtype == POINTER else self._binary(other, "fsub", "sub")

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __truediv__(self, other: "Operand") -> "Value":
        return self._binary(other, "fdiv", "")

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __floordiv__(self, other: "Operand") -> "Value":
        """Of integers that are not negative."""
        return self._binary(other, "", "udiv")

    def __rfloordiv__(self, other: int) -> "Value":
        return self.like(other) // self

    def __mod__(self, other: "Operand") -> "Value":
        """Of integers that are not negative."""
        return self._binary(other, "", "urem")

    def __rmod__(self, other: int) -> "Value":
        return self.like(other) % self

    def __and__(self, other: "Operand") -> "Value":
        return self._binary(other, "", "and_")

    def __or__(self, other: "Operand") -> "Value":
        return self._binary(other, "", "or_")

    def __xor__(self, other: "Operand") -> "Value":
        return self._binary(other, "", "xor")

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, other: "Operand") -> "Value":
        return self._binary(other, "", "shl")

    def __rshift__(self, other: "Operand") -> "Value":
        return self._binary(other, "", "ashr", "lshr")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        if self.dtype.is_float:
            return Value(self.f, self.f.builder.fneg(self.ir), self.dtype, self.lanes)
        return 0 - self

    def __abs__(self) -> "Value":
        return self.apply("fabs") if self.dtype.is_float else maximum(self, -self)

    def __lt__(self, other: "Operand") -> "Value":
        return self.compare("<", other)

    def __le__(self, other: "Operand") -> "Value":
        return self.compare("<=", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self.compare(">", other)

    def __ge__(self, other: "Operand") -> "Value":
        return self.compare(">=", other)

    def eq(self, other: "Operand") -> "Value":
        return self.compare("==", other)

    def ne(self, other: "Operand") -> "Value":
        return self.compare("!=", other)

    def is_nan(self) -> "Value":
        return self.ne(self)

    def to(self, dtype: DType) -> "Value":
        """C's cast among integers, bools, pointers, f32 and f64. `widen` and `narrow` convert stored elements."""
        source = self.dtype
        if POINTER in (source, dtype) and source != dtype:
            name = "ptrtoint" if source == POINTER else "inttoptr"
        elif source.is_float and not dtype.is_float:
            name = "fptosi" if dtype.kind == "signed" else "fptoui"
        elif dtype.is_float and not source.is_float:
            name = "sitofp" if source.kind == "signed" else "uitofp"
        elif source.bits == dtype.bits:
            return Value(self.f, self.ir, dtype, self.lanes)
        elif source.bits > dtype.bits:
            name = "fptrunc" if source.is_float else "trunc"
        else:
            name = "fpext" if source.is_float else "sext" if source.kind == "signed" else "zext"
        return Value(self.f, getattr(self.f.builder, name)(self.ir, llvm_type(dtype, self.lanes)), dtype, self.lanes)

    def bitcast(self, dtype: DType) -> "Value":
        """The same bits, in as many lanes of `dtype` as they fill."""
        lanes = self.lanes * self.dtype.bits // dtype.bits
        return Value(self.f, self.f.builder.bitcast(self.ir, llvm_type(dtype, lanes)), dtype, lanes)

    def splat(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"{self.lanes} lanes meet {lanes}")
        undefined = ir.Constant(llvm_type(self.dtype, lanes), ir.Undefined)
        first = Value(self.f, self.f.builder.insert_element(undefined, self.ir, I32(0)), self.dtype, lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `other`, which is zeros if absent."""
        second = self.like(0 if other is None else other)
        if len(lanes) == 1:
            return (self, second)[lanes[0] // self.lanes].lane(lanes[0] % self.lanes)
        if self.lanes == 1:
            return self.splat(2).shuffle([2 * lane for lane in lanes], second.splat(2))
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), [I32(lane) for lane in lanes])
        return Value(self.f, self.f.builder.shuffle_vector(self.ir, second.ir, mask), self.dtype, len(lanes))

    def resize(self, lanes: int) -> "Value":
        """Cut, or filled up with zeros."""
        return self if lanes == self.lanes else self.shuffle([min(lane, self.lanes) for lane in range(lanes)])

    def lane(self, index: "Int") -> "Value":
        if self.lanes == 1:
            return self
        return Value(self.f, self.f.builder.extract_element(self.ir, self.f.value(index).ir), self.dtype)

    def with_lane(self, index: "Int", scalar: "Value") -> "Value":
        llvm = self.f.builder.insert_element(self.ir, scalar.ir, self.f.value(index).ir)
        return Value(self.f, llvm, self.dtype, self.lanes)


Int = int | Value
Bool = bool | Value
Operand = float | Value


def _spelled(llvm: Any, text: str) -> Any:
    """A constant from its text, which llvmlite's constructor would take for the value of each lane."""
    result = ir.FormattedConstant(I32, text)
    result.type = llvm
    return result


def constant(f: "Function", numbers: float | Sequence[float], dtype: DType, lanes: int) -> Value:
    if isinstance(numbers, Sequence):
        lanes = len(numbers)
        if lanes > 1:
            elements = ", ".join(str(llvm_constant(number, dtype)) for number in numbers)
            return Value(f, _spelled(llvm_type(dtype, lanes), f"<{elements}>"), dtype, lanes)
        numbers = numbers[0]
    scalar = llvm_constant(numbers, dtype)
    llvm = scalar if lanes == 1 else _spelled(llvm_type(dtype, lanes), f"splat ({scalar})")
    return Value(f, llvm, dtype, lanes)


@overload
def select(condition: Value, yes: Operand, no: Operand) -> Value: ...
@overload
def select(condition: Bool, yes: Value, no: Value) -> Value: ...
@overload
def select(condition: Bool, yes: Int, no: Int) -> Int: ...
def select(condition: Bool, yes: Operand, no: Operand) -> Operand:
    if not isinstance(condition, Value):
        return yes if condition else no
    model = no if isinstance(no, Value) else condition.f.value(yes)
    first = model.splat(max(model.lanes, condition.lanes)).like(yes)
    llvm = condition.f.builder.select(condition.ir, first.ir, first.like(no).ir)
    return Value(condition.f, llvm, first.dtype, first.lanes)


def _extreme(a: Operand, b: Operand, which: str) -> Operand:
    if not isinstance(a, Value):
        return _extreme(b, a, which) if isinstance(b, Value) else {"min": min, "max": max}[which](a, b)
    if a.dtype.is_float:  # in this form it is one instruction on x86
        return select(a > b if which == "min" else a < b, b, a)
    return a.apply(f"{'s' if a.dtype.kind == 'signed' else 'u'}{which}", b)


@overload
def minimum(a: int, b: int) -> int: ...
@overload
def minimum(a: Value, b: Operand) -> Value: ...
@overload
def minimum(a: Int, b: Int) -> Int: ...
def minimum(a: Operand, b: Operand) -> Operand:
    """`a` where either is NaN."""
    return _extreme(a, b, "min")


@overload
def maximum(a: int, b: int) -> int: ...
@overload
def maximum(a: Value, b: Operand) -> Value: ...
@overload
def maximum(a: Int, b: Int) -> Int: ...
def maximum(a: Operand, b: Operand) -> Operand:
    """`a` where either is NaN."""
    return _extreme(a, b, "max")


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    """NaN stays NaN."""
    return minimum(maximum(x, low), high)


def known(x: Int, number: int) -> bool:
    """Whether `x` is that number at build time."""
    return isinstance(x, int) and x == number


def equal(a: Int, b: Int) -> Bool:
    return a.eq(b) if isinstance(a, Value) else b.eq(a) if isinstance(b, Value) else a == b


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Int, b: Int) -> Int: ...
def ceil_div(a: Int, b: Int) -> Int:
    return (a + (b - 1)) // b


@overload
def round_up(a: int, b: int) -> int: ...
@overload
def round_up(a: Int, b: Int) -> Int: ...
def round_up(a: Int, b: Int) -> Int:
    return ceil_div(a, b) * b


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """a × b + c: rounded once where the target has the instruction, else twice."""
    target = a.f.target
    return a.apply("fma", b, c) if target.arch != "x86_64" or target.has("fma") else a * b + c
