"""The channel shuffle, which transposes each pixel's channels as a matrix. Elements are moved as plain bits."""

from kernelgen.config import Shuffle
from kernelgen.hardware.targets import Target
from kernelgen.ops.shuffle.base import ByPixels, Mover
from kernelgen.ops.shuffle.permutes import Permutes
from kernelgen.ops.shuffle.planes import Planes
from kernelgen.ops.shuffle.transposes import Elements, Squares, Staged
from kernelgen.schedules.shuffle import ShuffleSchedule, for_few_pixels

_METHODS: dict[str, type[ByPixels]] = {"permutes": Permutes, "squares": Squares, "staged": Staged, "elements": Elements}


def shuffle(config: Shuffle, target: Target, schedule: ShuffleSchedule) -> Mover:
    if schedule.method == "planes":
        return Planes(config, target, schedule)
    narrow = for_few_pixels(schedule)
    return _METHODS[schedule.method](config, target, schedule, _METHODS[narrow.method](config, target, narrow))
