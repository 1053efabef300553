"""Where the channels of an image lie in memory."""

from typing import Annotated, Literal

from kernelgen.config.base import spelled
from kernelgen.config.operand import Shape

_Layout = Literal["nchw", "nhwc", "nChw4c", "nChw8c", "nChw16c"]
Layout = Annotated[_Layout, spelled(_Layout)]

CHANNEL_BLOCKS = {"nChw4c": 4, "nChw8c": 8, "nChw16c": 16}


def stored_shape(layout: str, n: int | str, channels: int, *spatial: int | str) -> Shape:
    if block := CHANNEL_BLOCKS.get(layout):
        return (n, -(-channels // block), *spatial, block)
    return (n, *spatial, channels) if layout == "nhwc" else (n, channels, *spatial)
