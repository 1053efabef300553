"""AMX: eight tile registers of up to 16 rows of 64 bytes. An emulated target keeps them on the stack."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kernelgen.hardware.dtypes import BF16, F32, S32, S64, U8, U32, DType
from kernelgen.lang.dot import dot
from kernelgen.lang.function import Function
from kernelgen.lang.lanes import reduce
from kernelgen.lang.memory import View
from kernelgen.lang.numeric import maximum
from kernelgen.lang.value import Int, Value

REGISTERS, ROWS, WORDS = 8, 16, 16
# The 64 bytes that ldtilecfg reads, as words. Byte 0 selects palette 1. From byte 16 come the bytes in a row of each
# register, as 16-bit numbers, and from byte 48 the rows of each register.
_PALETTE_AND_WIDTHS = (1, 0, 0, 0, *[4 * WORDS * 0x10001] * (REGISTERS // 2), *[0] * 8)
_ROWS_WORD = 12


@contextmanager
def borrowed(f: Function, used: bool = True) -> Iterator[None]:
    """Restore the tiles' configuration after a use, since some libraries set it only once for each thread."""
    if not (used and "amx-tile" in f.target.instructions):
        yield
        return
    before = View(f.stack(4 * WORDS), U8)
    f.intrinsic("llvm.x86.sttilecfg", None, 1, before.pointer)
    yield
    for was_configured in f.branch(before.get() > 0):
        if was_configured:
            f.intrinsic("llvm.x86.ldtilecfg", None, 1, before.pointer)
        else:
            f.intrinsic("llvm.x86.tilerelease", None, 1)


class Tiles:
    def __init__(self, f: Function, heights: Sequence[Int]) -> None:
        """`heights` are each register's rows, from 1 to 16. What the registers held may be lost."""
        self.f = f
        self._heights = heights
        native = "amx-tile" in f.target.instructions
        self._memory = None if native else View(f.stack(REGISTERS * ROWS * WORDS * 4), U32, (ROWS * WORDS, WORDS, 1))
        if native:
            self._configure()

    def _configure(self) -> None:
        """Set the configuration only if it differs, since reading it is far quicker."""
        f = self.f
        room = View(f.stack(4 * WORDS), S32)
        one_row: dict[Int, list[int]] = {}  # for each height, the words that give one row to the registers that have it
        for register, rows in enumerate(self._heights):
            word, byte = divmod(register, 4)
            one_row.setdefault(rows, [0] * WORDS)[_ROWS_WORD + word] |= 1 << (8 * byte)
        wanted = f.const(_PALETTE_AND_WIDTHS, S32)
        for rows, words in one_row.items():
            wanted += f.const(words, S32) * f.value(rows).to(S32)
        f.intrinsic("llvm.x86.sttilecfg", None, 1, room.pointer)
        for _ in f.when(reduce((room.load(WORDS) ^ wanted).bitcast(U32), maximum) > 0):
            room.store(wanted)
            f.intrinsic("llvm.x86.ldtilecfg", None, 1, room.pointer)

    def _operands(self, register: int, rows: View) -> tuple[Value, Value, Value]:
        return self.f.const(register, U8), rows.pointer, self.f.value(rows.strides[0] * rows.dtype.bytes).to(S64)

    def clear(self, register: int) -> None:
        if self._memory is None:
            self.f.intrinsic("llvm.x86.tilezero", None, 1, self.f.const(register, U8))
            return
        for i in self.f.loop(ROWS):
            self._memory[register, i].store(self.f.const(0, U32, WORDS))

    def load(self, register: int, rows: View, *, once: bool = False) -> None:
        """Rows that are read only `once` push nothing out of L1."""
        if self._memory is None:
            name = "tileloaddt164" if once else "tileloadd64"
            self.f.intrinsic(f"llvm.x86.{name}", None, 1, *self._operands(register, rows))
            return
        for i in self.f.loop(self._heights[register]):
            self._memory[register, i].store(View(rows[i].pointer, U32).load(WORDS))

    def store(self, register: int, rows: View) -> None:
        if self._memory is None:
            self.f.intrinsic("llvm.x86.tilestored64", None, 1, *self._operands(register, rows))
            return
        for i in self.f.loop(self._heights[register]):
            View(rows[i].pointer, U32).store(self._memory[register, i].load(WORDS))

    def multiply(self, total: int, a: int, b: int, a_type: DType, b_type: DType) -> None:
        """Row i of `total` gains, for every j, word j of row i of `a` dotted with each word of row j of `b`."""
        f = self.f
        if self._memory is None:
            name = "tdpbf16ps" if a_type == BF16 else f"tdpb{a_type.name[0]}{b_type.name[0]}d"
            f.intrinsic(f"llvm.x86.{name}", None, 1, *(f.const(register, U8) for register in (total, a, b)))
            return
        for i in f.loop(self._heights[total]):
            for j in f.loop(WORDS):
                sums = self._memory[total, i].load(WORDS).bitcast(F32 if a_type == BF16 else S32)
                word = self._memory.get(a, i, j).splat(WORDS).bitcast(a_type)
                sums = dot(sums, word, self._memory[b, j].load(WORDS).bitcast(b_type))
                self._memory[total, i].store(sums.bitcast(U32))
