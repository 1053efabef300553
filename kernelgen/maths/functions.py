"""Every elementwise function of a formula or an epilogue, on values of any type and width. None of them can trap."""

import operator
from collections.abc import Callable, Sequence

from kernelgen.hardware.dtypes import BOOL, DTYPES, F32, F64, S32, S64, U64, DType, unsigned
from kernelgen.lang import Value, clamp, fma, maximum, minimum, narrow, narrow_exactly, rint, select, widen
from kernelgen.maths import coarse, doubles, singles


def working_type(name: str) -> DType:
    """The type in which values of the named one are held between operations."""
    if name == "bool":
        return BOOL
    return F32 if name in ("f16", "bf16") else DTYPES[name]


def cast(x: Value, name: str) -> Value:
    """Convert a value. A float that becomes an integer is truncated, clamped to s32 or a wider type, and 0 if NaN."""
    dtype = working_type(name)
    if name in ("f16", "bf16"):
        return widen(narrow_exactly(x.to(F32), DTYPES[name]))
    if x.dtype.is_float and dtype.is_integer:
        wide = next(each for each in (S32, S64, U64) if dtype.high <= each.high)
        precision = 24 if x.dtype == F32 else 53
        highest = wide.high + 1 - max((wide.high + 1) >> precision, 1)  # the last float that is in range
        return clamp(select(x.is_nan(), 0, x), float(wide.low), float(highest)).to(wide).to(dtype)
    return x.to(dtype)


def convert(op: str, x: Value, source: str, name: str) -> Value:
    """Cast, bitcast or saturate a value of the type `source`. To saturate is to round to the nearest in range."""
    if op == "cast":
        return cast(x, name)
    if op == "saturate":
        narrowed = narrow(x.to(F32), DTYPES[name])
        return widen(narrowed) if name in ("f16", "bf16") else narrowed
    if source in ("f16", "bf16"):
        x = narrow_exactly(x, DTYPES[source])
    bits = x.bitcast(DTYPES[name])
    return widen(bits) if name in ("f16", "bf16") else bits


def _divide(x: Value, y: Value) -> Value:
    """Integers round towards zero, and give 0 for a divisor of 0, which a graph checks for beforehand."""
    if x.dtype.is_float:
        return x / y
    a, b = (abs(each).to(unsigned(x.dtype.bits)) for each in (x, y))
    quotient = select(b.eq(0), 0, a // maximum(b, 1)).to(x.dtype)
    return select((x < 0) ^ (y < 0), -quotient, quotient)


def _remainder(x: Value, y: Value) -> Value:
    """The remainder that has the sign of x."""
    if x.dtype.is_float:
        return _in_doubles(doubles.remainder)(x, y)
    return select(y.eq(0), 0, x - _divide(x, y) * y)


def _modulo(x: Value, y: Value) -> Value:
    """The remainder that has the sign of y."""
    rest = _remainder(x, y)
    rest = select(rest.ne(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)
    return rest.apply("copysign", y) if x.dtype.is_float else rest


def _shift(x: Value, count: Value, left: bool) -> Value:
    """A count beyond the type's width shifts every bit out."""
    bits = count.to(unsigned(x.dtype.bits))
    last = x.dtype.bits - 1
    within = minimum(bits, last).to(x.dtype)
    shifted = x << within if left else x >> within
    return shifted if x.dtype.kind == "signed" and not left else select(bits > last, 0, shifted)


def _extreme(x: Value, y: Value, pick: Callable[[Value, Value], Value]) -> Value:
    return select(y.is_nan(), y, pick(x, y)) if x.dtype.is_float else pick(x, y)


def _in_doubles(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: function(*(x.to(F64) for x in operands)).to(operands[0].dtype)


def _by_type(single: Callable[..., Value], double: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: single(*operands) if operands[0].dtype == F32 else double(*operands)


# name: the function, and about how many instructions it takes. `singles.ELTWISE` has more, for f32 alone.
_FUNCTIONS: dict[str, tuple[Callable[..., Value], int]] = {
    "add": (operator.add, 1),
    "sub": (operator.sub, 1),
    "mul": (operator.mul, 1),
    "fma": (fma, 1),
    "div": (_divide, 1),
    "floor_div": (lambda x, y: x // maximum(y, 1), 20),  # of indices
    "inside": (lambda x, size: maximum(minimum(x, size - 1), 0), 1),  # clamps an index to an axis of that size
    "remainder": (_remainder, 30),
    "mod": (_modulo, 30),
    "neg": (operator.neg, 1),
    "abs": (abs, 1),
    "min": (lambda x, y: _extreme(x, y, minimum), 1),
    "max": (lambda x, y: _extreme(x, y, maximum), 1),
    "smaller": (minimum, 1),  # these two give their first operand if either is NaN
    "larger": (maximum, 1),
    "equal": (Value.eq, 1),
    "less": (operator.lt, 1),
    "at_most": (operator.le, 1),
    "where": (select, 1),
    "not": (operator.invert, 1),
    "and": (operator.and_, 1),
    "or": (operator.or_, 1),
    "xor": (operator.xor, 1),
    "shift_left": (lambda x, y: _shift(x, y, left=True), 3),
    "shift_right": (lambda x, y: _shift(x, y, left=False), 3),
    "floor": (lambda x: x.apply("floor"), 1),
    "ceil": (lambda x: x.apply("ceil"), 1),
    "round": (rint, 1),
    "sqrt": (lambda x: x.apply("sqrt"), 4),
    "exp": (_by_type(singles.exp, doubles.exp), 18),
    "exp_of_negative": (_by_type(singles.exp_of_negative, doubles.exp), 11),
    "log": (_by_type(singles.log, doubles.log), 22),
    "tanh": (_by_type(singles.tanh, doubles.tanh), 20),
    "logistic": (_by_type(singles.logistic, lambda x: 1.0 / (doubles.exp(-x) + 1.0)), 22),
    "erf": (_by_type(singles.erf, doubles.erf), 20),
    "sin": (_in_doubles(doubles.sin), 60),
    "cos": (_in_doubles(lambda x: doubles.sin(x, 1)), 60),
    "atan": (_in_doubles(doubles.atan), 200),
    "expm1": (_in_doubles(doubles.expm1), 80),
    "log1p": (_in_doubles(doubles.log1p), 100),
    "power": (_by_type(_in_doubles(doubles.power), doubles.exact_power), 140),
    **coarse.FUNCTIONS,
}


def compute(name: str, operands: Sequence[Value], alpha: float = 0, beta: float = 0) -> Value:
    lanes = max(x.lanes for x in operands)
    operands = [x.splat(lanes) for x in operands]
    if name in _FUNCTIONS:
        return _FUNCTIONS[name][0](*operands)
    return singles.ELTWISE[name][0](operands[0], alpha, beta)


def cost(name: str) -> int:
    """About how many instructions a function or a conversion takes."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name][1]
    if name in singles.ELTWISE:
        return singles.ELTWISE[name][1]
    return 4 if name == "saturate" else 1


def is_long(name: str) -> bool:
    """True for a long chain of dependent instructions, which is quick only on several vectors side by side."""
    return cost(name) > 10
