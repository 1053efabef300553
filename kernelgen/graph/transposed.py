"""Transposed convolution, as plain convolutions whose results are interleaved.

Along an axis, output `m × stride + phase` is the m-th result of a convolution with the taps that reach this *phase*.
Phases with equally many taps are the output channels of one convolution. No window is filled up with zeros, which
would carry an infinity or a NaN to outputs that it does not reach.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from kernelgen.graph.convolution import convolve
from kernelgen.graph.primitives import full, iota, pad, where
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import expand, flip, narrow, permute, replaced, reshape


class Axis(NamedTuple):
    stride: int
    dilation: int
    start: Size  # the outputs before this one are cut off
    length: Size

    @property
    def period(self) -> int:
        """Taps that lie so far apart reach the same phase."""
        return self.stride // math.gcd(self.stride, self.dilation)


class _Phases(NamedTuple):
    """Neighbouring phases of one axis that have equally many taps."""

    first: Size
    number: Size
    first_tap: Size  # of the first phase; the next phase begins at the next tap
    taps: Size
    shift: int  # the input pixels by which the first tap lags behind


def _phases(axis: Axis, kernel: Size) -> list[_Phases]:
    """All those that any tap reaches."""
    stride, period = axis.stride, axis.period
    if axis.dilation == 1:
        taps, longer = kernel // stride, kernel % stride
        found = [_Phases(0, longer, 0, taps + 1, 0), _Phases(longer, stride - longer, longer, taps, 0)]
    else:
        places = (divmod(tap * axis.dilation, stride) for tap in range(period))
        found = [
            _Phases(phase, 1, tap, algebra.ceil_div(kernel - tap, period), shift)
            for tap, (shift, phase) in enumerate(places)
        ]
    return [phases for phases in found if phases.number != 0 and phases.taps != 0]


def _weights_for(weights: Tensor, axes: Sequence[Axis], chosen: Sequence[_Phases], groups: int) -> Tensor:
    """As a convolution takes them. Its output channels are by group, phase of each axis, and channel."""
    inputs, each, *kernel = weights.shape
    table, spare = list[Size](), list[Size]()
    for taps, axis in zip(kernel, axes, strict=True):
        table += [algebra.ceil_div(taps, axis.period), axis.period]
        spare.append(table[-2] * axis.period - taps)  # these only fill up the table
    weights = reshape(pad(weights, [0] * weights.rank, [0, 0, *spare]), (groups, inputs // groups, each, *table))
    for place, phases in zip(range(3, weights.rank, 2), chosen, strict=True):
        weights = flip(
            narrow(narrow(weights, place + 1, phases.first_tap, phases.number), place, 0, phases.taps), place
        )
    weights = permute(weights, [0, *range(4, weights.rank, 2), 2, 1, *range(3, weights.rank, 2)])
    columns = groups * algebra.product(phases.number for phases in chosen) * each
    return reshape(weights, (columns, inputs // groups, *(phases.taps for phases in chosen)))


def _for_phases(x: Tensor, weights: Tensor, axes: Sequence[Axis], chosen: Sequence[_Phases], groups: int) -> Tensor:
    """A tensor of the result's shape, which is right at the chosen phases."""
    dilations = [axis.dilation * axis.period // axis.stride for axis in axes]
    before, after, counts = [], [], []
    for axis, phases, dilation, size in zip(axes, chosen, dilations, x.shape[2:], strict=True):
        first, stop = axis.start // axis.stride, algebra.ceil_div(axis.start + axis.length, axis.stride)
        before.append(phases.shift + (phases.taps - 1) * dilation - first)
        after.append(stop - phases.shift - size)
        counts.append(stop - first)
    pads = [algebra.larger(margin, 0) for margin in before + after]
    y = convolve(x, _weights_for(weights, axes, chosen, groups), [1] * len(axes), dilations, pads, groups)
    for place, (margin, count) in enumerate(zip(before, counts, strict=True), 2):
        y = narrow(y, place, algebra.larger(-margin, 0), count)
    batch, each, rank = x.shape[0], weights.shape[1], len(axes)
    y = reshape(y, (batch, groups, *(phases.number for phases in chosen), each, *counts))
    for place, (axis, phases) in enumerate(zip(axes, chosen, strict=True), 2):
        if phases.number in (1, axis.stride):
            y = expand(y, replaced(y.shape, place, axis.stride))
        else:
            margins = phases.first, axis.stride - phases.first - phases.number
            y = pad(y, *(replaced((0,) * y.rank, place, margin) for margin in margins))
    y = permute(y, [0, 1, 2 + rank, *(place for i in range(rank) for place in (3 + rank + i, 2 + i))])
    y = reshape(y, (batch, groups * each, *(count * axis.stride for count, axis in zip(counts, axes, strict=True))))
    for place, axis in enumerate(axes, 2):
        y = narrow(y, place, axis.start % axis.stride, axis.length)
    return y


def convolve_transposed(x: Tensor, weights: Tensor, axes: Sequence[Axis], groups: int) -> Tensor:
    """By weights of the shape `[c, out / groups, *window]`."""
    builder = x.builder
    builder.require_equal(x.shape[1], weights.shape[0], "the input's channels do not fit the weights")
    y = full(builder, (x.shape[0], groups * weights.shape[1], *(axis.length for axis in axes)), 0, x.dtype)
    for chosen in itertools.product(*(_phases(*pair) for pair in zip(axes, weights.shape[2:], strict=True))):
        is_chosen = builder.scalar(1, "bool")
        for place, (axis, phases) in enumerate(zip(axes, chosen, strict=True), 2):
            if phases.number != axis.stride:
                phase = (iota(builder, axis.length, place, x.rank) + axis.start) % axis.stride
                is_chosen &= (phase >= phases.first) & (phase < phases.first + phases.number)
        y = where(is_chosen, _for_phases(x, weights, axes, chosen, groups), y)
    return y
