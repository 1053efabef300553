"""Dot-product instructions and table look-ups, each with a portable definition for where it does not exist."""

from collections.abc import Sequence

from kernelgen.dtypes import BF16, F32, S8, S16, S32, U8, U32
from kernelgen.lang.convert import as_native, widen
from kernelgen.lang.lanes import concatenate, split
from kernelgen.lang.value import Value, fma, select


def dot(total: Value, a: Value, b: Value) -> Value:
    """To each lane of `total`, add the products of the elements of `a` and `b` that lie in its 32 bits."""
    f, lanes, bits = total.f, total.lanes, 32 * total.lanes
    native = f.target.instructions
    if a.dtype == F32:
        return fma(a, b, total)
    if a.dtype == BF16 and "avx512bf16" in native:
        return f.intrinsic(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", F32, lanes, total, as_native(a), as_native(b))
    if a.dtype == BF16 and "bf16" in native:
        return f.intrinsic("llvm.aarch64.neon.bfdot.v4f32.v8bf16", F32, lanes, total, as_native(a), as_native(b))
    if a.dtype == S16 and f.target.arch == "x86_64":
        return total + _add_pairs(a, b)
    if {a.dtype, b.dtype} == {U8, S8} and ("avxvnni" in native or "avx512vnni" in native):
        return f.intrinsic(f"llvm.x86.avx512.vpdpbusd.{bits}", S32, lanes, total, *_unsigned_first(a, b))
    if a.dtype == b.dtype and a.dtype.bits == 8 and "dotprod" in native:
        return f.intrinsic(f"llvm.aarch64.neon.{a.dtype.name[0]}dot.v4i32.v16i8", S32, lanes, total, a, b)
    for x, y in zip(_fields(a), _fields(b), strict=True):
        total = fma(x, y, total) if total.dtype == F32 else total + x * y
    return total


def small_dot(total: Value, a: Value, b: Value) -> Value:
    """`dot` of u8 and s8 on x86 without VNNI. Pairs saturate at 16 bits, so one side must hold 4-bit numbers."""
    name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[total.lanes]
    pairs = total.f.intrinsic(f"llvm.x86.{name}", S16, 2 * total.lanes, *_unsigned_first(a, b))
    return total + _add_pairs(pairs, pairs.like(1))


def matrix_dot(total: Value, a: Value, b: Value) -> Value:
    """Arm's 2×2 product, row by row in `total`. The halves of `a` are two rows, and those of `b` two columns."""
    f = total.f
    if "i8mm" in f.target.instructions and a.dtype == BF16:
        return f.intrinsic("llvm.aarch64.neon.bfmmla", F32, 4, total, as_native(a), as_native(b))
    if "i8mm" in f.target.instructions:
        return f.intrinsic(f"llvm.aarch64.neon.{a.dtype.name[0]}mmla.v4i32.v16i8", S32, 4, total, a, b)
    for word in range(2):
        rows = a.bitcast(U32).shuffle([word, word, 2 + word, 2 + word]).bitcast(a.dtype)
        total = dot(total, rows, b.bitcast(U32).shuffle([word, 2 + word] * 2).bitcast(b.dtype))
    return total


def _unsigned_first(a: Value, b: Value) -> tuple[Value, Value]:
    return (a, b) if a.dtype == U8 else (b, a)


def _add_pairs(a: Value, b: Value) -> Value:
    name = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[a.lanes]
    return a.f.intrinsic(f"llvm.x86.{name}", S32, a.lanes // 2, a, b)


def _fields(x: Value) -> list[Value]:
    """For each place in a 32-bit word, the elements there, as f32 or s32."""
    count = 32 // x.dtype.bits
    if x.dtype.is_float:
        return [widen(x.shuffle(range(place, x.lanes, count))) for place in range(count)]
    words = x.bitcast(S32 if x.dtype.kind == "signed" else U32)
    return [(words << 32 - x.dtype.bits * (place + 1) >> 32 - x.dtype.bits).to(S32) for place in range(count)]


def look_up(table: Sequence[float], index: Value) -> Value:
    """One of 16 f32 for each lane, by the low four bits of its s32 index."""
    f, lanes = index.f, index.lanes
    if lanes == 16:
        return f.intrinsic("llvm.x86.avx512.permvar.sf.512", F32, lanes, f.const(table, F32), index)
    if f.target.has("avx2"):
        low, high = (
            f.intrinsic("llvm.x86.avx2.permps", F32, 8, f.const(t, F32), index) for t in (table[:8], table[8:])
        )
        return select(index << 28 < 0, high, low)
    if lanes == 8:
        return concatenate([look_up(table, half) for half in split(index, 4)])
    data = f.const(table, F32).bitcast(U8)
    if f.target.arch == "aarch64":
        offsets = ((index & 15) * 0x04040404 + 0x03020100).bitcast(U8)
        return f.intrinsic("llvm.aarch64.neon.tbl4.v16i8", U8, 16, *split(data, 16), offsets).bitcast(F32)
    result = index.like(0)
    for byte in range(4):  # from the table of every entry's first byte, then second, and so on; a set top bit gives 0
        places = ((index & 15) << 8 * byte | 0x80808080 & ~(0xFF << 8 * byte)).bitcast(U8)
        result |= f.intrinsic("llvm.x86.ssse3.pshuf.b.128", U8, 16, data.shuffle(range(byte, 64, 4)), places).bitcast(
            S32
        )
    return result.bitcast(F32)
