"""An f64 angle of any size as a number of right angles and a rest, which is all that sine and cosine need."""

import functools
import math

from kernelgen.hardware.dtypes import F64, S64, U8
from kernelgen.lang import Value, View, any_lane, fma, load

ROUNDER = 1.5 * 2**52  # added to a small f64, it rounds that to an integer and keeps it in the low bits
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)  # the first two have 33 bits each
_LARGE = 2.0**20  # below this, the multiples of those two are exact
_LIMB = 27  # the bits of a digit in the long multiplication
_LIMBS = 7  # the digits that it keeps
_FRACTION = _LIMB * _LIMBS - 2  # the bits after the point. The two before it count the right angles
_TABLE_BITS = 1024 + _FRACTION


def reduced(x: Value) -> tuple[Value, Value]:
    """q and r with x = q × π/2 + r and |r| ≤ π/4. Only the lowest two bits of q are right."""
    f = x.f
    rounded = fma(x, 2 / math.pi, ROUNDER)
    near = x
    for part in _HALF_PI:
        near = fma(rounded - ROUNDER, -part, near)
    quarters, rest = f.var(rounded.bitcast(S64)), f.var(near)
    for _ in f.when(any_lane(_is_large(x))):
        counts, rests, angles = (View(f.stack(8 * x.lanes), dtype) for dtype in (S64, F64, F64))
        for view, value in ((counts, quarters.value), (rests, near), (angles, x)):
            view.store(value)
        for lane in f.loop(x.lanes):
            angle = angles.get(lane)
            for _ in f.when(_is_large(angle)):
                count, small = _reduced_exactly(abs(angle))
                sign = angle.like(1).apply("copysign", angle)
                counts.set(lane, count * sign.to(S64))
                rests.set(lane, small * sign)
        quarters.value, rest.value = counts.load(x.lanes), rests.load(x.lanes)
    return quarters.value, rest.value


def _is_large(x: Value) -> Value:
    return (abs(x) >= _LARGE) & (abs(x) < math.inf)


def _reduced_exactly(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's method, for a positive scalar: multiply by only the bits of 2/π that its exponent needs."""
    f = x.f
    bits = x.bitcast(S64)
    mantissa = (bits & ((1 << 52) - 1)) | (1 << 52)
    exponent = (bits >> 52) - 1075
    table = f.table(_two_over_pi(), U8)
    first_bit = _TABLE_BITS - _FRACTION - exponent
    mask = (1 << _LIMB) - 1
    limbs: list[Value] = []
    carry = lower = f.const(0)
    for i in range(_LIMBS):
        place = first_bit + _LIMB * i
        digit = (load(table + place // 8, S64) >> (place % 8)) & mask
        column = (mantissa & mask) * digit + (mantissa >> _LIMB) * lower + carry
        limbs.append(column & mask)
        carry = column >> _LIMB
        lower = digit
    top = limbs.pop()
    count = (top + (1 << (_LIMB - 3))) >> (_LIMB - 2)  # rounded to nearest
    rest = (top - (count << (_LIMB - 2))).to(F64)
    for limb in reversed(limbs):
        rest = rest * 2.0**_LIMB + limb.to(F64)
    return count, rest * (math.pi / 2 * 2.0**-_FRACTION)


@functools.cache
def _two_over_pi() -> bytes:
    """2/π × 2**_TABLE_BITS, lowest byte first, with zeros after it for the loads that run past its end."""
    one = 1 << (_TABLE_BITS + 64)

    def arctangent_of_reciprocal(n: int) -> int:
        terms = (one // ((2 * i + 1) * n ** (2 * i + 1)) for i in range(_TABLE_BITS // 3))
        return sum(-term if i % 2 else term for i, term in enumerate(terms))

    pi = 16 * arctangent_of_reciprocal(5) - 4 * arctangent_of_reciprocal(239)  # Machin's formula
    return (((2 * one) << _TABLE_BITS) // pi).to_bytes(_TABLE_BITS // 8 + 16, "little")
