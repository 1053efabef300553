"""Arithmetic, logic and casts."""

import functools
import math
from collections.abc import Callable

import numpy as np

from kernelgen.graph.halves import converted, unrounded
from kernelgen.graph.operators.call import OPERATORS, Call, operator
from kernelgen.graph.primitives import apply, where
from kernelgen.graph.values import as_divisor
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.ir.errors import Refused
from kernelgen.ir.folding import NUMPY_TYPES
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import reshape

_SAME = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Neg": "neg", "Abs": "abs", "Sqrt": "sqrt", "Exp": "exp",
    "Log": "log", "Erf": "erf", "Sin": "sin", "Cos": "cos", "Atan": "atan",
    "Expm1": "expm1", "Log1p": "log1p", "Floor": "floor", "Ceil": "ceil", "Round": "round", "Equal": "equal",
    "Less": "less", "LessOrEqual": "at_most", "Where": "where", "Not": "not", "And": "and", "Or": "or", "Xor": "xor",
    "BitwiseNot": "not", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor",
}  # fmt: skip


@operator(*_SAME)
def _same(n: Call, *inputs: Tensor) -> Tensor:
    return apply(_SAME[n.node.op], *inputs)


def _precisely(formula: Callable[[Tensor], Tensor]) -> Callable[[Call, Tensor], Tensor]:
    return lambda _, x: formula(x.to("f64")).to(x.dtype)


def _cast(x: Tensor, dtype: str) -> Tensor:
    return x if dtype == x.dtype else converted(x, dtype)


def sqrt(x: Tensor) -> Tensor:
    return x.apply("sqrt")


def sign(x: Tensor) -> Tensor:
    return where(x > 0, x.builder.like(1, x), where(x < 0, x.builder.like(-1, x), x))


def _is_infinite(n: Call, x: Tensor, side: str, sign: int) -> Tensor:
    return converted(x, x.dtype).eq(sign * math.inf if n[f"detect_{side}"] else math.nan)


def _half_exp(x: Tensor) -> Tensor:
    """exp(x) / 2, which does not overflow where exp(x) alone would."""
    root = (x * 0.5).apply("exp")
    return root * 0.5 * root


def _sinh(x: Tensor) -> Tensor:
    return where(abs(x) > 20, _half_exp(abs(x)) * sign(x), (x.apply("expm1") - (-x).apply("expm1")) * 0.5)


def _cosh(x: Tensor) -> Tensor:
    return _half_exp(x) + _half_exp(-x)


def _acosh(x: Tensor) -> Tensor:
    return where(x > 1e8, x.apply("log") + math.log(2), (x - 1 + sqrt(x - 1) * sqrt(x + 1)).apply("log1p"))


def _asinh(x: Tensor) -> Tensor:
    size = abs(x)
    near = (size + x * x / (sqrt(x * x + 1) + 1)).apply("log1p")
    return where(size > 1e8, size.apply("log") + math.log(2), near) * sign(x)


OPERATORS.update(
    Identity=lambda n, x: x,
    Greater=lambda n, a, b: a > b,
    GreaterOrEqual=lambda n, a, b: a >= b,
    Reciprocal=lambda n, x: 1 / x,
    Sign=lambda n, x: sign(x),
    Sum=lambda n, *xs: functools.reduce(Tensor.__add__, xs),
    Mean=lambda n, *xs: functools.reduce(Tensor.__add__, xs) / len(xs),
    Min=lambda n, *xs: functools.reduce(functools.partial(apply, "min"), xs),
    Max=lambda n, *xs: functools.reduce(functools.partial(apply, "max"), xs),
    Div=lambda n, a, b: a / as_divisor(b),
    Mod=lambda n, a, b: a.apply("remainder" if n["fmod"] else "mod", as_divisor(b)),
    BitShift=lambda n, a, b: a.apply(n.choice("direction", {"LEFT": "shift_left", "RIGHT": "shift_right"}), b),
    IsNaN=lambda n, x: ~x.eq(x),
    IsInf=lambda n, x: _is_infinite(n, x, "positive", 1) | _is_infinite(n, x, "negative", -1),
    Tan=_precisely(lambda x: x.apply("sin") / x.apply("cos")),
    Asin=_precisely(lambda x: x.apply("div", sqrt((1 - x) * (1 + x))).apply("atan")),
    Acos=_precisely(lambda x: sqrt((1 - x) / (1 + x)).apply("atan") * 2),
    Sinh=_precisely(_sinh),
    Cosh=_precisely(_cosh),
    Asinh=_precisely(_asinh),
    Acosh=_precisely(_acosh),
    Atanh=_precisely(lambda x: (x.apply("log1p") - (-x).apply("log1p")) * 0.5),
    Cast=lambda n, x: _cast(x, n.dtype("to")),
    CastLike=lambda n, x, like: _cast(x, like.dtype),
)  # fmt: skip


@operator("BitCast")
def _bit_cast(n: Call, x: Tensor) -> Tensor:
    source, dtype = ("u8" if name == "bool" else name for name in (x.dtype, n.dtype("to")))
    if DTYPES[source].bits != DTYPES[dtype].bits:
        raise Refused(f"{source} and {dtype} differ in size")
    return (x.to(source) if source == dtype else x.to(source).apply("bitcast", dtype=dtype)).to(n.dtype("to"))


@operator("Clip")
def _clip(n: Call, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """A limit that is absent is the type's largest finite number, so an infinity does not pass."""
    held = NUMPY_TYPES[(unrounded(x) or x).dtype]
    largest = float(np.nextafter(*np.array([np.inf, 0], held))) if x.is_float else None
    lowest = None if largest is None else -largest
    for function, limit in (("max", low or n.get("min", lowest)), ("min", high or n.get("max", largest))):
        if isinstance(limit, Tensor):
            x = x.apply(function, reshape(limit, ()))
        elif limit is not None:
            x = x.apply(function, limit)
    return x


@operator("Pow")
def power(_: Call, x: Tensor, y: Tensor) -> Tensor:
    fixed = y.number if y.count == 1 and y.rank <= x.rank else None
    if fixed in (1, 2, 3, 4):
        return functools.reduce(Tensor.__mul__, [x] * int(fixed))
    if x.is_float and fixed in (0.5, -0.5):
        root = where(x.eq(-math.inf), math.inf, abs(sqrt(x)))  # as C's pow has it, also for -0
        return root if fixed > 0 else 1 / root
    if x.is_float and fixed in (-1, -2):
        return 1 / x if fixed == -1 else 1 / x / x
    if x.is_float and y.dtype == x.dtype:
        return x.apply("power", y)
    if x.is_float or y.is_float:
        result = x.to("f64").apply("power", y.to("f64"))
        if not x.is_float:  # a result just below a whole number must not be truncated
            nearest = result.apply("round")
            result = where(abs(result - nearest) < 1e-9, nearest, result)
        return result.to(x.dtype)
    exponent = abs(y.to("s64"))
    exponent = exponent.apply("min", (exponent & 1) + 126)  # by then, every even base has wrapped to 0
    result = x.builder.like(1, x)
    square = x
    for bit in range(7):
        result = where((exponent & (1 << bit)).eq(0), result, result * square)
        square = square * square
    return where(y < 0, 1 / result, result)


@operator("Shrink")
def _shrink(n: Call, x: Tensor) -> Tensor:
    """The attributes are floats also for a tensor of integers, whose results round towards zero."""
    real = x if x.is_float else x.to("f64")

    def shifted(bias: float) -> Tensor:
        return x + bias if x.is_float else where(real + bias > 0, x + math.floor(bias), x + math.ceil(bias))

    return where(real < -n["lambd"], shifted(n["bias"]), where(real > n["lambd"], shifted(-n["bias"]), 0))
