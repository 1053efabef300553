"""The rows of an s8 cache, which `contract/caches.py` defines: writing them, and multiplying with them as they are.

    score = (step × round(H · query / step)) · codes × scale        result = H · Σ (weight × scale) codes

A query's integers are so small that every sum of Q·Kᵀ is exact, in f32 as in s32, and in any order.
"""

from collections.abc import Sequence
from typing import Any

from kernelgen.config.steps import Encode
from kernelgen.hardware.dtypes import F32, S8, S32
from kernelgen.lang import Int, Value, View, fma, maximum, narrow, reduce, rint, select
from kernelgen.ops.program import Arguments, CallPlan, CpuOp
from kernelgen_client.contract.caches import LARGEST_CODE, SCALE_BYTES, code_count, hadamard_block

QUERY_TOTAL = 32000  # the sum of a query's magnitudes before rounding. After it each fits s16, and each score 24 bits


def transformed(row: View, count: int, size: int) -> list[Value]:
    """H · row in whole vectors, for a head of that size. Elements from `count` on are zeros."""
    f = row.pointer.f
    lanes = f.target.lanes
    vectors = [row.at(start).load(lanes, count - start) for start in range(0, code_count(size), lanes)]
    for bit in range(hadamard_block(size).bit_length() - 1):
        distance = 1 << bit
        if distance < lanes:
            signs = f.const([-1.0 if lane & distance else 1.0 for lane in range(lanes)], F32)
            vectors = [fma(x, signs, x.shuffle([lane ^ distance for lane in range(lanes)])) for x in vectors]
        else:
            apart = distance // lanes
            vectors = [vectors[i ^ apart] - x if i & apart else x + vectors[i ^ apart] for i, x in enumerate(vectors)]
    return vectors


def _in_steps(vectors: Sequence[Value], step: Value) -> list[Value]:
    inverse = select(step >= 2.0**-126, 1 / step, 0)
    return [x * inverse for x in vectors]


def round_query(query: View, size: int, integers: View) -> Value:
    """Writes H · query as whole numbers of f32 or s16, and returns their step.

    Of each four s16, the even ones come first, as `reading.py` pairs a key's codes.
    """
    vectors = transformed(query, size, size)
    step = reduce(sum(map(abs, vectors[1:]), abs(vectors[0]))) * (1 / QUERY_TOTAL)
    for i, x in enumerate(_in_steps(vectors, step)):
        paired = x.shuffle([quad + lane for quad in range(0, x.lanes, 4) for lane in (0, 2, 1, 3)])
        integers.at(i * x.lanes).store(rint(x) if integers.dtype == F32 else narrow(paired, integers.dtype))
    return step


def scales_of(rows: View, size: int) -> View:
    """The scale of each of a cache's rows."""
    return View(rows.pointer + code_count(size), F32, (rows.strides[0] // SCALE_BYTES,))


class Encoding(CpuOp[Encode, Any]):
    """A task is one row."""

    def plan(self, args: Arguments) -> CallPlan:
        return CallPlan(args.size("rows") * 2 * self.config.size)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return args.size("rows")

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        size = self.config.size
        src, dst = args.view("src"), args.view("dst")
        for row in args.f.loop(begin, end):
            vectors = transformed(src[row], size, size)
            largest = abs(vectors[0]).bitcast(S32)  # as integers, so that a NaN reaches the scale
            for x in vectors[1:]:
                largest = maximum(largest, abs(x).bitcast(S32))
            step = reduce(largest, maximum).bitcast(F32) * (1 / LARGEST_CODE)
            for i, x in enumerate(_in_steps(vectors, step)):
                dst.at(row, i * x.lanes).store(narrow(x, S8))
            scales_of(dst, size).set(row, step * (1 / hadamard_block(size)))
