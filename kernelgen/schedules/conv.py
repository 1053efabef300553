"""Schedules for conv2d, and the choice of its algorithm."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from kernelgen.config import Conv2d
from kernelgen.config.precision import PRECISIONS, Precision
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.hardware.targets import Target
from kernelgen.schedules import conv_depthwise, conv_direct, conv_rounding, conv_winograd
from kernelgen.schedules.conv_depthwise import DepthwiseSchedule
from kernelgen.schedules.conv_direct import DirectSchedule
from kernelgen.schedules.conv_rounding import at_level
from kernelgen.schedules.conv_winograd import WinogradSchedule

ConvSchedule = DirectSchedule | DepthwiseSchedule | WinogradSchedule
WORTH_TRYING = 2  # an algorithm within this factor of the best estimate is a candidate too


def candidates(config: Conv2d, target: Target) -> Iterator[ConvSchedule]:
    """Remarks take longer than decisions, and most callers want only the first candidate."""
    reason, schedules = _ranked(config, target)
    for schedule in schedules:
        if isinstance(schedule, DirectSchedule):
            schedule = conv_direct.with_remarks(at_level(config, schedule.precision), target, schedule)
        yield replace(schedule, reason=reason)


def _ranked(config: Conv2d, target: Target) -> tuple[str, Sequence[ConvSchedule]]:
    """Returns why the first is first, and all of them."""
    names, reason = _algorithms(config, target)
    options = {
        name if level == "highest" else f"{name} at {level}": _schedules(at_level(config, level), target, name)
        for name in names
        for level in _levels(config, target, name)
    }
    if len(options) == 1:
        return reason, next(iter(options.values()))
    cycles = {name: _image_cycles(config, target, schedules[0]) for name, schedules in options.items()}
    ranked = sorted(options, key=cycles.__getitem__)
    best, *others = ranked
    reason = "estimated cycles an image: " + ", ".join(f"{name} {cycles[name]:,}" for name in ranked)
    # Another algorithm changes more than other blocks do, so the best guess for each comes first.
    worthy = [best, *(name for name in others if cycles[name] <= WORTH_TRYING * cycles[best])]
    rivals = [schedule for name in worthy[1:] for schedule in options[name][1:3]]
    if config.kernel[0] == 1 or DTYPES[config.src.dtype].is_integer:  # a tuning record may name any of these
        rivals += options.get("direct", ())
    return reason, [*(options[name][0] for name in worthy), *options[best][1:], *rivals]


def _algorithms(config: Conv2d, target: Target) -> tuple[list[str], str]:
    """Returns those that may serve, and the reason if that is only one."""
    if config.algorithm != "auto":
        return [config.algorithm], "the config asks for it"
    usable = [name for name in conv_winograd.ALGORITHMS if not config.unmet_needs(name)]
    if usable and DTYPES[config.src.dtype].is_integer and target.arch != "x86_64":
        return ["direct"], "Winograd of integers needs quick 16-bit dot products"
    reason = "Winograd needs stride 1, one group, a plain 3x3 kernel or one row, and for integers or a row nhwc"
    return ["direct", *usable], reason


def _levels(config: Conv2d, target: Target, algorithm: str) -> list[Precision]:
    """Lists the finest level for each arithmetic that the algorithm may use. A finer one may be the faster."""
    may_round = config.precision != "highest" and conv_rounding.is_wide_enough(config)
    if not may_round or conv_depthwise.applies(config, target):
        return ["highest"]
    found: dict[Hashable, Precision] = {}
    for level in PRECISIONS[: PRECISIONS.index(config.precision) + 1]:
        if algorithm == "direct":
            product = conv_direct.factors(at_level(config, level), target)
        else:
            product = conv_winograd.factors(at_level(config, level), target, algorithm)
        found.setdefault((product.arithmetic.a, product.span), level)
    return list(found.values())


def _schedules(config: Conv2d, target: Target, algorithm: str) -> Sequence[ConvSchedule]:
    if algorithm == "direct":
        if conv_depthwise.fills_vector(config, target):
            return [*conv_depthwise.candidates(config, target), *conv_direct.candidates(config, target)]
        is_depthwise = conv_depthwise.applies(config, target)
        return conv_depthwise.candidates(config, target) if is_depthwise else conv_direct.candidates(config, target)
    return conv_winograd.candidates(config, target, algorithm)


def _image_cycles(config: Conv2d, target: Target, schedule: ConvSchedule) -> int:
    assert not isinstance(schedule, DepthwiseSchedule)
    config = at_level(config, schedule.precision)
    if isinstance(schedule, WinogradSchedule):
        return conv_winograd.image_cycles(config, target, schedule)
    return conv_direct.image_cycles(config, target, schedule)
