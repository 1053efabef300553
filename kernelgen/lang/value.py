"""The one value type: a scalar or a vector, with NumPy's operators.

Python numbers take the type of the value they meet, and scalars are repeated to the width of a vector.

A size may be a plain int or a value, so an operator on values either agrees with Python's on ints or raises an error.
Python needs `==` to give a bool, so values are compared with `equal`, `eq` and `ne`.
"""

from collections.abc import Sequence
from numbers import Number
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from kernelgen.hardware.dtypes import BOOL, F32, F64, POINTER, S64, DType
from kernelgen.lang.bounds import ANY_S64, Bounds, of_instruction, outcome
from kernelgen.lang.builder import IrValue
from kernelgen.lang.spelling import llvm_mask, llvm_type
from kernelgen.lang.sums import LazySum

if TYPE_CHECKING:  # a value names the function that it belongs to, and a function makes values
    from kernelgen.lang.function import Function

_RELATIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_DIVISIONS = ("udiv", "sdiv", "srem")  # they trap on a divisor of 0


class Value:
    __slots__ = ("_source", "dtype", "f", "is_size", "lanes")

    def __init__(self, f: "Function", source: IrValue | LazySum, dtype: DType, lanes: int = 1) -> None:
        self.f = f
        self._source = source
        self.dtype = dtype
        self.lanes = lanes
        self.is_size = dtype is S64 and lanes == 1  # such values are folded, and know their bounds

    @property
    def ir(self) -> IrValue:
        """This value for an instruction that is written next."""
        source = self._source
        return source.computed(self.f.builder) if isinstance(source, LazySum) else source

    @property
    def is_in_scope(self) -> bool:
        """False once the branch or the loop that computed it has ended."""
        return self._source.is_in_scope

    @property
    def bounds(self) -> Bounds:
        """The lowest and the highest that a size can be."""
        return self._source.bounds

    @property
    def number(self) -> int | None:
        """The number that a size or a condition has turned out to be at build time, if any."""
        low, high = self._source.bounds
        return low if low == high else None

    @property
    def _sum(self) -> LazySum:
        source = self._source
        if isinstance(source, LazySum):
            return source
        if self.dtype is POINTER:
            return LazySum(0, (), source)
        low, high = source.bounds
        return LazySum(low) if low == high else LazySum(0, ((source, 1),))

    def within(self, low: int, high: int) -> "Value":
        """The same size, which the caller promises to be within these bounds. Nothing checks that."""
        x = self.ir
        bounds = max(low, x.bounds[0]), min(high, x.bounds[1])
        return Value(self.f, IrValue(x.type, x.name, x.level, x.scope, bounds), S64)

    def _of_sum(self, total: LazySum) -> "Value":
        builder = self.f.builder
        return Value(self.f, total if builder.rearranges else total.computed(builder), self.dtype)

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
        return other if other.lanes >= self.lanes else other.splat(self.lanes)

    def apply(self, name: str, *others: "Numeric", bounds: Bounds = ANY_S64) -> "Value":
        """Call one of LLVM's overloaded intrinsics, all of whose operands have the type of the result."""
        first = self
        for other in others:
            if isinstance(other, Value) and other.lanes > first.lanes:
                first = first.splat(other.lanes)
        operands = [first.ir, *[first.like(other).ir for other in others]]
        result = self.f.call_intrinsic(f"llvm.{name}.{first.suffix}", operands[0].type, operands, bounds)
        return Value(self.f, result, self.dtype, first.lanes)

    def require_fit(self, other: "Numeric") -> None:
        """Refuses a number that would wrap into this type, for the operations where that changes the answer."""
        if isinstance(other, Value) or not self.dtype.is_integer or self.dtype == S64:  # no size reaches 2**63
            return
        if not self.dtype.low <= other <= self.dtype.high:
            raise OverflowError(f"{other} is outside the range of {self.dtype}")

    def _binary(self, other: "Numeric", floats: str, signed: str, unsigned: str = "") -> "Value":
        """The strings name LLVM's instruction for each kind of type."""
        if isinstance(other, np.ndarray):
            return NotImplemented
        right = self.like(other)
        if self.dtype.is_float:
            name = floats
        elif self.dtype.kind == "signed":
            name = signed
        else:
            name = unsigned or signed
        if not name or (self.dtype == BOOL and name not in ("and", "or", "xor")):
            raise TypeError(f"{self.dtype} does not have this operator: convert it with .to first")
        builder = self.f.builder
        x, y = self.splat(right.lanes).ir, right.ir
        is_safe = name not in _DIVISIONS or y.bounds[0] > 0 or (not isinstance(other, Value) and other > 0)
        level = max(x.level, y.level) if is_safe else builder.level
        bounds = of_instruction(name, x.bounds, y.bounds) if right.is_size else ANY_S64
        result = builder.pure(x.type, f"{name} {x.type} {x.name}, {y.name}", level, bounds)
        return Value(self.f, result, self.dtype, right.lanes)

    def compare(self, relation: str, other: "Numeric") -> "Value":
        """The result is false where either side is NaN, except for `!=`."""
        is_equality = relation in ("==", "!=")
        if not is_equality:  # the others may compare with a pattern of bits
            self.require_fit(other)
        right = self.like(other)
        if right.is_size and (decided := outcome(relation, self.bounds, right.bounds)) is not None:
            return self.f.const(decided, BOOL)
        if self.dtype.is_float:
            name = "fcmp u" if relation == "!=" else "fcmp o"
        elif is_equality:
            name = "icmp "
        else:
            name = "icmp s" if self.dtype.kind == "signed" else "icmp u"
        x, y = self.splat(right.lanes).ir, right.ir
        text = f"{name}{_RELATIONS[relation]} {x.type} {x.name}, {y.name}"
        return self._computed(text, max(x.level, y.level), BOOL, right.lanes)

    def _computed(self, text: str, level: int, dtype: DType, lanes: int) -> "Value":
        return Value(self.f, self.f.builder.pure(llvm_type(dtype, lanes), text, level), dtype, lanes)

    def __add__(self, other: "Numeric") -> "Value":
        """On a pointer, `other` counts bytes."""
        if type(other) is int:
            if other == 0:
                return self
            if self.dtype is POINTER or self.is_size:
                return self._of_sum(self._sum.shifted(other))
        if self.dtype is POINTER:
            other = self.f.value(other).to(S64)
        elif not (self.is_size and isinstance(other, Value) and other.is_size):
            return self._binary(other, "fadd", "add")
        return self._of_sum(self._sum.plus(other._sum, self.f.builder))

    def __mul__(self, other: "Numeric") -> "Value":
        if not isinstance(other, Value | np.ndarray) and other == 1:
            return self
        if self.is_size:
            if type(other) is int:
                return self._of_sum(self._sum.times(other))
            if isinstance(other, Value) and other.is_size:
                for factor, rest in ((other.number, self), (self.number, other)):
                    if factor is not None:
                        return rest * factor
        return self._binary(other, "fmul", "mul")

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Numeric") -> "Value":
        is_size = type(other) is int or (isinstance(other, Value) and other.is_size)
        if self.dtype is POINTER or (self.is_size and is_size):
            return self + -other
        return self._binary(other, "fsub", "sub")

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
        other = self._plain(other)
        if isinstance(other, int) and self.is_size and self.number is not None:
            return self.like(self.number // other)
        if _is_power_of_two(other):
            return self >> (other.bit_length() - 1)
        if _is_positive(other) and self.bounds[0] >= 0:
            return self._binary(other, "", "udiv")
        if _is_positive(other):
            sign = self.dtype.bits - 1
            if isinstance(other, Value):  # after an xor, LLVM would not try the CPU's quicker division of 32 bits
                return self._binary(other, "", "sdiv") + (self._binary(other, "", "srem") >> sign)
            ones = self >> sign  # for a negative x, x // d is ~(~x // d), and ~x is not negative
            return (self ^ ones)._binary(other, "", "udiv") ^ ones
        rest = self._binary(other, "", "srem")
        return self._binary(other, "", "sdiv") - _rounded_up(rest, other).to(self.dtype)

    def _plain(self, other: "Numeric") -> "Numeric":
        """A size that has turned out to be a number other than 0 becomes an int."""
        return (other.number or other) if self.is_size and isinstance(other, Value) and other.is_size else other

    def __rfloordiv__(self, other: int) -> "Value":
        self.require_fit(other)
        return self.like(other) // self

    def __mod__(self, other: "Numeric") -> "Value":
        """The remainder has the divisor's sign, as Python's does."""
        self.require_fit(other)
        other = self._plain(other)
        if isinstance(other, int) and self.is_size and self.number is not None:
            return self.like(self.number % other)
        if _is_power_of_two(other):
            return self & (other - 1)
        if isinstance(other, int) or _is_positive(other) or self.dtype.kind != "signed":
            return self - self // other * other
        rest = self._binary(other, "", "srem")
        return _rounded_up(rest, other).choose(rest + other, rest)

    def __rmod__(self, other: int) -> "Value":
        self.require_fit(other)
        return self.like(other) % self

    def __and__(self, other: "Numeric") -> "Value":
        if self.dtype is BOOL and (settled := self._settled(other, deciding=0)) is not None:
            return settled
        return self._binary(other, "", "and")

    def __or__(self, other: "Numeric") -> "Value":
        if self.dtype is BOOL and (settled := self._settled(other, deciding=1)) is not None:
            return settled
        return self._binary(other, "", "or")

    def _settled(self, other: "Numeric", deciding: int) -> "Value | None":
        """The result of `&` or `|` on two conditions, if either is known. One that is `deciding` is the result."""
        right = self.like(other)
        for known, rest in ((self, right), (right, self)):
            if known.number is not None:
                return (known if known.number == deciding else rest).splat(right.lanes)
        return None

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
        if type(count) is int and count == 0 and self.dtype.is_integer:
            return self
        return self._binary(count, "", signed, unsigned)

    def __invert__(self) -> "Value":
        if self.dtype is BOOL and self.number is not None:
            return self.like(not self.number)
        return self ^ -1

    def __neg__(self) -> "Value":
        if self.dtype.is_float:
            x = self.ir
            return self._computed(f"fneg {x}", x.level, self.dtype, self.lanes)
        return self * -1 if self.is_size else 0 - self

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

    def choose(self, yes: "Value", no: "Value") -> "Value":
        """One of two values of one type, by this condition. `select` also takes plain numbers."""
        if self.number is not None:
            return yes if self.number else no
        condition, x, y = self.ir, yes.ir, no.ir
        text = f"select {condition}, {x}, {y}"
        bounds = (min(x.bounds[0], y.bounds[0]), max(x.bounds[1], y.bounds[1])) if yes.is_size else ANY_S64
        result = self.f.builder.pure(x.type, text, max(condition.level, x.level, y.level), bounds)
        return Value(self.f, result, yes.dtype, yes.lanes)

    def to(self, dtype: DType) -> "Value":
        """C's cast among integers, bools, pointers, f32 and f64. For the other floats, use `widen` and `narrow`."""
        source = self.dtype
        if dtype is source:
            return self
        if dtype == BOOL:
            return self.ne(0)
        if POINTER in (source, dtype):
            name = "ptrtoint" if source == POINTER else "inttoptr"
        elif source.is_float and not dtype.is_float:
            name = "fptosi" if dtype.kind == "signed" else "fptoui"
        elif dtype.is_float and not source.is_float:
            name = "sitofp" if source.kind == "signed" else "uitofp"
        elif source.bits == dtype.bits:
            return self.bitcast(dtype)
        elif source.bits > dtype.bits:
            name = "fptrunc" if source.is_float else "trunc"
        elif source.is_float:
            name = "fpext"
        else:
            name = "sext" if source.kind == "signed" else "zext"
        return Value(self.f, self.cast(name, llvm_type(dtype, self.lanes)), dtype, self.lanes)

    def cast(self, name: str, to: str) -> IrValue:
        """Writes one of LLVM's conversions."""
        x = self.ir
        return self.f.builder.pure(to, f"{name} {x.type} {x.name} to {to}", x.level)

    def bitcast(self, dtype: DType) -> "Value":
        """The same bits, in as many lanes of `dtype` as they fill."""
        if dtype is self.dtype:
            return self
        lanes = self.lanes * self.dtype.bits // dtype.bits
        x, to = self.ir, llvm_type(dtype, lanes)
        same = IrValue(to, x.name, x.level, x.scope)  # without the bounds, which hold for the old type
        return Value(self.f, same if x.type == to else self.cast("bitcast", to), dtype, lanes)

    def splat(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"{self.lanes} lanes meet {lanes}")
        x, vector = self.ir, llvm_type(self.dtype, lanes)
        if x.is_literal:
            return Value(self.f, IrValue(vector, f"splat ({x})"), self.dtype, lanes)
        first = self.f.builder.pure(vector, f"insertelement {vector} poison, {x.type} {x.name}, i64 0", x.level)
        text = f"shufflevector {vector} {first.name}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self._computed(text, x.level, self.dtype, lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `other`, which is zeros if absent."""
        second = self.like(0 if other is None else other)
        if len(lanes) == 1:
            source = self if lanes[0] < self.lanes else second
            return source.lane(lanes[0] % self.lanes)
        if self.lanes == 1:
            return self.splat(2).shuffle([2 * lane for lane in lanes], second.splat(2))
        x, y = self.ir, second.ir
        text = f"shufflevector {x}, {y}, {llvm_mask(tuple(lanes))}"
        return self._computed(text, max(x.level, y.level), self.dtype, len(lanes))

    def resize(self, lanes: int) -> "Value":
        """The first `lanes` lanes, with zeros in any that this vector lacks."""
        return self if lanes == self.lanes else self.shuffle([min(lane, self.lanes) for lane in range(lanes)])

    def lane(self, index: "Int") -> "Value":
        if self.lanes == 1:
            return self
        x, place = self.ir, self.f.value(index).ir
        return self._computed(f"extractelement {x}, {place}", max(x.level, place.level), self.dtype, 1)


Int = int | Value
Bool = bool | Value
Numeric = float | Value


def _is_power_of_two(x: Numeric) -> TypeGuard[int]:
    return isinstance(x, int) and x > 0 and x.bit_count() == 1


def _is_positive(x: Numeric) -> bool:
    return x.bounds[0] > 0 if isinstance(x, Value) else isinstance(x, int) and x > 0


def _rounded_up(rest: Value, divisor: Numeric) -> Value:
    """Whether the CPU's division, which rounds towards zero and left `rest`, gave one more than Python's."""
    return rest.ne(0) & ((rest ^ divisor) < 0)
