"""The driver of stages at its own interface, with no op round it."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from kernelgen.config.signature import Signature
from kernelgen.hardware.dtypes import F32, POINTER
from kernelgen.lang import View, maximum, minimum
from kernelgen.ops.program import Arguments
from kernelgen.ops.stages import Chain, Chained, Interval, Stage, same_region
from support.functions import execute
from support.guard import blank

LENGTH, BLOCK = 23, 5


def with_halo(region):
    ((start, length),) = region
    return (Interval(start - 1, length + 2),)


def inside(region):
    (axis,) = region
    start = maximum(axis.start, 0)
    return (Interval(start, minimum(axis.stop, LENGTH) - start),)


def elements(crop):
    return View(crop.pointer, F32).at(-crop.region[0].start)


def indices(args, crop):
    return args.f.loop(crop.region[0].start, crop.region[0].stop)


def argument(args, slot):
    return View(View(args.block, POINTER).get(slot), F32)


def copy(args, scratch, result):
    for i in indices(args, result):
        elements(result).set(i, argument(args, 0).get(i))


def blur(args, scratch, result, x):
    for i in indices(args, result):
        total = args.f.var(0.0)
        for j in args.f.loop(maximum(i - 1, 0), minimum(i + 2, LENGTH)):
            total.value += elements(x).get(j)
        elements(result).set(i, total.value)


def add(args, scratch, result, x, y):
    for i in indices(args, result):
        argument(args, 1).set(i, elements(x).get(i) + elements(y).get(i))


class Residual(Chained):
    """x + blur(blur(x)), where a blur sums three neighbours."""

    def __init__(self, shares_x=False):
        stage = partial(Stage, trim=inside, result_bytes=lambda room: 64 * room[0])
        self.x = stage(copy, is_shared=shares_x)
        self.once = stage(blur, {self.x: with_halo})
        self.twice = stage(blur, {self.once: with_halo})
        self.result = Stage(add, {self.x: same_region, self.twice: same_region})

    def chain(self, args):
        return Chain([self.x, self.once, self.twice, self.result], (LENGTH,), (BLOCK,))

    def cycles(self, args):
        return LENGTH


@pytest.mark.parametrize(("shares_x", "capacities"), [(False, [9, 7, 5, 5]), (True, [27, 7, 5, 5])])
def test_halos_add_up_along_a_chain(shares_x, capacities):
    op = Residual(shares_x)
    assert [length for (length,) in op.chain(None).capacities().values()] == capacities
    assert (op.tasks(None, 0), op.plan(None).thread_bytes) == (5, 64 * sum(capacities[:3]))

    def two_ranges_of_tasks(f, x, y, scratch):
        block = View(f.stack(16), POINTER)
        block.set(0, x.pointer)
        block.set(1, y.pointer)
        for begin, end in ((2, 5), (0, 2)):
            op.run(Arguments(block.pointer, Signature(())), 0, f.value(begin), f.value(end), None, scratch.pointer)

    x = np.arange(LENGTH, dtype=np.float32) ** 2
    scratch = blank(op.plan(None).thread_bytes, "u1")
    y = execute(two_ranges_of_tasks, x=x, y=blank(LENGTH, "f4"), scratch=scratch)["y"]
    np.testing.assert_array_equal(y, x + np.convolve(np.convolve(x, [1, 1, 1], "same"), [1, 1, 1], "same"))


@pytest.mark.parametrize(("budget", "length"), [(0, 2), (64 * 4, 2), (64 * 8, 4), (10**6, 4)])
def test_a_block_is_shortened_to_whole_grains_that_fit_a_budget(budget, length):
    op = Residual()
    chain = replace(op.chain(None), grain=(2,), grains=2)
    assert chain.fitted(op.once, budget).capacities()[op.result] == (length,)
