"""Convolution. Vectors run across channels, whatever the layout.

`images` says where the elements of a layout lie, `output` takes sums through the epilogue, and `panels` keeps weights.
`direct`, `depthwise`, `winograd` and its variant `compact` are the loops round those.
"""

from kernelgen.config import Conv2d
from kernelgen.ops.conv.compact import CompactWinograd
from kernelgen.ops.conv.depthwise import Depthwise
from kernelgen.ops.conv.direct import Direct
from kernelgen.ops.conv.winograd import Winograd
from kernelgen.schedules.conv import ConvSchedule
from kernelgen.schedules.conv_direct import DepthwiseSchedule, DirectSchedule
from kernelgen.targets import Target


def conv2d(config: Conv2d, target: Target, schedule: ConvSchedule) -> Direct | Depthwise | Winograd:
    if isinstance(schedule, DirectSchedule):
        return Direct(config, target, schedule)
    if isinstance(schedule, DepthwiseSchedule):
        return Depthwise(config, target, schedule)
    return (CompactWinograd if schedule.chunk else Winograd)(config, target, schedule)
