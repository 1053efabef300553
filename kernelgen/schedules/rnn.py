"""The register tile of a recurrent layer's two products."""

import math
from dataclasses import dataclass

from kernelgen.config import Rnn
from kernelgen.dtypes import F32
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.tile import VARIED_ROWS, step_cycles
from kernelgen.targets import Target

USUAL_BATCH, USUAL_STEPS = 24, 24  # stand in for runtime sizes
CHUNK_ROWS = 192
STREAM_CYCLES = 1 / 4  # what a vector of weights costs a tile for coming from beyond L1


@dataclass(frozen=True)
class RnnSchedule:
    rows: int
    vectors: int  # the width of a panel of weights
    chunk_rows: int  # about this many rows of src, in whole steps, are multiplied at once
    prefetch: bool  # the weights, in tiles of several rows


def candidates(config: Rnn, target: Target) -> list[RnnSchedule]:
    arithmetic, gates = Arithmetic.floats(target), config.gates
    batch = USUAL_BATCH if config.batch is None else config.batch
    steps = USUAL_STEPS if config.steps is None else config.steps
    width = gates * -(-config.hidden // target.lanes)

    def cycles(tile: tuple[int, int]) -> float:
        rows, vectors = tile

        def product(height: int) -> float:
            tiles = -(-max(height, 1) // rows)
            return tiles * (step_cycles(-(-max(height, 1) // tiles), vectors) + STREAM_CYCLES * vectors)

        block = math.lcm(vectors, gates)
        panels = -(-width // block) * block // vectors
        return panels * (config.input * product(steps * batch) + config.hidden * steps * product(batch))

    # One register is left over: with none, LLVM starts a broadcast early and spills a sum.
    free = target.registers - 2 - arithmetic.temporaries
    tiles = sorted(((min(free // vectors - 1, VARIED_ROWS), vectors) for vectors in (4, 3, 2, 1)), key=cycles)
    large = width * target.lanes * (config.input + config.hidden) * F32.bytes > target.l2 // 2
    options = [(CHUNK_ROWS, large), (CHUNK_ROWS, not large), (CHUNK_ROWS // 4, large)]
    return [RnnSchedule(*tile, *option) for option in options for tile in tiles[:3]]
