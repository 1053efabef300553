"""The channel shuffle, which transposes each pixel's channels as a matrix. Elements are moved as plain bits."""

from kernelgen.config import Shuffle
from kernelgen.ops.program import Program
from kernelgen.ops.shuffle.permutes import Permutes
from kernelgen.ops.shuffle.planes import Planes
from kernelgen.ops.shuffle.transposes import Squares, Staged
from kernelgen.schedules.shuffle import ShuffleSchedule
from kernelgen.targets import Target


def shuffle(config: Shuffle, target: Target, schedule: ShuffleSchedule) -> Program[Shuffle, ShuffleSchedule]:
    methods = {"planes": Planes, "permutes": Permutes, "squares": Squares, "staged": Staged}
    return methods[schedule.method](config, target, schedule)
