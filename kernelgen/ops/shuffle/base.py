"""What the ways of shuffling share: where a channel lies, where it comes from, and the loop over pixels."""

from abc import abstractmethod
from collections.abc import Iterator

from kernelgen.config import Shuffle
from kernelgen.hardware.dtypes import F32, S64, U64, unsigned
from kernelgen.hardware.targets import Target
from kernelgen.lang import Function, Int, Value, View, maximum, minimum, select
from kernelgen.ops.program import Arguments, CallPlan, CpuOp
from kernelgen.schedules.shuffle import Geometry, ShuffleSchedule, fewest_pixels

BYTES_A_CYCLE = 16


def cover(f: Function, start: Int, stop: Int, size: int) -> Iterator[Int]:
    """Loops over pieces of `size` that cover a range at least that long. The last may overlap the one before."""
    for index in f.loop(start, stop, size):
        yield index if size == 1 else minimum(index, stop - size)


def count_pieces(length: Int, size: int) -> Int:
    """Counts the pieces of `size` in `length`, where the last takes the rest too. Only an empty range has none."""
    return maximum(length // size, minimum(length, 1))


def divide(index: Value, count: Int) -> tuple[Value, Value]:
    """Computes `divmod` of numbers that are not negative, without the instructions that a sign would need."""
    a, b = index.to(U64), index.like(count).to(U64)
    return (a // b).to(S64), (a % b).to(S64)


class Mover(CpuOp[Shuffle, ShuffleSchedule]):
    def __init__(self, config: Shuffle, target: Target, schedule: ShuffleSchedule) -> None:
        super().__init__(config, target, schedule)
        self.shape = Geometry.of(config)
        self.lanes = schedule.channels * schedule.pixels

    @property
    def scratch_bytes(self) -> int:
        return 0

    def pixels(self, args: Arguments) -> Int:
        return args.evaluate(self.shape.pixels)

    def plan(self, args: Arguments) -> CallPlan:
        size = args.evaluate(self.shape.images) * self.pixels(args) * (self.shape.padded * self.shape.element)
        return CallPlan(size // BYTES_A_CYCLE, thread_bytes=self.scratch_bytes)

    def image(self, args: Arguments, name: str, index: Int) -> View:
        """Returns one image of src or dst, by block of channels, pixel, and channel within the block."""
        shape, pixels = self.shape, self.pixels(args)
        dtype = F32 if shape.element == 4 else unsigned(8 * shape.element)  # AVX shuffles only floats at full width
        strides = (shape.padded * pixels, pixels * shape.block, shape.block, 1)
        return View(args.pointer(name), dtype, strides)[index]

    def at(self, image: View, channel: Int, pixel: Int = 0) -> View:
        if self.shape.channels_last:
            return image.at(0, pixel, channel)
        return image.at(channel // self.shape.block, pixel, channel % self.shape.block)


class ByPixels(Mover):
    """A task is a `grain` of pixels, with all their channels. An image's last task also takes what is left over.

    An image with fewer pixels than a grain, which only a runtime size can give, is one task for the mover `narrow`.
    """

    def __init__(
        self, config: Shuffle, target: Target, schedule: ShuffleSchedule, narrow: "ByPixels | None" = None
    ) -> None:
        super().__init__(config, target, schedule)
        self.narrow = narrow or self

    @property
    def grain(self) -> int:
        """The pixels that one step of `move` takes."""
        return self.schedule.pixels

    @abstractmethod
    def move(self, src: View, dst: View, start: Int, stop: Int, local: Value) -> None:
        """Shuffles the pixels of one image from `start` up to `stop`, which are at least a grain."""

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return args.evaluate(self.shape.images) * count_pieces(self.pixels(args), self.grain)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f = args.f
        pixels = self.pixels(args)
        task = f.var(begin)
        each = count_pieces(pixels, self.grain)  # the tasks of one image
        most = max(self.schedule.span // self.grain, 1) if self.schedule.span else each  # the tasks of one move
        may_be_short = max(fewest_pixels(self.config), 1) < self.grain
        for _ in f.repeat(lambda: task.value < end):
            image, first = divide(task.value, each)
            last = minimum(first + minimum(end - task.value, most), each)
            task.value += last - first
            stop = select(last < each, last * self.grain, pixels)
            src, dst = (self.image(args, name, image) for name in ("src", "dst"))
            for short in f.branch(may_be_short and pixels < self.grain):
                mover = self.narrow if short else self
                mover.move(src, dst, first * self.grain, stop, local)
