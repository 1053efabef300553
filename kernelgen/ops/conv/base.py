"""What all the algorithms share: the sizes, the images and the way to dst."""

from abc import ABC
from dataclasses import replace
from typing import TypeVar, cast

from kernelgen.config import Conv2d
from kernelgen.config.layout import CHANNEL_BLOCKS
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import Size
from kernelgen.lang import Int, View, round_up
from kernelgen.ops.constants import Constants
from kernelgen.ops.conv.images import Image
from kernelgen.ops.epilogue import Epilogue, Fetcher
from kernelgen.ops.output import Output
from kernelgen.ops.program import Arguments, CpuOp
from kernelgen.schedules import conv_geometry
from kernelgen.schedules.conv_geometry import ImageAxis

S = TypeVar("S")


class Convolution(CpuOp[Conv2d, S], ABC):
    def __init__(self, config: Conv2d, target: Target, schedule: S, lanes: int, group: int) -> None:
        """Sums come in vectors of `lanes`, which start anew every `group` output channels."""
        super().__init__(config, target, schedule)
        self.channels = config.channels
        self.depth = config.channels // config.groups  # the input channels of a group
        self.taps = config.kernel[0] * config.kernel[1]
        self.lanes = lanes
        self.constants = Constants(config)
        epilogue = Epilogue.of(config, folded=True)
        block = CHANNEL_BLOCKS.get(config.layout, 0)
        self.output = Output(epilogue, self._fetcher, lanes, config.out_channels, group, config.layout == "nchw", block)
        self.large_src = self._exceeds_l2("src", config.src.dtype)
        self.large_dst = self._exceeds_l2("dst", config.dst.dtype)

    def _shape(self, name: str) -> tuple[int, Size]:
        """Returns the channels and the pixels of src, or else of an argument that is shaped like dst."""
        config = self.config
        if name == "src":
            return config.channels, config.hw[0] * config.hw[1]
        return config.out_channels, config.out_hw[0] * config.out_hw[1]

    def _exceeds_l2(self, name: str, dtype: str) -> bool:
        channels, pixels = self._shape(name)
        return self.target.exceeds_l2(conv_geometry.typical(self.config, pixels) * channels * DTYPES[dtype].bytes)

    def batch(self, args: Arguments) -> Int:
        return args.evaluate(conv_geometry.batch(self.config))

    def axes(self, args: Arguments) -> tuple[ImageAxis[Int], ImageAxis[Int]]:
        y, x = (
            replace(cast(ImageAxis[Int], axis), size=args.evaluate(axis.size), outputs=args.evaluate(axis.outputs))
            for axis in conv_geometry.axes(self.config)
        )
        return y, x

    def image(self, args: Arguments, name: str, index: Int) -> Image:
        """Returns one image of src, or of an argument that is shaped like dst."""
        layout = self.config.layout
        dtype = DTYPES[args.signature[name].dtype]
        channels, area = self._shape(name)
        pixels = args.evaluate(area)
        size = pixels * round_up(channels, CHANNEL_BLOCKS.get(layout, 1))
        return Image(View(args.pointer(name), dtype).at(index * size).pointer, dtype, layout, channels, pixels)

    def _fetcher(self, args: Arguments, image: Int, channel: Int) -> Fetcher:
        return Fetcher.of(
            self.output.epilogue,
            lambda name: self.constants.view(args, name),
            lambda name: self.image(args, name, image).view(channel),
            channel,
        )
