"""How a channel shuffle moves its elements."""

import math
from dataclasses import dataclass
from typing import Literal

from kernelgen.config import Shuffle
from kernelgen.config.layout import CHANNEL_BLOCKS
from kernelgen.dtypes import DTYPES
from kernelgen.targets import Target

FEW = 16  # with up to this many rows or columns, the shuffles are written out
LARGEST_SQUARE = 16
SPAN_BYTES = 1024  # of each block, where pixels are taken a span at a time


@dataclass(frozen=True)
class Geometry:
    """In every pixel, the channels are a matrix of `rows` × `columns`, and the shuffle transposes it."""

    images: int
    pixels: int
    rows: int
    columns: int
    block: int  # the channels of a pixel that lie together: one in nchw, all in nhwc
    element: int  # bytes

    @classmethod
    def of(cls, config: Shuffle) -> "Geometry":
        images, channels, *spatial = config.shape
        pixels, element, sides = (
            math.prod(spatial),
            DTYPES[config.dtype].bytes,
            (config.groups, channels // config.groups),
        )
        rows, columns = reversed(sides) if config.inverse else sides
        block = CHANNEL_BLOCKS.get(config.layout, channels if config.layout == "nhwc" else 1)
        if images * pixels * channels == 0:
            return cls(0, 1, 1, 1, 1, element)
        if 1 in sides and channels % block == 0:  # a copy
            return cls(images, pixels * channels, 1, 1, 1, element)
        if pixels == 1 or channels <= block:
            return cls(1, images * pixels, rows, columns, channels + -channels % block, element)
        return cls(images, pixels, rows, columns, block, element)

    @property
    def channels(self) -> int:
        return self.rows * self.columns

    @property
    def padded(self) -> int:
        return self.channels + -self.channels % self.block

    @property
    def channels_last(self) -> bool:
        return self.block >= self.channels


@dataclass(frozen=True)
class ShuffleSchedule:
    method: Literal["planes", "permutes", "squares", "staged"]
    channels: int  # a vector holds this many channels
    pixels: int  # of this many pixels
    span: int = 0  # the most pixels that go through all the channels together; 0 for any number


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def candidates(config: Shuffle, target: Target) -> list[ShuffleSchedule]:
    shape = Geometry.of(config)
    lanes = 4 * target.lanes // shape.element
    if shape.block == 1:
        return [ShuffleSchedule("planes", 1, _power_of_two(min(lanes, shape.pixels)))]
    if shape.element < 4 and not target.has("avx2"):
        lanes = 16 // shape.element
    widest = _power_of_two(min(lanes, shape.block))
    side, narrow = min(shape.rows, shape.columns), min(widest, 16 // shape.element)
    # Small elements move freely only within 128 bits, except for AVX-512's 16-bit ones. Interleaving whole vectors
    # takes few such moves: of two rows anywhere, and of four with AVX-512.
    free = shape.element == 4 or (shape.element == 2 and target.has("avx512bw"))
    interleaves = shape.channels >= side * widest and (side <= 2 or (side == 4 and target.has("avx512bw")))
    widths = [widest, narrow] if free or interleaves else [narrow, widest]

    def pixels(channels: int, vectors: int = 1) -> int:
        return _power_of_two(min(lanes // channels, shape.pixels // vectors)) if channels == shape.block else 1

    if side <= FEW:
        # Where rows start inside blocks, those are read twice. With many rows, the second time had better be from L1.
        span = SPAN_BYTES // (shape.block * shape.element)
        spans = [0] if shape.channels_last else [0, span]
        if side > 2 and shape.channels // side % shape.block and shape.pixels > 4 * span:
            spans.reverse()
        # Two pixels share the shuffles of narrow vectors. With four, putting the vectors together costs more.
        paired = {width: min(lanes // width, shape.pixels, 2) if side > 2 else 1 for width in widths}
        return [ShuffleSchedule("permutes", w, max(pixels(w), paired[w]), span) for w in widths for span in spans]
    if shape.channels_last and shape.padded == shape.channels:
        return [ShuffleSchedule("squares", min(width, LARGEST_SQUARE), 1) for width in widths]
    if shape.rows % widths[0] == 0 == shape.columns % widths[0] and not shape.channels_last:
        return [ShuffleSchedule("squares", widths[0], pixels(widths[0]))]
    sides = [min(width, _power_of_two(shape.pixels), LARGEST_SQUARE) for width in widths]
    return [ShuffleSchedule("staged", side, pixels(side, side)) for side in sides]
