"""Operations across the lanes of vectors."""

from collections.abc import Callable, Sequence

from kernelgen.hardware.dtypes import F32
from kernelgen.lang.value import Value

SHUFFLE_BITS = 128  # shuffles are cheapest inside blocks of this size
IN_STEP = (4, 5, 6)  # registers. The CPU overlaps fewer by itself, and more would be spilled


def concatenate(parts: Sequence[Value]) -> Value:
    """The lanes of all the parts, in order."""
    if len(parts) == 1:
        return parts[0]
    low, high = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    width = max(low.lanes, high.lanes)  # a shuffle takes two vectors of one width
    return low.resize(width).shuffle([*range(low.lanes), *range(width, width + high.lanes)], high.resize(width))


def split(x: Value, lanes: int) -> list[Value]:
    return [x] if x.lanes == lanes else [x.shuffle(range(start, start + lanes)) for start in range(0, x.lanes, lanes)]


def in_step(x: Value) -> Value:
    """The same value, with all of its registers computed before any is used. It costs no instruction.

    With only 16 registers, LLVM would finish one register's chain of instructions before it begins the next one's, and
    that is further than the CPU looks ahead.
    """
    target = x.f.target
    has_few_registers = target.registers == 16 and target.has("fma") and not target.emulated
    if has_few_registers and x.dtype == F32 and x.lanes in (count * target.lanes for count in IN_STEP):
        return concatenate(x.f.tied(split(x, target.lanes)))
    return x


def interleave(parts: Sequence[Value]) -> Value:
    """Lane 0 of every part, then lane 1 of every part, and so on."""
    lanes = parts[0].lanes
    return concatenate(parts).shuffle([part * lanes + lane for lane in range(lanes) for part in range(len(parts))])


def reduce(x: Value, combine: Callable[[Value, Value], Value] = Value.__add__, lanes: int = 1) -> Value:
    """Combine a power of two of lanes into one, or into `lanes`: the low half with the high half, and so on."""
    while x.lanes > lanes:
        x = combine(*split(x, x.lanes // 2))
    return x


def any_lane(condition: Value) -> Value:
    """Whether a condition holds in at least one lane."""
    if condition.lanes == 1:
        return condition
    return condition.f.intrinsic(f"llvm.vector.reduce.or.{condition.suffix}", condition.dtype, 1, condition)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transposes n vectors of n lanes, in log2(n) rounds of shuffles that are one instruction each."""
    lanes = len(rows)
    block = min(lanes, SHUFFLE_BITS // rows[0].dtype.bits)
    # Seen as a grid of small squares of `block` × `block` elements, first each square is transposed, then the grid.
    return _transposed(_transposed(rows, 1, block), block, lanes)


def transpose_blocks(rows: Sequence[Value]) -> list[Value]:
    """Transposes each square of n lanes of these n vectors by itself."""
    return _transposed(rows, 1, len(rows))


def _transposed(rows: Sequence[Value], unit: int, span: int) -> list[Value]:
    """Transposes each square of `span` rows and lanes, as a grid of squares of `unit`."""
    rows = list(rows)
    for _ in range((span // unit).bit_length() - 1):
        before = list(rows)
        for row in range(len(rows)):
            position = row % span // unit
            first = row + (position // 2 - position) * unit
            rows[row] = _zip(before[first], before[first + span // 2], unit, span, half=position % 2)
    return rows


def _zip(a: Value, b: Value, unit: int, span: int, half: int) -> Value:
    """x86's unpack: within each `span` lanes, that half (0 or 1) of `a` and of `b`, `unit` lanes in turn."""
    order: list[int] = []
    for start in range(half * span // 2, a.lanes, span):
        for first in range(start, start + span // 2, unit):
            order += range(first, first + unit)
            order += range(a.lanes + first, a.lanes + first + unit)
    return a.shuffle(order, b)
