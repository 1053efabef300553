"""The epilogue by itself, on a product that is already in memory. A task is a piece of one row."""

from functools import partial

from kernelgen.config import RnnPostgemm
from kernelgen.hardware.targets import Target
from kernelgen.lang import Int, Value, View, ceil_div, known, maximum, minimum
from kernelgen.ops.epilogue import Epilogue, Fetcher
from kernelgen.ops.program import Arguments, CallPlan, CpuOp
from kernelgen.schedules import Fixed

TASK_COLUMNS = 4096


class Postgemm(CpuOp[RnnPostgemm, Fixed]):
    def __init__(self, config: RnnPostgemm, target: Target, schedule: Fixed) -> None:
        super().__init__(config, target, schedule)
        self.epilogue = Epilogue.of(config)

    def _sizes(self, args: Arguments) -> tuple[Int, Int]:
        return args.size("batch", self.config.batch), args.size("hidden", self.config.hidden)

    def plan(self, args: Arguments) -> CallPlan:
        batch, hidden = self._sizes(args)
        instructions = self.epilogue.cost + len(self.config.outputs)
        return CallPlan(batch * ceil_div(hidden, self.target.lanes) * instructions // 2)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        batch, hidden = self._sizes(args)
        return batch * ceil_div(hidden, TASK_COLUMNS)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        lanes = self.target.lanes
        _, hidden = self._sizes(args)
        src = args.view("src")
        outputs = [args.view(name) for name in self.config.outputs]
        fetcher = Fetcher.of(self.epilogue, args.view, args.view)
        pieces = maximum(ceil_div(hidden, TASK_COLUMNS), 1)
        for task in args.f.loop(begin, end):
            row, left = (task, 0) if known(pieces, 1) else (task // pieces, task % pieces * TASK_COLUMNS)
            for column, count in args.f.pieces(left, minimum(left + TASK_COLUMNS, hidden), lanes):
                load = partial(View.load, lanes=lanes, count=count)
                result = self.epilogue.stored(fetcher.at(row, column).finish(load(src[row].at(column)), load))
                for output in outputs:
                    output[row].at(column).store(result, count)
