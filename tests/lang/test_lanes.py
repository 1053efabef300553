"""Constant rearrangements of lanes."""

import numpy as np
import pytest

from kernelgen.lang import concatenate, interleave, maximum, reduce, split, transpose
from support.functions import execute
from support.guard import blank
from support.machines import DISTINCT

# Each takes the vector 10, 11, … 17 and a runtime 2.
CASES = [
    (lambda x, two: x.shuffle([7, 0, 8, 3]), [17, 10, 0, 13]),
    (lambda x, two: x.shuffle([15, 1], -x), [-17, 11]),
    (lambda x, two: x.lane(0).shuffle([1, 0, 0], two), [2, 10, 10]),
    (lambda x, two: x.resize(3).resize(5), [10, 11, 12, 0, 0]),
    (lambda x, two: x.lane(two).splat(3) + two, [14, 14, 14]),
    (lambda x, two: concatenate(split(x, 2)[::-1]), [16, 17, 14, 15, 12, 13, 10, 11]),
    (lambda x, two: concatenate([two, x.resize(3), two]), [2, 10, 11, 12, 2]),
    (lambda x, two: interleave(split(x, 4)), [10, 14, 11, 15, 12, 16, 13, 17]),
    (lambda x, two: interleave(split(x, 2)[:3]), [10, 12, 14, 11, 13, 15]),
    (lambda x, two: reduce(x), [108]),
    (lambda x, two: reduce(x ^ 5, maximum), [21]),
]


@pytest.mark.parametrize("on", DISTINCT)
def test_rearrangements(on):
    def body(f, x, out):
        for i, (rearrange, _) in enumerate(CASES):
            out[i].store(rearrange(x.load(8), x.get() - 8))

    got = execute(body, on, x=np.arange(10, 18, dtype=np.int32), out=blank((len(CASES), 8), "i4"))["out"]
    assert got.tolist() == [lanes + [-1] * (8 - len(lanes)) for _, lanes in CASES]


@pytest.mark.parametrize("dtype", ["f4", "u2", "u1"])
@pytest.mark.parametrize("side", [1, 2, 4, 8, 16])
def test_transpose(side, dtype):
    def body(f, x):
        for i, row in enumerate(transpose([x[i].load(side) for i in range(side)])):
            x[i].store(row)

    square = np.arange(side * side).reshape(side, side).astype(dtype)
    assert np.array_equal(execute(body, x=square)["x"], square.T)
