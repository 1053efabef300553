"""Picking lanes of f32 by indices that are known only at run time. `Value.shuffle` takes constant ones."""

from collections.abc import Sequence

from kernelgen.hardware.dtypes import F32, S32, U8
from kernelgen.lang.lanes import concatenate, split
from kernelgen.lang.numeric import select
from kernelgen.lang.value import Value

_X86 = {  # by lanes: the feature that has the instruction, and its intrinsic
    16: ("avx512f", "avx512.permvar.sf.512"),
    8: ("avx2", "avx2.permps"),
    4: ("avx", "avx.vpermilvar.ps"),
}


def permute(x: Value, index: Value) -> Value:
    """For each lane of `index`, that lane of `x`. An index counts modulo the lanes of `x`, so any value is allowed."""
    if (x.dtype, index.dtype) != (F32, S32) or not {x.lanes, index.lanes} <= _X86.keys():
        got = f"{x.lanes} {x.dtype} by {index.lanes} {index.dtype}"
        raise TypeError(f"permute takes 4, 8 or 16 lanes of f32 and of s32, not {got}")
    f = x.f
    native = [lanes for lanes, (feature, _) in _X86.items() if feature in f.target.instructions]
    width = min(max(native, default=4), x.lanes, index.lanes)  # the lanes that one instruction gives
    if index.lanes > width:
        return concatenate([permute(x, part) for part in split(index, width)])
    if f.target.arch == "aarch64":
        registers = split(x.bitcast(U8), 16)
        name = f"llvm.aarch64.neon.tbl{len(registers)}.v16i8"
        return f.intrinsic(name, U8, 16, *registers, _byte_offsets(index, x.lanes)).bitcast(F32)
    if x.lanes > width:
        low, high = (permute(half, index) for half in split(x, x.lanes // 2))
        sign = index << (33 - x.lanes.bit_length())  # the bit that picks a half becomes the sign
        return select(sign < 0, high, low)
    if native:
        return f.intrinsic(f"llvm.x86.{_X86[width][1]}", F32, width, x, index)
    return _pshufb(x.bitcast(U8), _byte_offsets(index, 4)).bitcast(F32)


def look_up(table: Sequence[float], index: Value) -> Value:
    """One of 16 f32 for each lane, by the low four bits of its s32 index."""
    f = index.f
    if f.target.arch != "x86_64" or f.target.has("avx2"):
        return permute(f.const(table, F32), index)
    if index.lanes > 4:
        return concatenate([look_up(table, part) for part in split(index, 4)])
    # The same byte of all 16 entries fills one register, so four byte shuffles do it without permute's three blends.
    data = f.const(table, F32).bitcast(U8)
    result = index.like(0)
    for byte in range(4):
        others = 0x80808080 & ~(0xFF << (8 * byte))  # pshufb gives 0 where the top bit of an offset is set
        offsets = (((index & 15) << (8 * byte)) | others).bitcast(U8)
        result |= _pshufb(data.shuffle(range(byte, 64, 4)), offsets).bitcast(S32)
    return result.bitcast(F32)


def _byte_offsets(index: Value, lanes: int) -> Value:
    """The offsets of the four bytes of each indexed lane."""
    return ((index & (lanes - 1)) * 0x04040404 + 0x03020100).bitcast(U8)


def _pshufb(data: Value, offsets: Value) -> Value:
    return data.f.intrinsic("llvm.x86.ssse3.pshuf.b.128", U8, 16, data, offsets)
