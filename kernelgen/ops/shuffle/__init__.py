"""The channel shuffle, which transposes each pixel's channels as a matrix. Elements are moved as plain bits."""

from kernelgen.config import Shuffle
from kernelgen.ops.shuffle.base import Mover
from kernelgen.ops.shuffle.permutes import Permutes
from kernelgen.ops.shuffle.planes import Planes
from kernelgen.ops.shuffle.transposes import Squares, Staged
from kernelgen.schedules.shuffle import ShuffleSchedule
from kernelgen.targets import Target

_METHODS: dict[str, type[Mover]] = {"planes": Planes, "permutes": Permutes, "squares": Squares, "staged": Staged}


def shuffle(config: Shuffle, target: Target, schedule: ShuffleSchedule) -> Mover:
    return _METHODS[schedule.method](config, target, schedule)
