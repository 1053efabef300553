"""The one value type: a scalar or a vector, with NumPy's operators.

Python numbers take the type of the value they meet, and scalars are repeated to the width of a vector.

A size may be a plain int or a value, so an operator on values either agrees with Python's on ints or raises an error.
Python needs `==` to give a bool, so values are compared with `equal`, `eq` and `ne`.
"""

from collections.abc import Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from llvmlite import ir

from kernelgen.hardware.dtypes import BOOL, F32, F64, POINTER, S64, DType

if TYPE_CHECKING:  # a value names the function that it belongs to, and a function makes values
    from kernelgen.lang.function import Function

I32 = ir.IntType(32)


def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    """The type of a scalar or a vector in LLVM. Floats narrower than f32 are held as their bits."""
    element = {F32: ir.FloatType(), F64: ir.DoubleType(), POINTER: ir.PointerType()}.get(dtype)
    element = element or ir.IntType(dtype.bits)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def llvm_constant(number: float, dtype: DType) -> Any:
    """An int wraps into an integer type, and gives the bits of a float narrower than f32."""
    if dtype == F32:
        with np.errstate(over="ignore"):
            return ir.Constant(ir.FloatType(), float(np.float32(number)))
    if dtype == F64:
        return ir.Constant(ir.DoubleType(), float(number))
    only_zero_fits = dtype == POINTER or (dtype.is_float and isinstance(number, float))
    if number != int(number) or (only_zero_fits and number != 0):
        raise TypeError(f"{number} is not a constant of type {dtype}")
    if dtype == POINTER:
        return ir.Constant(ir.PointerType(), None)
    half = 1 << (dtype.bits - 1)
    return ir.Constant(ir.IntType(dtype.bits), (int(number) + half) % (2 * half) - half)


class Value:
    __slots__ = ("dtype", "f", "ir", "lanes")

    def __init__(self, f: "Function", llvm: Any, dtype: DType, lanes: int = 1) -> None:
        self.f = f
        self.ir = llvm
        self.dtype = dtype
        self.lanes = lanes

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time: use f.when, f.branch or select")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Value | Number):
            raise TypeError("== and != cannot compare a runtime value: use equal, .eq or .ne, or known at build time")
        return NotImplemented

    __hash__ = object.__hash__

    @property
    def suffix(self) -> str:
        """How the names of LLVM's intrinsics spell this type."""
        element = f"{'f' if self.dtype in (F32, F64) else 'i'}{self.dtype.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def like(self, other: "Numeric") -> "Value":
        """`other` with this value's type and at least its width."""
        if not isinstance(other, Value):
            return self.f.const(other, self.dtype, self.lanes)
        if other.dtype != self.dtype:
            raise TypeError(f"{self.dtype} meets {other.dtype}")
        return other.splat(max(self.lanes, other.lanes))

    def apply(self, name: str, *others: "Numeric") -> "Value":
        """Call one of LLVM's overloaded intrinsics, all of whose operands have the type of the result."""
        lanes = max(x.lanes for x in (self, *others) if isinstance(x, Value))
        first = self.splat(lanes)
        return self.f.intrinsic(f"llvm.{name}.{first.suffix}", self.dtype, lanes, first, *map(first.like, others))

    def require_fit(self, other: "Numeric") -> None:
        """Refuses a number that would wrap into this type, for the operations where that changes the answer."""
        if isinstance(other, Value) or not self.dtype.is_integer or self.dtype == S64:  # no size reaches 2**63
            return
        if not self.dtype.low <= other <= self.dtype.high:
            raise OverflowError(f"{other} is outside the range of {self.dtype}")

    def _binary(self, other: "Numeric", floats: str, signed: str, unsigned: str = "") -> "Value":
        """The strings name the method of llvmlite's builder for each kind of type."""
        if isinstance(other, np.ndarray):
            return NotImplemented
        right = self.like(other)
        if self.dtype.is_float:
            name = floats
        elif self.dtype.kind == "signed":
            name = signed
        else:
            name = unsigned or signed
        if not name or (self.dtype == BOOL and name not in ("and_", "or_", "xor")):
            raise TypeError(f"{self.dtype} does not have this operator: convert it with .to first")
        llvm = getattr(self.f.builder, name)(self.splat(right.lanes).ir, right.ir)
        return Value(self.f, llvm, self.dtype, right.lanes)

    def compare(self, relation: str, other: "Numeric") -> "Value":
        """The result is false where either side is NaN, except for `!=`."""
        if relation not in ("==", "!="):  # these may compare with a pattern of bits
            self.require_fit(other)
        right = self.like(other)
        builder = self.f.builder
        if self.dtype.is_float:
            compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if self.dtype.kind == "signed" else builder.icmp_unsigned
        return Value(self.f, compare(relation, self.splat(right.lanes).ir, right.ir), BOOL, right.lanes)

    def __add__(self, other: "Numeric") -> "Value":
        """On a pointer, `other` counts bytes."""
        if type(other) is int and other == 0:
            return self
        if self.dtype == POINTER:
            offset = self.f.value(other).to(S64)
            return Value(self.f, self.f.builder.gep(self.ir, [offset.ir], source_etype=ir.IntType(8)), POINTER)
        return self._binary(other, "fadd", "add")

    def __mul__(self, other: "Numeric") -> "Value":
        if not isinstance(other, Value | np.ndarray) and other == 1:
            return self
        return self._binary(other, "fmul", "mul")

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Numeric") -> "Value":
        return self + -other if self.dtype == POINTER else self._binary(other, "fsub", "sub")

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __truediv__(self, other: "Numeric") -> "Value":
        return self._binary(other, "fdiv", "")

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __floordiv__(self, other: "Numeric") -> "Value":
        """Rounds down, as Python's does."""
        self.require_fit(other)
        if isinstance(other, int) and other == 0:
            raise ZeroDivisionError("a runtime value is divided by 0")
        if self.dtype.kind != "signed":
            return self._binary(other, "", "udiv")
        if _is_power_of_two(other):
            return self >> (other.bit_length() - 1)
        if isinstance(other, int) and other > 0:  # for a negative x, x // d is ~(~x // d), and ~x is not negative
            sign = self >> (self.dtype.bits - 1)
            return (self ^ sign)._binary(other, "", "udiv") ^ sign
        rest = self._binary(other, "", "srem")
        return self._binary(other, "", "sdiv") - _rounded_up(rest, other).to(self.dtype)

    def __rfloordiv__(self, other: int) -> "Value":
        self.require_fit(other)
        return self.like(other) // self

    def __mod__(self, other: "Numeric") -> "Value":
        """The remainder has the divisor's sign, as Python's does."""
        self.require_fit(other)
        if _is_power_of_two(other):
            return self & (other - 1)
        if isinstance(other, int) or self.dtype.kind != "signed":
            return self - self // other * other
        rest = self._binary(other, "", "srem")
        llvm = self.f.builder.select(_rounded_up(rest, other).ir, (rest + other).ir, rest.ir)
        return Value(self.f, llvm, self.dtype, rest.lanes)

    def __rmod__(self, other: int) -> "Value":
        self.require_fit(other)
        return self.like(other) % self

    def __and__(self, other: "Numeric") -> "Value":
        return self._binary(other, "", "and_")

    def __or__(self, other: "Numeric") -> "Value":
        return self._binary(other, "", "or_")

    def __xor__(self, other: "Numeric") -> "Value":
        return self._binary(other, "", "xor")

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, other: "Numeric") -> "Value":
        return self._shift(other, "shl", "shl")

    def __rshift__(self, other: "Numeric") -> "Value":
        return self._shift(other, "ashr", "lshr")

    def _shift(self, count: "Numeric", signed: str, unsigned: str) -> "Value":
        """LLVM leaves the result undefined unless the count is below the type's width."""
        if not isinstance(count, Value) and not 0 <= count < self.dtype.bits:
            raise OverflowError(f"{self.dtype} cannot be shifted by {count}")
        return self._binary(count, "", signed, unsigned)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        if self.dtype.is_float:
            return Value(self.f, self.f.builder.fneg(self.ir), self.dtype, self.lanes)
        return 0 - self

    def __abs__(self) -> "Value":
        if self.dtype.is_float:
            return self.apply("fabs")
        return self.apply("smax", -self) if self.dtype.kind == "signed" else self

    def __lt__(self, other: "Numeric") -> "Value":
        return self.compare("<", other)

    def __le__(self, other: "Numeric") -> "Value":
        return self.compare("<=", other)

    def __gt__(self, other: "Numeric") -> "Value":
        return self.compare(">", other)

    def __ge__(self, other: "Numeric") -> "Value":
        return self.compare(">=", other)

    def eq(self, other: "Numeric") -> "Value":
        return self.compare("==", other)

    def ne(self, other: "Numeric") -> "Value":
        return self.compare("!=", other)

    def is_nan(self) -> "Value":
        return self.ne(self)

    def to(self, dtype: DType) -> "Value":
        """C's cast among integers, bools, pointers, f32 and f64. For the other floats, use `widen` and `narrow`."""
        source = self.dtype
        if dtype == BOOL and source != BOOL:
            return self.ne(0)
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
        elif source.is_float:
            name = "fpext"
        else:
            name = "sext" if source.kind == "signed" else "zext"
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
            source = self if lanes[0] < self.lanes else second
            return source.lane(lanes[0] % self.lanes)
        if self.lanes == 1:
            return self.splat(2).shuffle([2 * lane for lane in lanes], second.splat(2))
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), [I32(lane) for lane in lanes])
        return Value(self.f, self.f.builder.shuffle_vector(self.ir, second.ir, mask), self.dtype, len(lanes))

    def resize(self, lanes: int) -> "Value":
        """The first `lanes` lanes, with zeros in any that this vector lacks."""
        return self if lanes == self.lanes else self.shuffle([min(lane, self.lanes) for lane in range(lanes)])

    def lane(self, index: "Int") -> "Value":
        if self.lanes == 1:
            return self
        return Value(self.f, self.f.builder.extract_element(self.ir, self.f.value(index).ir), self.dtype)


Int = int | Value
Bool = bool | Value
Numeric = float | Value


def _is_power_of_two(x: Numeric) -> TypeGuard[int]:
    return isinstance(x, int) and x > 0 and x.bit_count() == 1


def _rounded_up(rest: Value, divisor: Numeric) -> Value:
    """Whether the CPU's division, which rounds towards zero and left `rest`, gave one more than Python's."""
    return rest.ne(0) & ((rest ^ divisor) < 0)
