"""AMX: eight tile registers of 16 rows of 64 bytes. An emulated target keeps them on the stack."""

from collections.abc import Iterator
from contextlib import contextmanager

from kernelgen.dtypes import BF16, F32, S32, U8, U32, DType
from kernelgen.lang.dot import dot
from kernelgen.lang.function import Function
from kernelgen.lang.memory import View
from kernelgen.lang.value import Value

REGISTERS, ROWS, WORDS = 8, 16, 16
# The 64 bytes that ldtilecfg reads. Byte 0 selects palette 1. From byte 16 come the bytes in a row of each register,
# as 16-bit numbers, and from byte 48 the rows of each register.
CONFIGURATION = (1, *[0] * 15, *[4 * WORDS, 0] * REGISTERS, *[0] * 16, *[ROWS] * REGISTERS, *[0] * 8)


@contextmanager
def configured(f: Function, wanted: bool = True) -> Iterator[None]:
    """Other code may have set the tiles of this thread up its own way, so each call sets and releases them."""
    native = wanted and "amx-tile" in f.target.instructions
    if native:
        f.intrinsic("llvm.x86.ldtilecfg", None, 1, f.table(CONFIGURATION, U8))
    yield
    if native:
        f.intrinsic("llvm.x86.tilerelease", None, 1)


class Tiles:
    def __init__(self, f: Function) -> None:
        self.f = f
        native = "amx-tile" in f.target.instructions
        self._memory = None if native else View(f.stack(REGISTERS * ROWS * WORDS * 4), U32, (ROWS * WORDS, WORDS, 1))

    def _operands(self, register: int, rows: View) -> tuple[Value, Value, Value]:
        return self.f.const(register, U8), rows.pointer, self.f.value(rows.strides[0] * rows.dtype.bytes)

    def load(self, register: int, rows: View) -> None:
        if self._memory is None:
            self.f.intrinsic("llvm.x86.tileloadd64", None, 1, *self._operands(register, rows))
            return
        for i in self.f.loop(ROWS):
            self._memory[register, i].store(View(rows[i].pointer, U32).load(WORDS))

    def store(self, register: int, rows: View) -> None:
        if self._memory is None:
            self.f.intrinsic("llvm.x86.tilestored64", None, 1, *self._operands(register, rows))
            return
        for i in self.f.loop(ROWS):
            View(rows[i].pointer, U32).store(self._memory[register, i].load(WORDS))

    def multiply(self, total: int, a: int, b: int, a_type: DType, b_type: DType) -> None:
        """Row i of `total` gains, for every j, word j of row i of `a` dotted with each word of row j of `b`."""
        f = self.f
        if self._memory is None:
            name = "tdpbf16ps" if a_type == BF16 else f"tdpb{a_type.name[0]}{b_type.name[0]}d"
            f.intrinsic(f"llvm.x86.{name}", None, 1, *(f.const(register, U8) for register in (total, a, b)))
            return
        for i in f.loop(ROWS):
            for j in f.loop(WORDS):
                sums = self._memory[total, i].load(WORDS).bitcast(F32 if a_type == BF16 else S32)
                word = self._memory.get(a, i, j).splat(WORDS).bitcast(a_type)
                sums = dot(sums, word, self._memory[b, j].load(WORDS).bitcast(b_type))
                self._memory[total, i].store(sums.bitcast(U32))
