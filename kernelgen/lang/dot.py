"""Dot-product instructions, each with a portable definition for targets that lack it."""

from kernelgen.hardware.dtypes import BF16, F32, S8, S16, S32, U8, U32
from kernelgen.lang.convert import as_native, widen
from kernelgen.lang.lanes import concatenate, split
from kernelgen.lang.numeric import fma
from kernelgen.lang.value import Value

# pmaddubsw and pmaddwd, by the type of their first operand: the result's type, and the intrinsic for each width.
_PAIR_SUMS = {
    U8: (S16, {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}),
    S16: (S32, {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}),
}


def dot(total: Value, a: Value, b: Value) -> Value:
    """To each lane of `total`, add the products of the elements of `a` and `b` that lie in its 32 bits."""
    f = total.f
    lanes = total.lanes
    bits = 32 * lanes
    native = f.target.instructions
    if a.dtype == F32:
        return fma(a, b, total)
    if a.dtype == BF16 and "avx512bf16" in native:
        return f.intrinsic(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", F32, lanes, total, as_native(a), as_native(b))
    if a.dtype == BF16 and "bf16" in native:
        return f.intrinsic("llvm.aarch64.neon.bfdot.v4f32.v8bf16", F32, lanes, total, as_native(a), as_native(b))
    has_vnni = "avxvnni" in native or "avx512vnni" in native
    if a.dtype == S16 and has_vnni:
        return f.intrinsic(f"llvm.x86.avx512.vpdpwssd.{bits}", S32, lanes, total, a, b)
    if a.dtype == S16 and f.target.arch == "x86_64":
        return total + add_pairs(a, b)
    if {a.dtype, b.dtype} == {U8, S8} and has_vnni:
        return f.intrinsic(f"llvm.x86.avx512.vpdpbusd.{bits}", S32, lanes, total, *_unsigned_first(a, b))
    if a.dtype == b.dtype and a.dtype.bits == 8 and "dotprod" in native:
        return f.intrinsic(f"llvm.aarch64.neon.{a.dtype.name[0]}dot.v4i32.v16i8", S32, lanes, total, a, b)
    for x, y in zip(_fields(a), _fields(b), strict=True):
        total = fma(x, y, total) if total.dtype == F32 else total + x * y
    return total


def small_dot(total: Value, a: Value, b: Value) -> Value:
    """`dot` of u8 and s8 on x86 without VNNI. Pairs saturate at 16 bits, so one side must hold 4-bit numbers."""
    pairs = add_pairs(*_unsigned_first(a, b))
    return total + add_pairs(pairs, pairs.like(1))


def matrix_dot(total: Value, a: Value, b: Value) -> Value:
    """Adds a 2×2 product to `total`, which is row-major. The halves of `a` are two rows, and of `b` two columns."""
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


def add_pairs(a: Value, b: Value) -> Value:
    """The sums of neighbouring products of u8 and s8, or of s16, in integers of twice the width. Only x86 has it."""
    bits = a.lanes * a.dtype.bits
    result, names = _PAIR_SUMS[a.dtype]
    if bits > 128 and {256: "avx2", 512: "avx512bw"}[bits] not in a.f.target.instructions:
        return concatenate(list(map(add_pairs, split(a, a.lanes // 2), split(b, b.lanes // 2))))
    return a.f.intrinsic(f"llvm.x86.{names[bits]}", result, a.lanes // 2, a, b)


def _fields(x: Value) -> list[Value]:
    """Vectors of f32 or s32: the first element of every 32-bit word of `x`, then the second, and so on."""
    bits = x.dtype.bits
    count = 32 // bits
    if x.dtype.is_float:
        return [widen(x.shuffle(range(place, x.lanes, count))) for place in range(count)]
    words = x.bitcast(S32 if x.dtype.kind == "signed" else U32)
    return [((words << (32 - bits * (place + 1))) >> (32 - bits)).to(S32) for place in range(count)]
