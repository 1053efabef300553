"""How a target multiplies two operands: with which instruction, and on which types."""

from dataclasses import dataclass, replace
from typing import Literal

from kernelgen.config import Operand
from kernelgen.config.precision import Precision
from kernelgen.hardware.dtypes import BF16, DTYPES, F8_E4M3, F8_E5M2, F32, S8, S16, S32, U8, DType
from kernelgen.hardware.targets import Target

TILE_ROWS = 16  # of an AMX tile, each of 16 words
SHORT_WORDS = 8  # of a step of `short_dot`
# The most of k that is rounded with one scale. The error of 16 bits grows with its root, and each span costs a tile
# about as much as three more words.
FINE_SPAN, COARSE_SPAN = 256, 512
SMALLEST_SIDE = 32  # a product with a shorter k or fewer columns spends more on rounding than it saves

Instruction = Literal[
    "dot",  # a word of src in every lane, by a vector of weights
    "small_dot",  # the same for weights of up to 7 bits on x86 without VNNI
    "short_dot",  # the same there for floats that are rounded so that `SHORT_WORDS` words add up in 16 bits
    "matrix_dot",  # Arm's 2×2 products
    "tiles",  # AMX
    "diagonal",  # as dot, but each vector of weights has its own src
    "along_k",  # a vector of src by a vector of one column of weights
]


def _temporaries(target: Target) -> int:
    """SSE's instructions overwrite an operand, so they need one more register for a copy of it."""
    return 2 if target.arch == "x86_64" and not target.has("avx") else 1


def has_vnni(target: Target) -> bool:
    return target.has("avxvnni") or target.has("avx512vnni")


def repays_tiles(src: Operand, k: int | None, n: int | None) -> bool:
    """AMX takes 64 bytes of k and 16 columns, however few there are. Vectors of bytes are quick, and of bf16 not."""
    k, n = (4096 if size is None else size for size in (k, n))
    return k >= 8 if DTYPES[src.dtype].is_float else k >= 32 and k * n >= 1024


@dataclass(frozen=True)
class Arithmetic:
    lanes: int
    a: DType = F32  # src and weights, as the instruction takes them
    b: DType = F32
    instruction: Instruction = "dot"
    temporaries: int = 1  # registers kept free: for the product itself, or for the next broadcast, which LLVM hoists
    rounds: bool = False  # src is of floats, and both operands are rounded to `a` and `b`
    longest_span: int = 0  # if they are rounded to integers, the most of k that shares a scale

    @property
    def depth(self) -> int:
        """The elements of k in a 32-bit word."""
        return 32 // self.a.bits

    @property
    def words(self) -> int:
        """The words of k in one instruction."""
        if self.splits:
            return 2 * TILE_ROWS
        return {"matrix_dot": 2, "short_dot": SHORT_WORDS, "tiles": TILE_ROWS}.get(self.instruction, 1)

    @property
    def splits(self) -> bool:
        """Whether 16-bit integers are multiplied as their low and high bytes, in four products of tiles."""
        return self.instruction == "tiles" and self.a == S16

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and the vectors of the result that AMX's four registers of sums hold."""
        return (TILE_ROWS, 1) if self.splits else (2 * TILE_ROWS, 2)

    @property
    def columns(self) -> int:
        """The columns of the result in one register."""
        return 1 if self.instruction == "along_k" else self.lanes

    @property
    def total(self) -> DType:
        return F32 if self.a.is_float else S32

    @property
    def compensates(self) -> bool:
        """Bytes have no room to subtract a zero point, so its share of the sum is taken off afterwards."""
        return self.a.bits == 8

    @property
    def rounded_type(self) -> str | None:
        """The name of the type that a float src is rounded to, if it is."""
        return {U8: S8}.get(self.a, self.a).name if self.rounds else None

    def is_faster_everywhere(self, target: Target) -> bool:
        """False for 16-bit integers without VNNI. On some such CPUs, they gain only by halving the weights' bytes."""
        return self.a != S16 or has_vnni(target)

    def partner(self, dtype: DType) -> DType:
        """What a vector instruction multiplies an operand of that type with. Tiles take any signs, and vectors not."""
        if self.instruction == "tiles":
            return U8 if dtype == S8 else S8
        return self.b if dtype == self.a else self.a

    def for_seven_bits(self, src: Operand, weights: Operand, target: Target) -> "Arithmetic | None":
        """A quicker arithmetic that is exact for weights of seven bits, if there is one."""
        applies = self.a == S16 and target.arch == "x86_64" and (src.dtype, weights.dtype) == ("u8", "s8")
        return Arithmetic(self.lanes, U8, S8, "small_dot", self.temporaries + 1) if applies else None

    def on_tiles(self, target: Target, k: int) -> "Arithmetic":
        """Moves a product of rounded 16-bit integers to AMX, if the target has it and each run of k repays a tile.

        Four products of bytes take a quarter of vpdpwssd's time, but each span's sums go through memory.
        """
        if self.rounds and self.a == S16 and target.has("amx-tile") and k >= 128:
            return replace(self, instruction="tiles", longest_span=COARSE_SPAN)
        return self

    @classmethod
    def floats(cls, target: Target) -> "Arithmetic":
        return cls(target.lanes, temporaries=_temporaries(target))

    @classmethod
    def halfwords(cls, target: Target) -> "Arithmetic":
        """16-bit integer products, which every target has. They have room to subtract zero points first."""
        temporaries = _temporaries(target) if target.arch == "x86_64" else 6
        return cls(target.lanes if target.has("avx2") else 4, S16, S16, temporaries=temporaries)

    @classmethod
    def rounded(cls, precision: Precision, target: Target, *, tiles: bool = True) -> "Arithmetic | None":
        """The fastest arithmetic that rounds floats no further than `precision` allows. None if f32 is as fast."""
        if precision == "highest":
            return None
        tiles = tiles and target.has("amx-tile")
        if precision == "low" and (has_vnni(target) or target.has("dotprod")):
            exact = cls.of(Operand(dtype="s8"), Operand(dtype="s8"), target, tiles=tiles)
            return replace(exact, rounds=True, longest_span=COARSE_SPAN)
        if precision != "high" and (tiles or target.has("i8mm")):
            return replace(cls.of(Operand(dtype="bf16"), Operand(dtype="bf16"), target, tiles=tiles), rounds=True)
        if target.arch != "x86_64":  # Arm multiplies 16-bit integers no faster than floats
            return None
        if precision == "low":
            short = replace(cls.halfwords(target), a=U8, b=S8, instruction="short_dot")
            return replace(short, rounds=True, longest_span=FINE_SPAN)  # to make up for its coarser bytes
        span = FINE_SPAN if precision == "high" else COARSE_SPAN
        return replace(cls.halfwords(target), rounds=True, longest_span=span)

    @classmethod
    def at_precision(
        cls, precision: Precision, src: Operand, weights: Operand, target: Target, k: int, n: int, *, tiles: bool = True
    ) -> "Arithmetic":
        """As `of`, but floats are rounded where `precision` allows it and a product of this size gains by it."""
        exact = cls.of(src, weights, target, tiles=tiles)
        rounded = cls.rounded(precision, target, tiles=tiles)
        a, b = DTYPES[src.dtype], DTYPES[weights.dtype]
        if rounded is None or not a.is_float or src.quantize or weights.group or b.bits < rounded.b.bits:
            return exact
        if not (weights.const or rounded.is_faster_everywhere(target)):
            return exact
        side = SMALLEST_SIDE * (1 if rounded.is_faster_everywhere(target) else 2)
        repays = min(k, n) >= side and k * n >= 4 * side**2
        return rounded if repays and rounded.a.bits < exact.a.bits else exact

    @classmethod
    def of(cls, src: Operand, weights: Operand, target: Target, *, tiles: bool = False) -> "Arithmetic":
        """`tiles` allows AMX where the operands do."""
        a = S8 if src.quantize else DTYPES[src.dtype]
        b = DTYPES[weights.dtype]
        best: Instruction = "matrix_dot" if target.has("i8mm") else "dot"
        if tiles and target.has("amx-tile") and not (weights.group or src.quantize):
            best = "tiles"
        if a.is_float:
            exact_in_bf16 = {a, b} <= {BF16, F8_E4M3, F8_E5M2} and not weights.group
            if exact_in_bf16 and (target.has("avx512bf16") or target.has("bf16")):
                return cls(target.lanes, BF16, BF16, best)
            return cls.floats(target)
        lanes = target.lanes if target.has("avx2") else 4
        other = U8 if a == S8 else S8  # x86 multiplies unsigned by signed bytes, and Arm like by like
        if best == "tiles":
            return cls(lanes, a, S8 if b == S8 else U8, best)
        if not (src.zero_point and weights.group):  # that would need a column sum for each group, beside the weights
            if target.has("dotprod"):
                return cls(lanes, a, a, best)
            if has_vnni(target):
                return cls(lanes, a, other, best)
            if b.bits == 4 and target.arch == "x86_64":
                return cls(lanes, a, other, "small_dot", temporaries=4)
        return cls.halfwords(target)
