"""The register tile of a recurrent layer's two products."""

from dataclasses import dataclass

from kernelgen.config import Rnn
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.tile import VARIED_ROWS, most_rows, step_cycles
from kernelgen.targets import Target

USUAL_BATCH, USUAL_STEPS = 24, 24  # stand in for runtime sizes
CHUNK_ROWS = (192, 48)


@dataclass(frozen=True)
class RnnSchedule:
    rows: int
    vectors: int  # the width of a panel of weights: it divides the number of gates, or is a multiple of it
    chunk_rows: int  # about this many rows of src, in whole steps, are multiplied at once


def candidates(config: Rnn, target: Target) -> list[RnnSchedule]:
    arithmetic, gates = Arithmetic.floats(target), config.gates
    batch = USUAL_BATCH if config.batch is None else config.batch
    steps = USUAL_STEPS if config.steps is None else config.steps
    width = gates * -(-config.hidden // target.lanes)

    def cycles(tile: tuple[int, int]) -> float:
        rows, vectors = tile

        def product(height: int) -> float:
            tiles = -(-max(height, 1) // rows)
            return tiles * step_cycles(-(-max(height, 1) // tiles), vectors)

        return -(-width // vectors) * (config.input * product(steps * batch) + config.hidden * steps * product(batch))

    widths = [vectors for vectors in (4, 3, 2, 1) if gates % vectors == 0 or vectors % gates == 0]
    tiles = sorted(
        ((min(most_rows(arithmetic, target, vectors), VARIED_ROWS), vectors) for vectors in widths), key=cycles
    )
    return [RnnSchedule(*tile, chunk_rows) for chunk_rows in CHUNK_ROWS for tile in tiles[:2]]
