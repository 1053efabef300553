"""The register tile and the blocks of a recurrent layer's two products."""

import math
from dataclasses import dataclass

from kernelgen.config import Operand, Rnn
from kernelgen.hardware.dtypes import F32
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import ceil_div, evenly, round_up, size_of
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.product import K_UNIT, PANEL_COLUMNS, Blocking, Factors, cached_panel
from kernelgen.schedules.tile import LATENCY, PER_CYCLE, VARIED_ROWS, step_cycles, unroll

USUAL_SIZES = {"batch": 24, "steps": 24}  # for a runtime size with no typical value
CHUNK_ROWS = 192
STREAM_CYCLES = 1 / 4  # what a vector of weights costs a tile for coming from beyond L1


@dataclass(frozen=True)
class RnnSchedule:
    rows: int  # of the register tile
    vectors: int
    chunk_rows: int  # about this many rows of src, in whole steps, are multiplied at once
    prefetch: bool  # whether tiles of several rows prefetch weights


def typical(config: Rnn, name: str) -> int:
    """The value of `steps` or `batch`, or its typical one if the call decides."""
    return config.typical(size_of(getattr(config, name), name), USUAL_SIZES)


def typical_chunk(config: Rnn, schedule: RnnSchedule) -> int:
    """The rows of src that are typically multiplied at once."""
    batch = typical(config, "batch")
    return max(min(typical(config, "steps") * batch, schedule.chunk_rows), batch)


def gate_columns(config: Rnn, target: Target) -> int:
    """The columns of either matrix, with each gate padded to whole vectors."""
    return config.gates * round_up(config.hidden, target.lanes)


def panel_columns(config: Rnn, target: Target) -> int:
    """The width of both matrices' panels. Every step reads the recurrent matrix, so it stays in L2 if it fits."""
    n = gate_columns(config, target)
    stays = n * config.hidden * F32.bytes < target.l2
    return cached_panel(Arithmetic.floats(target), n) if stays else PANEL_COLUMNS


def block_columns(config: Rnn, target: Target, schedule: RnnSchedule) -> int:
    """The columns of a task: whole hidden units, and enough for a tile that is widened for a small batch."""
    vectors = math.lcm(schedule.vectors, config.gates)
    return vectors * ceil_div(LATENCY * PER_CYCLE, vectors * max(config.batch or 1, 1)) * target.lanes


def factors(config: Rnn, target: Target, is_recurrent: bool) -> Factors:
    """The state's product never takes bytes, since its errors come back at every step."""
    n = gate_columns(config, target)
    k = config.hidden if is_recurrent else config.input
    weights = Operand(const=True)
    precision = "medium" if is_recurrent and config.precision == "low" else config.precision
    arithmetic = Arithmetic.at_precision(precision, Operand(), weights, target, k, n, tiles=False)
    if arithmetic.lanes != target.lanes:  # the gates are interleaved by vectors of floats
        arithmetic = Arithmetic.floats(target)
    return Factors(arithmetic, n, k, weights=weights, panel=panel_columns(config, target))


def blocking(config: Rnn, target: Target, schedule: RnnSchedule, rows: int | None, factors: Factors) -> Blocking:
    """Cuts up either product. Where several tiles of rows pass, a block is one tile wide, and so stays in L1."""
    height = schedule.rows if rows is None else evenly(rows, schedule.rows)
    is_tall = (rows or config.batch or 0) > height
    columns = schedule.vectors * target.lanes if is_tall else block_columns(config, target, schedule)
    deepest = min(target.l2 // 4 // (F32.bytes * columns), target.l1 // F32.bytes // VARIED_ROWS)
    prefetch = schedule.prefetch and rows != 1
    block_k = evenly(factors.k or 0, deepest, factors.section or K_UNIT)
    return Blocking(height, schedule.vectors, block_k, columns, unroll(target), prefetch)


def _cycles(config: Rnn, target: Target, rows: int, vectors: int) -> float:
    """Estimates the time of both products with this tile."""
    steps, batch = typical(config, "steps"), typical(config, "batch")

    def per_word(height: int) -> float:
        return ceil_div(max(height, 1), rows) * (step_cycles(evenly(height, rows), vectors) + STREAM_CYCLES * vectors)

    across = round_up(gate_columns(config, target) // target.lanes, math.lcm(vectors, config.gates)) // vectors
    return across * (config.input * per_word(steps * batch) + config.hidden * steps * per_word(batch))


def candidates(config: Rnn, target: Target) -> list[RnnSchedule]:
    # One register is left over: with none, LLVM starts a broadcast early and spills a sum.
    free = target.registers - 2 - Arithmetic.floats(target).temporaries
    tiles = [(min(free // vectors - 1, VARIED_ROWS), vectors) for vectors in (4, 3, 2, 1)]
    tiles.sort(key=lambda tile: _cycles(config, target, *tile))
    large = target.exceeds_l2(gate_columns(config, target) * (config.input + config.hidden) * F32.bytes)
    options = [(CHUNK_ROWS, large), (CHUNK_ROWS, not large), (CHUNK_ROWS // 4, large)]
    schedules = [RnnSchedule(*tile, *option) for option in options for tile in tiles[:3]]
    panel = panel_columns(config, target)
    if panel > PANEL_COLUMNS:  # the best guess is a tile that never straddles two panels
        rows, vectors = next((rows, vectors) for rows, vectors in tiles if panel % (vectors * target.lanes) == 0)
        schedules.insert(0, RnnSchedule(rows, vectors, CHUNK_ROWS, large))
    return schedules
