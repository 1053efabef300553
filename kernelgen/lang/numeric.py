"""Functions that take plain numbers as well as values, and fold them.

So the same code serves sizes that are known at build time and sizes that are known only at run time.
"""

from typing import overload

import numpy as np

from kernelgen.lang.value import Bool, Int, Numeric, Value


def holds(condition: bool) -> bool:
    """The truth of a build-time condition. It must be a real bool: `~True` is -2, which Python takes as true."""
    if not isinstance(condition, bool | np.bool_):
        raise TypeError(f"the condition {condition!r} is not a bool; to negate one that may be, use equal(x, False)")
    return bool(condition)


@overload
def select(condition: Value, yes: Numeric, no: Numeric) -> Value: ...
@overload
def select(condition: Bool, yes: Value, no: Value) -> Value: ...
@overload
def select(condition: Bool, yes: Int, no: Int) -> Int: ...
def select(condition: Bool, yes: Numeric, no: Numeric) -> Numeric:
    if not isinstance(condition, Value):
        return yes if holds(condition) else no
    model = no if isinstance(no, Value) else condition.f.value(yes)
    first = model.splat(max(model.lanes, condition.lanes)).like(yes)
    return condition.choose(first, first.like(no))


def _extreme(a: Numeric, b: Numeric, which: str) -> Numeric:
    if not isinstance(a, Value):
        if isinstance(b, Value):
            return _extreme(b, a, which)
        return min(a, b) if which == "min" else max(a, b)
    if a.dtype.is_float:  # x86's minps and maxps treat NaN in just this way, so this is one instruction
        return select(a > b if which == "min" else a < b, b, a)
    a.require_fit(b)
    if a.is_size and (other := a.like(b)).is_size:
        return _extreme_size(a, other, which)
    return a.apply(f"{'s' if a.dtype.kind == 'signed' else 'u'}{which}", b)


def _extreme_size(a: Value, b: Value, which: str) -> Value:
    for lower, higher in ((a, b), (b, a)):
        if lower.bounds[1] <= higher.bounds[0]:
            return lower if which == "min" else higher
    low, high = map(min if which == "min" else max, a.bounds, b.bounds)
    return a.apply(f"s{which}", b, bounds=(low, high))


@overload
def minimum(a: int, b: int) -> int: ...
@overload
def minimum(a: Value, b: Numeric) -> Value: ...
@overload
def minimum(a: Int, b: Int) -> Int: ...
def minimum(a: Numeric, b: Numeric) -> Numeric:
    """Where either operand is NaN, the result is the first one that is a `Value`."""
    return _extreme(a, b, "min")


@overload
def maximum(a: int, b: int) -> int: ...
@overload
def maximum(a: Value, b: Numeric) -> Value: ...
@overload
def maximum(a: Int, b: Int) -> Int: ...
def maximum(a: Numeric, b: Numeric) -> Numeric:
    """Where either operand is NaN, the result is the first one that is a `Value`."""
    return _extreme(a, b, "max")


def clamp(x: Value, low: Numeric, high: Numeric) -> Value:
    """NaN stays NaN."""
    return minimum(maximum(x, low), high)


def known(x: Numeric, number: int) -> bool:
    """Whether `x` is that number at build time."""
    return isinstance(x, int) and x == number


def equal(a: Int, b: Int) -> Bool:
    if isinstance(a, Value):
        return a.eq(b)
    return b.eq(a) if isinstance(b, Value) else a == b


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


def fma(a: Value, b: Numeric, c: Numeric) -> Value:
    """a × b + c: rounded once where the target has the instruction, else twice."""
    target = a.f.target
    return a.apply("fma", b, c) if target.arch != "x86_64" or target.has("fma") else a * b + c
