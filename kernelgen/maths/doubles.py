"""Elementary functions of f64 values, as series. Rare f32 functions go through them too, which spares a fit of each."""

import math

from kernelgen.hardware.dtypes import F64, S32, S64
from kernelgen.lang import Value, any_lane, clamp, fma, minimum, rint, select
from kernelgen.maths import angles
from kernelgen.maths.singles import polynomial

_LN2 = (0.6931471803691238, 1.9082149292705877e-10)  # the first has 21 zeros at its end, so its multiples are exact
_SPLIT = 26  # a product of two numbers with so many bits, or of one with 27, is exact
_MOST_SQUARINGS = 7


def _power_of_two(n: Value) -> Value:
    return ((n + (angles.ROUNDER + 1023)).bitcast(S64) << 52).bitcast(F64)


def exp(x: Value) -> Value:
    x = clamp(x, -750, 710)
    n = rint(x * (1 / math.log(2)))
    r = fma(n, -_LN2[1], fma(n, -_LN2[0], x))
    half = rint(n * 0.5)
    return polynomial(r, [1 / math.factorial(i) for i in range(14)]) * _power_of_two(half) * _power_of_two(n - half)


def log(x: Value) -> Value:
    """For x = m × 2**n with m near 1, log(m) is 2 atanh((m − 1) / (m + 1))."""
    tiny = x < 2.0**-1022
    bits = select(tiny, x * 2.0**54, x).bitcast(S64)
    exponent = (bits - x.like(math.sqrt(0.5)).bitcast(S64)) >> 52
    m = (bits - (exponent << 52)).bitcast(F64)
    n = exponent.to(F64) - select(tiny, 54, x.like(0))
    s = (m - 1.0) / (m + 1.0)
    normal = fma(n, _LN2[0], fma(n, _LN2[1], s * polynomial(s * s, [2 / (2 * i + 1) for i in range(11)])))
    return select(x <= 0, select(x < 0, math.nan, x.like(-math.inf)), select(x < math.inf, normal, x))


def sin(x: Value, quarters: int = 0) -> Value:
    """sin(x + quarters × π/2)."""
    own, r = angles.reduced(x)
    quadrant = own + quarters
    odd, even = ([(-1) ** i / math.factorial(2 * i + first) for i in range(9)] for first in (1, 0))
    result = select((quadrant & 1).eq(0), r * polynomial(r * r, odd), polynomial(r * r, even))
    return select((quadrant & 2).eq(0), result, -result)


def atan(x: Value) -> Value:
    """The angle is halved three times, which leaves a short series."""
    t = clamp(x, -1e100, 1e100)
    for _ in range(3):
        t = t / (fma(t, t, 1.0).apply("sqrt") + 1.0)
    return t * polynomial(t * t, [8 * (-1) ** i / (2 * i + 1) for i in range(12)])


def erf(x: Value) -> Value:
    """exp(−x²) times a series whose terms are all positive."""
    t = minimum(abs(x), 6)
    total = x.f.var(x.like(1))
    for i in x.f.loop(110):
        total.value = fma(total.value, 2.0 * t * t / x.f.value(221 - 2 * i).to(F64), 1.0)
    series = minimum(total.value * t * exp(-t * t) * (2 / math.sqrt(math.pi)), 1)
    return select(t > 5.9, 1, series).apply("copysign", x)


def remainder(x: Value, y: Value) -> Value:
    """C's `fmod`, which is exact. A large quotient is found as in long division, 25 bits at a time."""
    f = x.f
    divisor = abs(y)
    radix = 2.0 ** (_SPLIT - 1)
    rest = f.var(select((abs(x) < math.inf) & (divisor > 0), abs(x), math.nan))
    multiple = f.var(divisor)
    for leave_if in f.repeat():
        fits = multiple.value * radix <= rest.value
        leave_if(~any_lane(fits))
        multiple.value = select(fits, multiple.value * radix, multiple.value)
    for leave_if in f.repeat():
        a, b = rest.value, multiple.value
        digit = (a / b).apply("floor")
        high = (b.bitcast(S64) & (-1 << (53 - _SPLIT))).bitcast(F64)
        left = a - digit * high - digit * (b - high)  # the digit may be one too large
        rest.value = select(a < b, a, select(left < 0, left + b, left))
        leave_if(~any_lane(b > divisor))
        multiple.value = select(b > divisor, b / radix, b)
    return rest.value.apply("copysign", x)


def exact_power(x: Value, y: Value) -> Value:
    """`power`, but small multiples of ½ in y are taken by multiplication. So 10² is 100, and 9^½ is 3."""
    count = abs(y).apply("floor")
    is_root = (abs(y) - count).eq(0.5)
    bits = select(count < 2**_MOST_SQUARINGS, count, 0).to(S32)
    product: Value = select(is_root, x.apply("sqrt"), 1)
    square = x
    for bit in range(_MOST_SQUARINGS):
        product = select((bits & (1 << bit)).eq(0), product, product * square)
        square = square * square
    is_normal = (abs(product) >= 2.0**-1022) & (abs(product) < math.inf)
    applies = (count < 2**_MOST_SQUARINGS) & (is_root | count.eq(abs(y))) & is_normal
    result: Value = select(applies, select(y < 0, 1.0 / product, product), power(x, y))
    return result


def power(x: Value, y: Value) -> Value:
    """C's `pow`. Its error grows with the result's exponent, to about 1e-13 of it."""
    whole = y.eq(y.apply("floor"))
    half = y * 0.5
    magnitude = select(y.eq(0) | abs(x).eq(1), 1, exp(log(abs(x)) * y))
    signed = select(whole & half.ne(half.apply("floor")), magnitude.apply("copysign", x), magnitude)
    return select((x < 0) & (x > -math.inf) & ~whole, math.nan, signed)


def expm1(x: Value) -> Value:
    return select(abs(x) < 0.25, x * polynomial(x, [1 / math.factorial(i + 1) for i in range(13)]), exp(x) - 1.0)


def log1p(x: Value) -> Value:
    """log(1 + x). The last factor undoes the rounding of 1 + x."""
    u = x + 1.0
    return select(u.eq(1) | u.eq(math.inf), x, log(u) * (x / (u - 1.0)))


def tanh(x: Value) -> Value:
    e = expm1(abs(x) * -2.0)
    return (e / (e + 2.0)).apply("copysign", x)
