"""Schedules for conv2d, and the choice of its algorithm."""

from collections.abc import Sequence
from dataclasses import replace

from kernelgen.config import Conv2d, Operand
from kernelgen.errors import Unsupported
from kernelgen.schedules import conv_direct, conv_winograd
from kernelgen.schedules.conv_direct import DepthwiseSchedule, DirectSchedule
from kernelgen.schedules.conv_winograd import WinogradSchedule
from kernelgen.targets import Target

ConvSchedule = DirectSchedule | DepthwiseSchedule | WinogradSchedule
WORTH_TRYING = 2  # an algorithm within this factor of the best estimate is a candidate too


def candidates(config: Conv2d, target: Target) -> list[ConvSchedule]:
    if None in config.shape[2:] or (config.src, config.weights, config.dst) != (
        Operand(),
        Operand(const=True),
        Operand(),
    ):
        raise Unsupported(("config",), "there is a conv2d kernel only for plain f32 with a fixed height and width")
    if config.algorithm != "auto":
        return _because("the config asks for it", _schedules(config, target, config.algorithm))
    if (config.kernel, config.stride, config.dilation, config.groups) != ((3, 3), (1, 1), (1, 1), 1):
        reason = "Winograd needs a 3x3 kernel, stride 1, dilation 1 and one group"
        return _because(reason, _schedules(config, target, "direct"))
    options = {name: _schedules(config, target, name) for name in ("direct", *conv_winograd.OUTPUTS)}
    cycles = {name: _image_cycles(config, target, schedules[0]) for name, schedules in options.items()}
    best, *others = ranked = sorted(options, key=cycles.__getitem__)
    reason = "estimated cycles an image: " + ", ".join(f"{name} {cycles[name]:,}" for name in ranked)
    rivals = [
        schedule for name in others if cycles[name] <= WORTH_TRYING * cycles[best] for schedule in options[name][:2]
    ]
    return _because(reason, [*options[best], *rivals])


def _schedules(config: Conv2d, target: Target, algorithm: str) -> Sequence[ConvSchedule]:
    if algorithm == "direct":
        return conv_direct.candidates(config, target)
    return conv_winograd.candidates(config, target, algorithm)


def _image_cycles(config: Conv2d, target: Target, schedule: ConvSchedule) -> int:
    if isinstance(schedule, WinogradSchedule):
        return conv_winograd.image_cycles(config, target, schedule)
    return conv_direct.image_cycles(config, target, schedule)


def _because(reason: str, schedules: Sequence[ConvSchedule]) -> list[ConvSchedule]:
    return [replace(schedule, reason=reason) for schedule in schedules]
