"""What the ways of shuffling share: where a channel lies, where it comes from, and the loop over pixels."""

from abc import abstractmethod
from collections.abc import Iterator

from kernelgen.config import Shuffle
from kernelgen.dtypes import F32, unsigned
from kernelgen.lang import Function, Int, Value, View, minimum, select
from kernelgen.ops.program import Arguments, Plan, Program
from kernelgen.schedules.shuffle import Geometry, ShuffleSchedule
from kernelgen.targets import Target

BYTES_A_CYCLE = 16


def cover(f: Function, start: Int, stop: Int, size: int) -> Iterator[Int]:
    """The starts of pieces of `size` that cover a range at least that long. The last may overlap the one before."""
    for index in f.loop(start, stop, size):
        yield index if size == 1 else minimum(index, stop - size)


class Mover(Program[Shuffle, ShuffleSchedule]):
    def __init__(self, config: Shuffle, target: Target, schedule: ShuffleSchedule) -> None:
        super().__init__(config, target, schedule)
        self.shape = Geometry.of(config)
        self.lanes = schedule.channels * schedule.pixels
        self.scratch_bytes = 0

    def plan(self, args: Arguments) -> Plan:
        shape = self.shape
        size = shape.images * shape.pixels * shape.padded * shape.element
        return Plan(size // BYTES_A_CYCLE, thread_bytes=self.scratch_bytes)

    def image(self, args: Arguments, name: str, index: Int) -> View:
        """By block, pixel and channel."""
        shape = self.shape
        dtype = F32 if shape.element == 4 else unsigned(8 * shape.element)  # AVX shuffles only floats at full width
        strides = (shape.padded * shape.pixels, shape.pixels * shape.block, shape.block, 1)
        return View(args.pointer(name), dtype, strides)[index]

    def at(self, image: View, channel: Int, pixel: Int = 0) -> View:
        if self.shape.channels_last:
            return image.at(0, pixel, channel)
        return image.at(channel // self.shape.block, pixel, channel % self.shape.block)


class ByPixels(Mover):
    """A task is a `grain` of pixels, with all their channels. An image's last task also takes what is left over."""

    @property
    def grain(self) -> int:
        return self.schedule.pixels

    @abstractmethod
    def move(self, src: View, dst: View, start: Int, stop: Int, local: Value) -> None:
        """At least a grain of pixels of one image."""

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return self.shape.images * (self.shape.pixels // self.grain)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f, each, task = args.f, self.shape.pixels // self.grain, args.f.var(begin)
        most = max(self.schedule.span // self.grain, 1) if self.schedule.span else each
        for _ in f.repeat(lambda: task.value < end):
            image, first = task.value // each, task.value % each
            last = minimum(first + minimum(end - task.value, most), each)
            task.value += last - first
            stop = select(last < each, last * self.grain, self.shape.pixels)
            self.move(self.image(args, "src", image), self.image(args, "dst", image), first * self.grain, stop, local)
