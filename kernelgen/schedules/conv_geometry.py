"""What all of a convolution's schedules start from: its axes, and the sizes to plan for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import Size, evaluate, size_of

T = TypeVar("T")

BYTES_A_CYCLE = 8  # from beyond L2
CROWDED_BYTES = 1024
MOST_STAGED_BYTES = 2 << 20
SIDE_BY_CHANNELS = 64 * 56  # networks halve an image's side as they double its channels


@dataclass(frozen=True)
class ImageAxis(Generic[T]):
    size: T  # of src
    outputs: T
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # before the first element
    overhang: int = 0  # the most that a window can reach beyond the last one

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded(self) -> bool:
        """True if any tap can fall outside src."""
        return self.padding > 0 or self.overhang > 0

    def staged_lengths(self, outputs: int) -> tuple[int, int]:
        """Counts the pixels that so many outputs need: with a copy for each tap, and from the first tap to the last."""
        between = (outputs - 1) * self.stride + self.reach
        size: int = self.size if isinstance(self.size, int) else between
        return self.kernel * outputs, min(between, size)


def group_shape(config: Conv2d) -> tuple[int, int]:
    """Returns the input channels and the output channels of one group."""
    return config.channels // config.groups, config.out_channels // config.groups


def is_pointwise(config: Conv2d) -> bool:
    """True if the window is one pixel, and visits every pixel."""
    return (config.kernel, config.stride, config.padding) == ((1, 1), (1, 1), (0, 0, 0, 0))


def is_crowded(config: Conv2d) -> bool:
    """True if src's pixels lie so far apart that they compete for a few sets of each cache."""
    return config.layout == "nhwc" and config.channels * DTYPES[config.src.dtype].bytes % CROWDED_BYTES == 0


def axes(config: Conv2d) -> tuple[ImageAxis[Size], ImageAxis[Size]]:
    """Returns the y and x axes. To a pointwise convolution an image is one long row, and in nhwc the whole batch is."""
    if is_pointwise(config):
        pixels = config.hw[0] * config.hw[1] * (size_of(config.shape[0], "n") if config.layout == "nhwc" else 1)
        return ImageAxis(1, 1), ImageAxis(pixels, pixels)

    def axis(i: int) -> ImageAxis[Size]:
        size, outputs = config.hw[i], config.out_hw[i]
        before, after = config.padding[i::2]
        kernel, stride, dilation = config.kernel[i], config.stride[i], config.dilation[i]
        if isinstance(size, int) and isinstance(outputs, int):
            after = (outputs - 1) * stride + (kernel - 1) * dilation + 1 - before - size
        return ImageAxis(size, outputs, kernel, stride, dilation, before, after)

    return axis(0), axis(1)


def batch(config: Conv2d) -> Size:
    """Returns the number of images, as `axes` sees them."""
    return 1 if is_pointwise(config) and config.layout == "nhwc" else size_of(config.shape[0], "n")


def typical(config: Conv2d, size: Size) -> int:
    """Returns a size's typical value. The default is one image, with the side that networks have at its channels."""
    side = min(max(SIDE_BY_CHANNELS // max(config.shape[1] // (6 if config.groups > 1 else 1), 1), 7), 224)
    return config.typical(size, {"n": 1, "h": side, "w": side})


def fitting(
    config: Conv2d, target: Target, pixel_bytes: int, cut: Callable[[int], tuple[Size, Size]], *, unrolled: bool = False
) -> tuple[Size, Size]:
    """Finds the largest patch whose staged pixels about fit L2. `cut` gives one of at most about so many outputs.

    An `unrolled` patch has at worst a pixel for each tap of each output.
    """
    large = {name: min(config.bounds(name)[1], 2**20) for name in config.free_sizes}

    def staged_bytes(patch: tuple[Size, Size], value_of: Callable[[Size], int]) -> int:
        y, x = (axis.staged_lengths(value_of(size)) for axis, size in zip(axes(config), patch, strict=True))
        return (y[0] * x[0] if unrolled else min(y) * min(x)) * pixel_bytes

    room = min(2 * target.l2, MOST_STAGED_BYTES)
    images = partial(typical, config), partial(evaluate, value_of=large.__getitem__)
    for most in (2**power for power in (31, *range(12, -1, -1))):
        patch = cut(most)
        if not pixel_bytes or max(staged_bytes(patch, image) for image in images) <= room:
            break
    return patch


def with_weights(cycles: float, size: int, target: Target) -> float:
    """Adds the time to read `size` bytes of weights once, if L2 cannot keep them. It mostly overlaps the products."""
    waiting = size / BYTES_A_CYCLE if size > target.l2 * 3 // 4 else 0
    return max(cycles, waiting) + min(cycles, waiting) / 8
