"""The probabilities of an SVM's classes, from those of each pair. A task is a vector of rows.

This is the second method of Wu, Lin and Weng (2004): it minimises pᵀQp among the p that sum to 1, one class at a time.
It stops far from the minimum, so results agree with LIBSVM's and ONNX Runtime's only if it stops at the same round.
"""

from typing import Any

from kernelgen.config.steps import Couple
from kernelgen.hardware.dtypes import F32
from kernelgen.lang import Int, Value, View, any_lane, ceil_div, concatenate, maximum, minimum, select
from kernelgen.ops.program import Arguments, CallPlan, CpuOp

_MOST_ROUNDS = 100
_TOLERANCE = 0.005  # divided by the number of classes


class Coupling(CpuOp[Couple, Any]):
    """Each element in scratch is a vector, with a lane for each row."""

    def plan(self, args: Arguments) -> CallPlan:
        classes = args.size("classes")
        work = self.tasks(args, args.f.const(0)) * (100 + 20 * classes * classes)
        return CallPlan(work, thread_bytes=(classes + 2) * classes * 4 * self.target.lanes)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return ceil_div(args.size("rows"), self.target.lanes)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f = args.f
        lanes, classes = self.target.lanes, args.size("classes")
        scratch = View(local, F32, (classes * lanes, lanes, 1))
        p, qp, q = scratch[0], scratch[1], scratch.at(2)
        for task in f.loop(begin, end):
            first = task * lanes
            self._fill(args, q, first)
            for i in f.loop(classes):
                p[i].store((1.0 / f.value(classes).to(F32)).splat(lanes))
            rounds = f.var(0)
            for leave_if in f.repeat():
                pqp, goes_on = self._measure(args, q, p, qp)
                leave_if(~any_lane(goes_on) | rounds.value.eq(_MOST_ROUNDS))
                self._improve(args, q, p, qp, pqp, goes_on)
                rounds.value += 1
            for lane in f.loop(minimum(args.size("rows") - first, lanes)):
                for i in f.loop(classes):
                    args.view("dst").set((first + lane, i), p.get(i, lane))

    def _fill(self, args: Arguments, q: View, first: Int) -> None:
        """With r[i, j] the probability that i beats j, Q[i, i] is the sum of r[j, i]², and Q[i, j] −r[i, j] r[j, i]."""
        f = args.f
        lanes, classes = self.target.lanes, args.size("classes")
        rows = [args.view("src")[minimum(first + lane, args.size("rows") - 1)] for lane in range(lanes)]
        for i in f.loop(classes):
            q[i, i].store(f.const(0, F32, lanes))
        pair = f.var(0)
        for i in f.loop(classes):
            for j in f.loop(i + 1, classes):
                wins = concatenate([row.get(pair.value) for row in rows])
                loses = 1.0 - wins
                q[i, i].store(q[i, i].load(lanes) + loses * loses)
                q[j, j].store(q[j, j].load(lanes) + wins * wins)
                q[i, j].store(-wins * loses)
                q[j, i].store(-wins * loses)
                pair.value += 1

    def _measure(self, args: Arguments, q: View, p: View, qp: View) -> tuple[Value, Value]:
        """Writes Qp. Gives pᵀQp, and the lanes in which some element of Qp is still far from that."""
        f = args.f
        lanes, classes = self.target.lanes, args.size("classes")
        zeros = f.const(0, F32, lanes)
        pqp = f.var(zeros)
        for i in f.loop(classes):
            total = f.var(zeros)
            for j in f.loop(classes):
                total.value += q[i, j].load(lanes) * p[j].load(lanes)
            qp[i].store(total.value)
            pqp.value += p[i].load(lanes) * total.value
        error = f.var(zeros)
        for i in f.loop(classes):
            error.value = maximum(abs(qp[i].load(lanes) - pqp.value), error.value)
        return pqp.value, ~(error.value < _TOLERANCE / f.value(classes).to(F32))

    def _improve(self, args: Arguments, q: View, p: View, qp: View, start: Value, goes_on: Value) -> None:
        """One round over the classes. A lane that has stopped takes steps of 0, which change no bit."""
        f = args.f
        lanes, classes = self.target.lanes, args.size("classes")
        pqp = f.var(start)
        for i in f.loop(classes):
            diagonal, own = q[i, i].load(lanes), qp[i].load(lanes)
            step = select(goes_on, (pqp.value - own) / diagonal, 0)
            scale = 1.0 / (step + 1.0)
            p[i].store(p[i].load(lanes) + step)
            pqp.value = (pqp.value + step * (step * diagonal + own * 2.0)) * scale * scale
            for j in f.loop(classes):
                qp[j].store((qp[j].load(lanes) + step * q[i, j].load(lanes)) * scale)
                p[j].store(p[j].load(lanes) * scale)
