"""How a channel shuffle moves its elements."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from kernelgen.config import Shuffle
from kernelgen.config.layout import CHANNEL_BLOCKS
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import Size, evaluate, round_up, size_of

FEW = 16  # a matrix with at most this many rows or columns is moved by constant permutations
LARGEST_SQUARE = 16
SPAN_BYTES = 1024  # the length of a span of pixels within one block of channels
MAX_STAGED_BYTES = 4 << 20  # of each thread's scratch
DEFAULT_SIZES = dict.fromkeys("ndhw", 64)  # a runtime size with no typical value is taken to fill any vector


@dataclass(frozen=True)
class Geometry:
    """In every pixel, the channels are a matrix of `rows` × `columns`, and the shuffle transposes it.

    `of` gives the simplest geometry that moves the same bytes, so its images and pixels may not be the config's.
    """

    images: Size
    pixels: Size  # of one image
    rows: int
    columns: int
    block: int  # the channels of a pixel that lie together: one in nchw, all in nhwc
    element: int  # bytes

    @classmethod
    def of(cls, config: Shuffle) -> "Geometry":
        images = size_of(config.shape[0], "n")
        channels = config.channels
        element = DTYPES[config.dtype].bytes
        pixels: Size = math.prod(size_of(size, name) for name, size in config.spatial.items())
        sides = config.groups, channels // config.groups
        rows, columns = reversed(sides) if config.inverse else sides
        block = CHANNEL_BLOCKS.get(config.layout, channels if config.layout == "nhwc" else 1)
        if 0 in config.shape:
            return cls(0, 1, 1, 1, 1, element)
        if 1 in sides and channels % block == 0:  # nothing changes places, so each image is one plane to copy
            return cls(images, pixels * channels, 1, 1, 1, element)
        if pixels == 1 or channels <= block:  # each pixel's channels lie together, so the images are one row of pixels
            return cls(1, images * pixels, rows, columns, round_up(channels, block), element)
        return cls(images, pixels, rows, columns, block, element)

    @property
    def channels(self) -> int:
        return self.rows * self.columns

    @property
    def padded(self) -> int:
        """The channels, with the lanes that fill up the last block."""
        return round_up(self.channels, self.block)

    @property
    def channels_last(self) -> bool:
        return self.block >= self.channels


@dataclass(frozen=True)
class ShuffleSchedule:
    method: Literal["planes", "permutes", "squares", "staged", "elements"]
    # A vector holds `channels` consecutive channels of each of `pixels` consecutive pixels.
    channels: int
    pixels: int
    span: int = 0  # every channel of this many pixels is moved before the next pixels are begun; 0 for no limit


def fewest_pixels(config: Shuffle) -> int:
    """Returns the least that `Geometry.pixels` can be in any call."""
    return evaluate(Geometry.of(config).pixels, lambda name: config.bounds(name)[0])


def staged_bytes(shape: Geometry, lanes: int) -> int:
    """Sizes the staged method's scratch: a vector of pixels for each channel, and one of zeros."""
    return (shape.padded + 1) * lanes * shape.element


def for_few_pixels(schedule: ShuffleSchedule) -> ShuffleSchedule:
    """Returns the schedule that takes over in a call with fewer pixels than one step of `schedule` moves."""
    if schedule.method == "staged":
        return ShuffleSchedule("elements", 1, 1)
    return replace(schedule, pixels=1)


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def candidates(config: Shuffle, target: Target) -> list[ShuffleSchedule]:
    shape = Geometry.of(config)
    lanes = 4 * target.lanes // shape.element
    if shape.block == 1:  # a plane of runtime length picks its own vectors
        length = min(lanes, shape.pixels) if isinstance(shape.pixels, int) else lanes
        return [ShuffleSchedule("planes", 1, _power_of_two(length))]
    typical = max(config.typical(shape.pixels, DEFAULT_SIZES), 1)
    if shape.element < 4 and not target.has("avx2"):
        lanes = 16 // shape.element
    widest = _power_of_two(min(lanes, shape.block))
    side = min(shape.rows, shape.columns)
    narrow = min(widest, 16 // shape.element)
    # One instruction permutes 8- and 16-bit elements only within 128 bits (AVX-512's 16-bit ones aside), so they prefer
    # narrow vectors. The exception is a plain interleaving of two rows, or of four with AVX-512, which needs few
    # moves between the 128-bit parts.
    free = shape.element == 4 or (shape.element == 2 and target.has("avx512bw"))
    interleaves = shape.channels >= side * widest and (side <= 2 or (side == 4 and target.has("avx512bw")))
    widths = [widest, narrow] if free or interleaves else [narrow, widest]

    def pixels(channels: int, vectors: int = 1) -> int:
        """Counts the pixels that fill a vector. Only a whole block has the next pixel right after it in memory."""
        return _power_of_two(min(lanes // channels, typical // vectors)) if channels == shape.block else 1

    span = SPAN_BYTES // (shape.block * shape.element)
    if side <= FEW:
        # A block that holds the end of one row and the start of the next is read twice. With more than two rows that
        # is common, so pixels are taken a span at a time, which leaves the block in L1 for its second read.
        spans = [0] if shape.channels_last else [0, span]
        if side > 2 and shape.channels // side % shape.block and typical > 4 * span:
            spans.reverse()
        # Two pixels in one vector halve the shuffles. With four, joining their loads would cost more than it saves.
        paired = {width: min(lanes // width, typical, 2) if side > 2 else 1 for width in widths}
        return [ShuffleSchedule("permutes", w, max(pixels(w), paired[w]), span) for w in widths for span in spans]
    if shape.channels_last and shape.padded == shape.channels:
        return [ShuffleSchedule("squares", min(width, LARGEST_SQUARE), 1) for width in widths]
    if shape.rows % widths[0] == 0 == shape.columns % widths[0] and not shape.channels_last:
        return [ShuffleSchedule("squares", widths[0], pixels(widths[0]))]
    sides = [min(width, _power_of_two(typical), LARGEST_SQUARE) for width in widths]
    staged = [ShuffleSchedule("staged", side, pixels(side, side)) for side in sides]
    bounded = [each for each in staged if staged_bytes(shape, each.channels * each.pixels) <= MAX_STAGED_BYTES]
    return staged if bounded == staged else [ShuffleSchedule("elements", 1, 1, max(span, 1)), *bounded]
