"""Convolution:

    dst[n, o, y, x] = epilogue(Σ weights[o, c, i, j] × src[n, c, y × stride + i × dilation − padding, x likewise])

over the taps (i, j) of the window and the input channels c of o's group. Vectors run across output channels, whatever
the layout, unless those are too few.

`base` has what all algorithms share, `images` says where a layout's elements lie, `packing` reads the weights,
`patches` divides the output and stages src, and `windows` gives the product its rows. `direct`, `depthwise` and
`winograd` are the algorithms. Winograd's kinds are `winograd_2d`, `compact` and `winograd_1d`, and `evenness` tells
them which tiles they may take. `winograd_rounded` gives them 16-bit products. `winograd_integers` is exact, and takes
all tiles. `dots` is `direct` for few outputs and `gathered` for few inputs, and `seven_bits` chooses between two kinds
of `direct`.
"""

from typing import Any

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.hardware.targets import Target
from kernelgen.ops.conv.compact import CompactWinograd
from kernelgen.ops.conv.depthwise import Depthwise
from kernelgen.ops.conv.direct import Direct
from kernelgen.ops.conv.dots import Dots
from kernelgen.ops.conv.gathered import Gathered
from kernelgen.ops.conv.seven_bits import SevenOrEightBits
from kernelgen.ops.conv.winograd_1d import Winograd1d
from kernelgen.ops.conv.winograd_2d import Winograd2d
from kernelgen.ops.conv.winograd_integers import IntegerWinograd
from kernelgen.ops.conv.winograd_rounded import RoundedWinograd1d, RoundedWinograd2d
from kernelgen.ops.program import CpuOp
from kernelgen.schedules import conv_direct
from kernelgen.schedules.conv import ConvSchedule
from kernelgen.schedules.conv_depthwise import DepthwiseSchedule
from kernelgen.schedules.conv_direct import DirectSchedule
from kernelgen.schedules.conv_rounding import at_level


def conv2d(config: Conv2d, target: Target, schedule: ConvSchedule) -> CpuOp[Conv2d, Any]:
    if isinstance(schedule, DepthwiseSchedule):
        return Depthwise(config, target, schedule)
    config = at_level(config, schedule.precision)
    if isinstance(schedule, DirectSchedule):
        return _direct(config, target, schedule)
    if schedule.chunk:
        return CompactWinograd(config, target, schedule)
    if DTYPES[config.src.dtype].is_integer:
        return IntegerWinograd(config, target, schedule)
    is_1d = config.kernel[0] == 1
    if schedule.precision != "highest":
        return (RoundedWinograd1d if is_1d else RoundedWinograd2d)(config, target, schedule)
    return (Winograd1d if is_1d else Winograd2d)(config, target, schedule)


def _direct(config: Conv2d, target: Target, schedule: DirectSchedule) -> CpuOp[Conv2d, Any]:
    if schedule.dots:
        return Dots(config, target, schedule, conv_direct.dot_factors(config, target))
    kind = Gathered if schedule.gathers else Direct
    factors = conv_direct.factors(config, target, gathers=schedule.gathers)
    small = factors.arithmetic.for_seven_bits(config.src, config.weights, target)
    if small and not factors.is_long:
        return SevenOrEightBits(kind(config, target, schedule, factors), small)
    return kind(config, target, schedule, factors)
