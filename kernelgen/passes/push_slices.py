"""Slices and gathers of a few rows move up through all that works row by row.

So a classifier's last layer, or a prompt's, computes only the position that is read.
"""

from functools import partial
from typing import NamedTuple

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape, Size
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Slice, Take
from kernelgen.ir.rewriting import Rewriter
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import narrow, replaced, reshape_unchecked
from kernelgen.passes.digits import Digit, Digits, resized_digits, separated
from kernelgen.passes.narrowing import Demand, Narrowing, gathered
from kernelgen.passes.options import PassOptions

MOST_ROWS = 64  # more are not surely fewer than a free size has


class _Reading(NamedTuple):
    """What a slice or a gather reads of its source."""

    source: Tensor
    demand: Demand
    sizes: Shape  # of the demand's digits, in the result


def push_slices(graph: Graph, options: PassOptions) -> Graph:
    rewriter = Rewriter()
    for body in graph.with_bodies():
        readings = {x: reading for x in body.tensors if (reading := _reading(x))}
        if readings:
            narrowing = Narrowing(body, {x: {each.source: each.demand} for x, each in readings.items()})
            for x, reading in readings.items():
                if narrowing.saves_work(reading.source, reading.demand):
                    rewriter.rules[x] = partial(_pushed, reading=reading, narrowing=narrowing, rewriter=rewriter)
    return rewriter.graph(graph) if rewriter.rules else graph


def _reading(x: Tensor) -> _Reading | None:
    """None unless it reads few rows along one axis."""
    match x:
        case Slice(source, starts, steps) if not x.constant:
            whole = [(0, 1, size) for size in source.shape]
            cut = [axis for axis, own in enumerate(zip(starts, steps, x.shape, strict=True)) if own != whole[axis]]
            if len(cut) == 1 and is_few(x.shape[cut[0]], source.shape[cut[0]]):
                return _Reading(source, Demand(x, (Digit(cut[0], source.shape[cut[0]]),)), (x.shape[cut[0]],))
        case Take(source) if not source.constant:
            return _gathering(x)
    return None


def _gathering(x: Take) -> _Reading | None:
    """For one tensor of indices, which is a list of rows, or else has rows for each entry of the first axis."""
    source = x.source
    axes = [axis for axis, index in enumerate(x.indices) if isinstance(index, Tensor)]
    if len(axes) != 1:
        return None
    (axis,) = axes
    after = x.rank - (source.rank - axis - 1)  # the result's axes from `axis` up to here stand for that axis
    follows_the_rest = x.indices[:axis] + x.indices[axis + 1 :] == (*range(axis), *range(after, x.rank))
    keeps_the_rest = x.shape[:axis] + x.shape[after:] == source.shape[:axis] + source.shape[axis + 1 :]
    own = x.shape[axis:after]
    rows = algebra.product(own)
    if after < axis or not follows_the_rest or not keeps_the_rest or not is_few(rows, source.shape[axis]):
        return None
    digit = Digit(axis, source.shape[axis])
    table = x.operands[1].core.shape
    shared_table = (1,) * axis + own + (1,) * (x.rank - after)
    if table == shared_table:
        return _Reading(source, Demand(x, (digit,)), (rows,))
    if axis > 0 and table == replaced(shared_table, 0, x.shape[0]):
        return _Reading(source, Demand(x, (Digit(0, x.shape[0]), digit), kept=1), (x.shape[0], rows))
    return None


def is_few(rows: Size, length: Size) -> bool:
    return rows != 0 and algebra.at_least(length // 2 if isinstance(length, int) else MOST_ROWS, rows)


def _pushed(x: Slice | Take, reading: _Reading, narrowing: Narrowing, rewriter: Rewriter) -> Tensor:
    def gather(whole: Tensor, digits: Digits) -> Tensor:
        if isinstance(x, Take):
            table = reshape_unchecked(x.operands[1].core, reading.sizes)
            return gathered(whole, digits, reading.sizes, [table] if len(digits) == 1 else [None, table])
        axis = reading.demand.digits[0].axis
        shape, (own,) = separated(whole.shape, digits)
        part = narrow(reshape_unchecked(whole, shape), own, x.starts[axis], x.shape[axis], x.steps[axis])
        return reshape_unchecked(part, resized_digits(whole.shape, digits, reading.sizes))

    return reshape_unchecked(
        narrowing.part(reading.source, reading.demand, reading.sizes, gather, rewriter.new), x.shape
    )
