"""Schedules for a nest: the axis of its vectors, their width, and how finely threads divide it."""

from dataclasses import dataclass, replace

from kernelgen.config.steps import Nest
from kernelgen.hardware.targets import Target
from kernelgen.ir.formulas import ArrayAccess, Cumulative, Reduction

WHOLE_ELEMENTS = 2048


@dataclass(frozen=True)
class NestSchedule:
    vector: int | None  # the axis along which vectors lie
    registers: int  # for each value. Several give independent chains, which hide the latency of a reduction
    whole: int  # inner axes of fixed size with no more elements than this are not divided into tasks


def registers(config: Nest, target: Target) -> list[int]:
    """The registers that a value may take, best guess first."""
    best = 2 if target.registers >= 32 else 1
    if config.formula.of_kind(Reduction):
        best *= 2
    return [best, *(count for count in (best // 2, best * 2) if 1 <= count <= target.registers // 4)]


def _fitted(config: Nest, target: Target, count: int) -> int:
    """Take fewer registers where a fixed axis is so short that a partly filled value would be much of its work."""
    extent = None if config.vector is None else config.extents[config.vector]
    if not isinstance(extent, int):
        return count
    while count > 1 and extent < 2 * count * target.lanes and extent % (count * target.lanes):
        count //= 2
    return count


def candidates(config: Nest, target: Target) -> list[NestSchedule]:
    counts = registers(config, target)
    counts = list(dict.fromkeys([_fitted(config, target, counts[0]), *counts]))
    first, *widths = (NestSchedule(config.vector, count, WHOLE_ELEMENTS) for count in counts)
    accesses = config.formula.of_kind(ArrayAccess)
    is_dense = config.vector is not None and all(x.stride(config.vector) in (0, 1) for x in accesses)
    inner_is_fixed = len(config.parallel) > 1 and isinstance(config.extents[config.parallel[-1]], int)
    schedules = [first, *(replace(first, vector=axis) for axis in _other_axes(config))]
    if is_dense:
        schedules += widths
    if inner_is_fixed:
        schedules += [replace(first, whole=elements) for elements in (16 * WHOLE_ELEMENTS, 0)]
    return schedules


def _other_axes(config: Nest) -> list[int]:
    """The axes along which some array is contiguous. A scan or a scatter has an order that only the planner knows."""
    if not config.parallel or config.formula.of_kind(Cumulative):
        return []
    contiguous = {axis for x in config.formula.of_kind(ArrayAccess) for axis in x.strided_axes if x.stride(axis) == 1}
    return [axis for axis in sorted(contiguous - {config.vector}) if config.extents[axis] not in (0, 1)]
