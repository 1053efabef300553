"""The shape of the register tile: `rows` of src, each broadcast, times `vectors` of weights."""

from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import ceil_div, evenly
from kernelgen.schedules.arithmetic import Arithmetic

LATENCY, PER_CYCLE = 4, 2  # of a multiply-add; as many loads start in a cycle
VARIED_ROWS = 8  # where any number of rows may be left over, each has its own code; general registers end here too


def most_rows(arithmetic: Arithmetic, target: Target, vectors: int) -> int:
    """Beside the sums, the registers hold the vectors of weights and one broadcast of src."""
    rows = (target.registers - vectors - 1 - arithmetic.temporaries) // vectors
    return min(rows - rows % 2, VARIED_ROWS) if arithmetic.instruction == "matrix_dot" else rows


def unroll(target: Target) -> int:
    """With 16 registers a tile is so small that the loop's own instructions count. SSE has no registers to spare."""
    return 2 if target.registers == 16 and target.has("avx") else 1


def step_cycles(rows: int, vectors: int) -> float:
    """The time of one word of k. The small last term prefers fewer loads among tiles that keep the multipliers busy."""
    return max(rows * vectors / PER_CYCLE, (rows + vectors) / PER_CYCLE, LATENCY) + (rows + vectors) / 16


def split(size: int, piece: int) -> list[tuple[int, int]]:
    """The lengths of the pieces, each with its number."""
    whole, rest = divmod(size, piece)
    return [(piece, whole), (rest, 1)] if rest else [(piece, whole)]


def shapes(
    arithmetic: Arithmetic, target: Target, m: int | None, n: int | None, row_limit: int = 32, typical_m: int = 120
) -> list[tuple[int, int]]:
    """Lists tiles as (rows, vectors), those with the fewest cycles for an m × n result first."""
    height = max(typical_m if m is None else m, 1)
    width = 60 if n is None else ceil_div(max(n, 1), arithmetic.lanes)
    cycles = {}
    for vectors in range(1, min(width, target.registers // 5) + 1):
        rows = min(most_rows(arithmetic, target, vectors), row_limit, VARIED_ROWS if m is None else height)
        if m is not None and arithmetic.instruction != "matrix_dot":
            rows = evenly(height, rows)  # as many tiles, but of equal height
        total = sum(a * b * step_cycles(r, v) for r, a in split(height, rows) for v, b in split(width, vectors))
        cycles[rows, vectors] = total * (1 if vectors.bit_count() == 1 else 1.02)  # odd widths must earn their place
    return sorted(cycles, key=cycles.__getitem__)
