"""Arithmetic, logic and activations, with PyTorch's promotion of types."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from kernelgen_client.torch.builder import Builder, OnnxValue, Untranslatable, precise
from kernelgen_client.torch.operators.table import Rule, rule, rules

_UNARY = {
    "abs": "Abs", "acos": "Acos", "acosh": "Acosh", "asin": "Asin", "asinh": "Asinh", "atan": "Atan", "atanh": "Atanh",
    "cos": "Cos", "cosh": "Cosh", "erf": "Erf", "exp": "Exp", "log": "Log", "neg": "Neg", "reciprocal": "Reciprocal",
    "relu": "Relu", "sigmoid": "Sigmoid", "sin": "Sin", "sinh": "Sinh", "sqrt": "Sqrt", "tan": "Tan", "tanh": "Tanh",
    "hardswish": "HardSwish", "mish": "Mish",
}  # fmt: skip
_COMPARISONS: dict[str, Rule] = {
    "eq": OnnxValue.eq, "ne": lambda a, b: ~a.eq(b), "lt": operator.lt, "le": operator.le, "gt": operator.gt,
    "ge": operator.ge,
}  # fmt: skip
_LOGIC: dict[str, Rule] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def _promoted(function: Rule, operands: int = 1) -> Rule:
    """Cast a rule's first `operands` arguments to the type in which its result is computed; bools to bytes."""

    def translate(g: Builder, *arguments: Any) -> Any:
        dtype = torch.uint8 if g.dtype == torch.bool else precise(g.dtype)
        given = (x if x is None else g.cast(x, dtype) for x in arguments[:operands])
        return function(*given, *arguments[operands:])

    return translate


def _applied(op: str) -> Rule:
    return lambda *operands: operands[0].apply(op, *operands[1:])


def _rounding(op: str) -> Rule:
    return _promoted(lambda x: x.apply(op) if x.dtype.is_floating_point else x)


def _stand_in(x: Any) -> Any:
    """Return something that `torch.result_type` treats as it would `x`."""
    if not isinstance(x, OnnxValue):
        return x
    if x.is_number:
        return 0.0 if x.dtype.is_floating_point else 0
    return torch.empty([1] if x.rank else [], dtype=x.dtype)


def _comparison(compare: Callable[[OnnxValue, OnnxValue], OnnxValue]) -> Rule:
    def translate(g: Builder, a: OnnxValue, b: Any) -> OnnxValue:
        dtype = torch.result_type(_stand_in(a), _stand_in(b))
        dtype = torch.uint8 if dtype == torch.bool else dtype
        return compare(g.cast(a, dtype), g.cast(b, dtype))

    return translate


def _logical(combine: Rule) -> Rule:
    return lambda g, *operands: combine(*(g.cast(x, g.dtype) for x in operands))


def scaled(x: OnnxValue, factor: Any) -> OnnxValue:
    return x if factor == 1 else x * factor


def _clamp(x: OnnxValue, low: Any, high: Any) -> OnnxValue:
    x = x if low is None else x.apply("Max", low)
    return x if high is None else x.apply("Min", high)


def _truncated(x: OnnxValue) -> OnnxValue:
    return (x < 0).where(x.apply("Ceil"), x.apply("Floor")) if x.dtype.is_floating_point else x


def _elu(x: OnnxValue, alpha: float, scale: float, inner: float) -> OnnxValue:
    below = scaled(x, inner).apply("Elu", alpha=float(alpha))
    return scaled(below if inner == 1 else (x > 0).where(x, below), scale)


def _softplus(x: OnnxValue, beta: float, threshold: float) -> OnnxValue:
    """From 17 on, f32 cannot tell the function from its argument."""
    smooth = scaled(scaled(x, beta).apply("Softplus"), 1 / beta)
    return smooth if threshold >= 17 and x.dtype == torch.float32 else (x * beta > threshold).where(x, smooth)


def _log1p(x: OnnxValue) -> OnnxValue:
    """The quotient undoes the rounding of the sum."""
    total = x + 1
    return (total.eq(1) | x.eq(math.inf)).where(x, total.apply("Log") * (x / (total - 1)))


def _expm1(x: OnnxValue) -> OnnxValue:
    power = x.apply("Exp")
    return (x.apply("Abs") < 1).where((x * 0.5).apply("Tanh") * (power + 1), power - 1)


def _nan_to_num(g: Builder, x: OnnxValue, nan: float | None, high: float | None, low: float | None) -> OnnxValue:
    if not x.dtype.is_floating_point:
        return x
    most = torch.finfo(x.dtype).max
    y = x.eq(math.inf).where(most if high is None else high, x.eq(x).where(x, nan or 0))
    return x.eq(-math.inf).where(-most if low is None else low, y)


rules({name: _promoted(_applied(op)) for name, op in _UNARY.items()})
rules({f"{name}.Tensor {name}.Scalar": _comparison(compare) for name, compare in _COMPARISONS.items()})
rules({f"logical_{name} bitwise_{name}.Tensor bitwise_{name}.Scalar": _logical(x) for name, x in _LOGIC.items()})
rules({
    "logical_not bitwise_not": _logical(operator.invert),
    "add.Tensor add.Scalar": _promoted(lambda a, b, alpha: a + scaled(b, alpha), 2),
    "sub.Tensor sub.Scalar": _promoted(lambda a, b, alpha: a - scaled(b, alpha), 2),
    "rsub.Tensor rsub.Scalar": _promoted(lambda a, b, alpha: b - scaled(a, alpha), 2),
    "mul.Tensor mul.Scalar": _promoted(operator.mul, 2),
    "div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar": _promoted(operator.truediv, 2),
    "addcmul": _promoted(lambda x, a, b, factor: x + scaled(a, factor) * b, 3),
    "addcdiv": _promoted(lambda x, a, b, factor: x + scaled(a, factor) / b, 3),
    "minimum": _promoted(_applied("Min"), 2),
    "maximum": _promoted(_applied("Max"), 2),
    "clamp clamp.Tensor hardtanh": _promoted(_clamp, 3),
    "clamp_min clamp_min.Tensor": _promoted(_applied("Max"), 2),
    "clamp_max clamp_max.Tensor": _promoted(_applied("Min"), 2),
    "floor": _rounding("Floor"),
    "ceil": _rounding("Ceil"),
    "round": _rounding("Round"),
    "trunc": _promoted(_truncated),
    "sign sgn": _promoted(lambda x: (x > 0).to(x.dtype) - (x < 0)),
    "rsqrt": _promoted(lambda x: 1 / x.apply("Sqrt")),
    "log2": _promoted(lambda x: x.apply("Log") * (1 / math.log(2))),
    "log10": _promoted(lambda x: x.apply("Log") * (1 / math.log(10))),
    "log1p": _promoted(_log1p),
    "expm1": _promoted(_expm1),
    "silu": _promoted(lambda x: x * x.apply("Sigmoid")),
    "gelu": _promoted(lambda x, approximate: x.apply("Gelu", approximate=approximate)),
    "hardsigmoid": _promoted(lambda x: x.apply("HardSigmoid", alpha=1 / 6, beta=0.5)),
    "leaky_relu": _promoted(lambda x, slope: x.apply("LeakyRelu", alpha=float(slope))),
    "_prelu_kernel": _promoted(_applied("PRelu"), 2),
    "elu": _promoted(_elu),
    "celu": _promoted(lambda x, alpha: _elu(x, alpha, 1, 1 / alpha)),
    "softplus": _promoted(_softplus),
    "log_sigmoid_forward": lambda g, x: (-(-x.precise()).apply("Softplus"),),
    "threshold": lambda g, x, limit, value: (x.precise() <= limit).where(value, x),
    "isnan": lambda g, x: ~x.eq(x),
    "isinf": lambda g, x: x.apply("Abs").eq(math.inf) if x.dtype.is_floating_point else ~x.eq(x),
    "nan_to_num": _nan_to_num,
    "where.self": lambda g, condition, a, b: condition.to(torch.bool).where(a.to(g.dtype), b),
    "masked_fill.Scalar masked_fill.Tensor": lambda g, x, mask, value: mask.where(g.cast(value, x.dtype), x),
})  # fmt: skip


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(g: Builder, base: Any, exponent: Any) -> OnnxValue:
    if g.dtype == torch.bool:
        raise Untranslatable("it is a power of bools")
    if isinstance(exponent, float) and abs(exponent) == 0.5 and g.dtype != torch.float16:
        root = g.cast(base, precise(g.dtype)).apply("Sqrt")  # as in PyTorch, which differs from `pow` at -inf and -0
        return root if exponent > 0 else 1 / root
    return g.op("Pow", *(g.cast(x, precise(g.dtype)) for x in (base, exponent)))


def _divisor(g: Builder, b: Any) -> OnnxValue:
    if not g.dtype.is_floating_point and (b == 0 or (isinstance(b, OnnxValue) and not b.is_number)):
        raise Untranslatable("only PyTorch raises an error if an integer is divided by 0")
    return g.cast(b, precise(g.dtype))


@rule("remainder.Tensor remainder.Scalar")
def _remainder(g: Builder, a: OnnxValue, b: Any) -> OnnxValue:
    return a.to(precise(g.dtype)).apply("Mod", _divisor(g, b))


@rule("fmod.Tensor fmod.Scalar")
def _fmod(g: Builder, a: OnnxValue, b: Any) -> OnnxValue:
    return a.to(precise(g.dtype)).apply("Mod", _divisor(g, b), fmod=1)


@rule("div.Tensor_mode div.Scalar_mode floor_divide floor_divide.Scalar")
def _rounded_quotient(g: Builder, a: Any, b: Any, mode: str | None = "floor") -> OnnxValue:
    if mode and g.dtype.is_floating_point:
        raise Untranslatable("the last bit of a quotient of floats decides its result")
    a = g.cast(a, precise(g.dtype))
    b = _divisor(g, b)
    quotient: OnnxValue = a / b
    return quotient - ~(a - quotient * b).eq(a.apply("Mod", b)) if mode == "floor" else quotient
