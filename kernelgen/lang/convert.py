"""Stored elements to and from f32.

Where the target has no instruction these use integer arithmetic, since LLVM would call a library. Nothing here
relies on subnormal f32 values, so results do not change when the caller flushes those to zero.
"""

from kernelgen.hardware.dtypes import BF16, F8_E4M3, F8_E5M2, F16, F32, S8, S16, S32, U8, U16, U32, DType, unsigned
from kernelgen.lang.lanes import concatenate, split
from kernelgen.lang.numeric import clamp, maximum, minimum, select
from kernelgen.lang.spelling import llvm_type
from kernelgen.lang.value import Value

FORMATS = {F16: (10, 15), F8_E4M3: (3, 7), F8_E5M2: (2, 15)}  # bits of the fraction, and the exponent's bias
LARGEST = {F8_E4M3: 448.0, F8_E5M2: 57344.0}
F32_NAN, F32_SIGN = 0x7FC00000, 0x80000000


def _native_type(dtype: DType, lanes: int) -> str:
    element = {F16: "half", BF16: "bfloat"}[dtype]
    return element if lanes == 1 else f"<{lanes} x {element}>"


def as_native(x: Value) -> Value:
    """A 16-bit float in LLVM's own type for it, as intrinsics take it. It is good for nothing else."""
    return Value(x.f, x.cast("bitcast", _native_type(x.dtype, x.lanes)), x.dtype, x.lanes)


def _converts_f16(x: Value) -> bool:
    return x.f.target.arch != "x86_64" or x.f.target.has("f16c")


def widen(x: Value) -> Value:
    """Convert to f32. That is exact, except that a large s32 is rounded."""
    if x.dtype == F32:
        return x
    if x.dtype.is_integer:
        return x.to(S32).to(F32)
    if x.dtype == BF16:
        return (x.bitcast(U16).to(U32) << 16).bitcast(F32)
    if x.dtype == F8_E5M2:  # the upper half of an f16
        return widen((x.bitcast(U8).to(U16) << 8).bitcast(F16))
    if x.dtype == F8_E4M3:  # moved into an f16's fields, it is 2**-8 times the value, subnormals included
        bits = (x.bitcast(S8).to(S16) << 7) & ~0x4000
        nan = ((bits & 0x3F80) + 0x80) & 0x4000  # all ones carry into the exponent's top bit
        return widen((bits | nan).bitcast(F16)) * 256.0
    if _converts_f16(x):
        return Value(x.f, as_native(x).cast("fpext", llvm_type(F32, x.lanes)), F32, x.lanes)
    bits = x.bitcast(S16).to(S32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude >= 0x7C00, bits.like((255 - 31) << 23), (127 - 15) << 23)
    subnormal = (magnitude.to(F32) * 2.0**-24).bitcast(S32)
    return (select(magnitude < 0x400, subnormal, normal) | (bits & F32_SIGN)).bitcast(F32)


def rint(x: Value) -> Value:
    """Round to the nearest whole number, ties to even."""
    return x.apply("roundeven")


def narrow(x: Value, dtype: DType) -> Value:
    """Convert an f32 as a store does: ties go to even, integers and fp8 saturate, and NaN is 0 in an integer."""
    if dtype == F32:
        return x
    if dtype == S32:
        inside = rint(clamp(select(x.is_nan(), 0, x), -(2.0**31), 2.0**31 - 128)).to(S32)
        return select(x >= 2.0**31, S32.high, inside)
    if dtype.bits == 8 and dtype.is_integer and _packs(x):
        below = minimum(select(x.is_nan(), 0, x) if dtype.low else x, dtype.high)
        if "avx512bw" in x.f.target.instructions:
            return concatenate([_pack_on_avx512(pair, dtype) for pair in split(below, 32)])
        return clamp(_to_s32_on_x86(below), dtype.low, dtype.high).to(dtype)
    if dtype.is_integer:  # adding 1.5 × 2**23 rounds, and leaves the integer in the low bits
        above = maximum(select(x.is_nan(), 0, x), dtype.low) if dtype.low else select(x > 0, x, 0)
        return (minimum(above, dtype.high) + 1.5 * 2**23).bitcast(S32).to(dtype)
    target = x.f.target
    converts_bf16 = target.is_gpu or "avx512bf16" in target.instructions or "bf16" in target.instructions
    if (dtype == F16 and _converts_f16(x)) or (dtype == BF16 and converts_bf16):
        native = Value(x.f, x.cast("fptrunc", _native_type(dtype, x.lanes)), dtype, x.lanes)
        return Value(x.f, native.cast("bitcast", llvm_type(dtype, x.lanes)), dtype, x.lanes)
    return _narrow_to_bf16(x) if dtype == BF16 else _narrow_float(x, dtype)


def narrow_exactly(x: Value, dtype: DType) -> Value:
    """As `narrow`, but never by x86's instruction for bf16, which makes 0 of a subnormal number."""
    return _narrow_to_bf16(x) if dtype == BF16 and x.f.target.arch == "x86_64" else narrow(x, dtype)


def _narrow_to_bf16(x: Value) -> Value:
    return select(x.is_nan(), F32_NAN >> 16, _round_off(x.bitcast(U32), 16)).to(U16).bitcast(BF16)


def _packs(x: Value) -> bool:
    """Whether bytes are made with x86's packing instructions, which saturate at no cost."""
    target = x.f.target
    if "avx512bw" in target.instructions:
        return x.lanes % 32 == 0
    return target.arch == "x86_64" and x.lanes % 4 == 0


def _to_s32_on_x86(x: Value) -> Value:
    """Round to s32. NaN, and any number out of range, becomes the lowest s32."""
    name, lanes = ("avx.cvt.ps2dq.256", 8) if x.f.target.has("avx") and x.lanes % 8 == 0 else ("sse2.cvtps2dq", 4)
    return concatenate([x.f.intrinsic(f"llvm.x86.{name}", S32, lanes, part) for part in split(x, lanes)])


def _pack_on_avx512(x: Value, dtype: DType) -> Value:
    """Pack two vectors of f32 into bytes. LLVM would clamp them first, on the one port that AMX leaves to floats."""
    f = x.f
    rest = f.const(0, S32, 16), f.const(0xFFFF, U16), f.const(4, S32)  # no mask; the usual rounding
    words = [f.intrinsic("llvm.x86.avx512.mask.cvtps2dq.512", S32, 16, part, *rest) for part in split(x, 16)]
    halves = f.intrinsic("llvm.x86.avx512.packssdw.512", S16, 32, *words)
    packed = f.intrinsic(f"llvm.x86.avx512.pack{dtype.name[0]}swb.512", dtype, 64, halves, halves)
    return packed.bitcast(S32).shuffle([0, 4, 8, 12, 1, 5, 9, 13]).bitcast(dtype)


def _round_off(bits: Value, count: int) -> Value:
    """Drop the lowest `count` bits, rounding to nearest even."""
    below_half = (1 << (count - 1)) - 1
    return (bits + below_half + ((bits >> count) & 1)) >> count


def _narrow_float(x: Value, dtype: DType) -> Value:
    fraction, bias = FORMATS[dtype]
    magnitude = minimum(abs(x), LARGEST.get(dtype, 65536.0))  # for an f16, that becomes infinity
    normal = _round_off(magnitude.bitcast(U32) - ((127 - bias) << 23), 23 - fraction)
    magic = x.like(2.0 ** (24 - bias - fraction))  # its last place is the format's smallest step
    subnormal = (magnitude + magic).bitcast(U32) - magic.bitcast(U32)
    nan = (1 << (dtype.bits - 1)) - 1
    code = select(x.is_nan(), nan, select(magnitude < 2.0 ** (1 - bias), subnormal, normal))
    sign = (x.bitcast(U32) & F32_SIGN) >> (32 - dtype.bits)
    return (code | sign).to(unsigned(dtype.bits)).bitcast(dtype)
