"""A checksum of packed weights that runs at the speed of memory, for the Python client and for C programs alike.

Each 64-bit word is XORed with a key that depends on its place, and gives the term `word + low * high` of its two
halves. The checksum is the sum of the terms, modulo 2**64. A term equals `(low + 2**32) * (high + 1) - 2**32`, so any
change within one 32-bit half changes the sum. The keys and the products keep moved data and several changes from
cancelling. It detects damage, and is no defence against forgery.
"""

from kernelgen.hardware.dtypes import POINTER, S64, U64
from kernelgen.lang import CACHE_LINE, Function, Module, load, prefetch

_GOLDEN = 0x9E3779B97F4A7C15
_LANES = CACHE_LINE // U64.bytes
_AHEAD = 4096  # bytes: the hardware's prefetcher stops at each page's end


def define_checksum(module: Module, name: str, *, export: bool = True) -> Function:
    """`checksum(memory, size)` covers the whole cache lines among those bytes. A buffer of weights has no others."""
    f = module.function(name, [POINTER, S64], U64, export=export)
    memory, size = f.args
    keys = f.var(f.const(range(1, _LANES + 1), U64) * _GOLDEN)
    sums = f.var(f.const(0, U64, _LANES))
    for offset in f.loop(0, size - size % CACHE_LINE, CACHE_LINE):
        prefetch(memory + offset + _AHEAD)
        words = load(memory + offset, U64, _LANES) ^ keys.value
        sums.value += words + (words & 0xFFFFFFFF) * (words >> 32)
        keys.value += _LANES * _GOLDEN % 2**64
    f.ret(sum(sums.value.lane(lane) for lane in range(_LANES)))
    return f
