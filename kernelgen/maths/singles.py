"""The eltwise functions, as plain arithmetic on f32 values of any width.

The polynomials are minimax fits, lowest power first, each with its largest error on the stated range.
"""

import math
from collections.abc import Callable, Sequence

from kernelgen.hardware.dtypes import F32, S32
from kernelgen.lang import Value, clamp, fma, in_step, maximum, minimum, select

ROUNDER = 1.5 * 2**23  # added to a small number, it rounds that to an integer and keeps it in the low bits
LN2_HIGH, LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # a multiple of the first is exact
EXP_LOWEST, EXP_HIGHEST = -87.33654, 88.72283  # between these, exp is a normal f32
EXP_ZERO = -104.0  # from here down, it rounds to 0
SMALLEST_NORMAL = 2.0**-126

# (exp(r) - 1 - r) / r², |r| <= ln(2) / 2: 1.4e-8
EXPM1 = (0.500000006, 0.166665417, 0.0416662782, 0.00836675727, 0.00139467486)
# 2**r, |r| <= 1/2: 7.5e-8
EXP2 = (1.00000007, 0.693146967, 0.240221197, 0.0555071327, 0.00967554148, 0.0013276472)
# (log(1 + u) - u) / u², for 1 + u from sqrt(1/2) to sqrt(2): 3e-8; and for u from 0 to 1: 1.8e-7
LOG1P = (-0.499999832, 0.333339321, -0.250025772, 0.199635033, -0.165519375, 0.148836598, -0.144258506, 0.0897808086)
LOG1P_WIDE = (-0.499984142, 0.332884975, -0.245651541, 0.179306036, -0.11026932, 0.0459045476, -0.0090435579)
# tanh(x) / x as a ratio of polynomials in x², |x| <= 9: 2e-8
TANH_ABOVE = (0.999999979, 0.133810258, 0.00349558835, 2.06090857e-05, 1.33546652e-08)
TANH_BELOW = (1.0, 0.467143414, 0.025876983, 0.000328563517, 7.77656004e-07)
# log2 of the normal distribution's tail beyond t, for t from 0 to 6: 6.9e-8 in GELU
GAUSS_TAIL = (-0.999996087, -1.15117712, -0.458837485, -0.05333092, 0.00803192831, -0.000755215159, 3.15679072e-05)
# log2(erfc(t)) / t, for t from 0 to 4: 2e-7 in erf
ERFC = (-1.62790735, -0.918425411, -0.148519918, 0.0285848888, -0.00149653711, -0.000810386992, 0.000156540101)
# (2**r - 1) / r, |r| <= 1/2: 4.4e-7 of itself
EXP2M1 = (0.693147143, 0.240223513, 0.0555050022, 0.00966625174, 0.00133335501)
# exp(r), |r| <= ln(2) / 2: 9.2e-8
EXP = (1.0, 0.999999706, 0.499991481, 0.166676376, 0.0418981205, 0.00829029307)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = in_step(fma(result, x, coefficient))
    return result


def _times_power_of_two(x: Value, rounded: Value) -> Value:
    """x × 2**n, where `rounded` is n + ROUNDER. The result must be a normal number."""
    return (x.bitcast(S32) + (rounded.bitcast(S32) << 23)).bitcast(F32)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """q and n + ROUNDER, such that exp(x) = (1 + q) × 2**n."""
    rounded = fma(x, 1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    return fma(r * r, polynomial(r, EXPM1), r), rounded


def exp(x: Value) -> Value:
    """A subnormal result is put together as an integer, as arithmetic that gives one is slow on many CPUs."""
    q, rounded = _split_exp(maximum(x, EXP_ZERO))
    normal = _times_power_of_two(q + 1.0, rounded)
    steps = (normal.bitcast(S32) + (149 << 23)).bitcast(F32)  # of 2**-149 each
    subnormal = (steps + 2.0**23).bitcast(S32) - x.like(2.0**23).bitcast(S32)
    return select(x < EXP_LOWEST, subnormal.bitcast(F32), select(x <= EXP_HIGHEST, normal, x + math.inf))


def _normal_exp(x: Value) -> Value:
    """exp(x), with 0 in place of a subnormal result."""
    q, rounded = _split_exp(x)
    normal = _times_power_of_two(q + 1.0, rounded)
    return select(x < EXP_LOWEST, 0, select(x <= EXP_HIGHEST, normal, x + math.inf))


def exp_of_negative(x: Value) -> Value:
    """exp(x) for x ≤ 0, as in a softmax. It takes two thirds of `exp`'s instructions."""
    if x.f.target.arch == "x86_64" and not x.f.target.has("fma"):  # one step of reduction needs an exact product
        return _normal_exp(x)
    # With exp(x) = 2 exp(r) × 2**(n − 1), the first factor is above 1. So no result is subnormal: below −86.99 the
    # second factor's biased exponent, which the low bits of `rounded` hold, is 0.
    x = maximum(x, EXP_LOWEST)
    rounded = fma(x, 1 / math.log(2), ROUNDER + 126)
    r = fma(rounded - (ROUNDER + 126), -math.log(2), x)
    return polynomial(r, [2 * each for each in EXP]) * (rounded.bitcast(S32) << 23).bitcast(F32)


def erf(x: Value) -> Value:
    """1 − 2**power, arranged so that a small result keeps its relative accuracy."""
    t = minimum(abs(x), 4)
    factor = polynomial(t, ERFC)
    rounded = fma(t, factor, ROUNDER + 127)
    r = fma(t, factor, (ROUNDER + 127) - rounded)
    scale = (rounded.bitcast(S32) << 23).bitcast(F32)
    return fma(-scale * r, polynomial(r, EXP2M1), 1.0 - scale).apply("copysign", x)


def _expm1_of_negative(x: Value) -> Value:
    q, rounded = _split_exp(maximum(x, -20))
    power = _times_power_of_two(x.like(1), rounded)
    return fma(q, power, power - 1.0)


def log(x: Value) -> Value:
    is_tiny = x < SMALLEST_NORMAL
    bits = select(is_tiny, x.bitcast(S32).to(F32), x).bitcast(S32)  # a subnormal's bits are 2**149 times its value
    exponent = (bits - x.like(math.sqrt(0.5)).bitcast(S32)) >> 23
    u = (bits - (exponent << 23)).bitcast(F32) - 1.0
    normal = fma(select(is_tiny, exponent - 149, exponent).to(F32), math.log(2), fma(u * u, polynomial(u, LOG1P), u))
    return select(x <= 0, select(x < 0, math.nan, x.like(-math.inf)), select(x < math.inf, normal, x))


def tanh(x: Value) -> Value:
    square = x * x
    ratio = x * polynomial(square, TANH_ABOVE) / polynomial(square, TANH_BELOW)
    return select(abs(x) > 8, x.like(1).apply("copysign", x), clamp(ratio, -1, 1))


def logistic(x: Value) -> Value:
    return 1.0 / (_normal_exp(-x) + 1.0)


def _gate(x: Value, factor: Value) -> Value:
    """x × factor, but 0 and not NaN where the factor has vanished and x is infinite."""
    return select(factor.eq(0), 0, x * factor)


def _relu(x: Value, slope: float) -> Value:
    return select(x > 0, x, x * slope) if slope else maximum(x, 0)


def _gelu_erf(x: Value) -> Value:
    t = select(abs(x) < 6, abs(x), 0)
    power = polynomial(t, GAUSS_TAIL)
    rounded = power + ROUNDER
    tail = _times_power_of_two(polynomial(power - (rounded - ROUNDER), EXP2), rounded)
    return fma(-t, tail, maximum(x, 0))


def _gelu_tanh(x: Value) -> Value:
    slope = math.sqrt(8 / math.pi)
    return _gate(x, logistic(x * fma(x * x, 0.044715 * slope, slope)))


def _soft_relu(x: Value, sharpness: float) -> Value:
    u = exp(-abs(x * sharpness))
    bend = fma(u * u, polynomial(u, LOG1P_WIDE), u)
    return (maximum(x, 0) if sharpness > 0 else minimum(x, 0)) + bend / sharpness


def _mish(x: Value) -> Value:
    e = _normal_exp(minimum(x, 20))
    n = e * (e + 2.0)  # tanh(log(1 + e)) = n / (n + 2)
    return _gate(x, n / (n + 2.0))


def _power(x: Value, factor: float, exponent: float) -> Value:
    """factor × x**exponent. A small factor goes in first, so that only a product that is too large overflows."""
    if exponent == 0:
        return select(x.is_nan(), x, factor)
    if exponent == 0.5:
        return x.apply("sqrt") * factor
    small = min(abs(factor), 1) or 1
    if exponent % 1 or abs(exponent) > 64:
        magnitude = exp(fma(log(x if exponent % 1 else abs(x)), exponent, math.log(small))) * (factor / small)
        return magnitude * x.like(1).apply("copysign", x) if exponent % 2 == 1 else magnitude
    shift = math.floor(math.log2(small) / abs(exponent))  # a power of two scales x exactly
    result = base = x * 2.0 ** (shift if exponent > 0 else -shift)
    for bit in f"{int(abs(exponent)):b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    rest: float = factor * 2.0 ** (-shift * abs(exponent))
    return result * rest if exponent > 0 else rest / result


def _hardsigmoid(x: Value, slope: float, offset: float) -> Value:
    return clamp(fma(x, slope, offset), 0, 1)


# The post-ops that exist for f32 alone.
# name: the function of x, alpha and beta, and about how many instructions it takes
ELTWISE: dict[str, tuple[Callable[[Value, float, float], Value], int]] = {
    "relu": (lambda x, a, b: _relu(x, a), 1),
    "elu": (lambda x, a, b: select(x > 0, x, _expm1_of_negative(x) * a), 18),
    "linear": (lambda x, a, b: fma(x, a, b), 1),
    "clip": (lambda x, a, b: clamp(x, a, b), 2),
    "pow": (_power, 30),
    "square": (lambda x, a, b: x * x, 1),
    "soft_relu": (lambda x, a, b: _soft_relu(x, a), 32),
    "swish": (lambda x, a, b: _gate(x, logistic(x * a)) if a else x * 0.5, 25),
    "mish": (lambda x, a, b: _mish(x), 28),
    "hardsigmoid": (_hardsigmoid, 3),
    "hardswish": (lambda x, a, b: _gate(x, _hardsigmoid(x, a, b)), 5),
    "gelu_erf": (lambda x, a, b: _gelu_erf(x), 20),
    "gelu_tanh": (lambda x, a, b: _gelu_tanh(x), 28),
}
