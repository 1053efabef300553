"""A kernel that holds two programs for one config, and picks one of them in each call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from kernelgen.lang import Int, Value
from kernelgen.ops.program import Arguments, C, CpuOp, S


class Either(CpuOp[C, S], ABC):
    @abstractmethod
    def chosen(self, args: Arguments) -> Iterator[CpuOp[C, Any]]:
        """Writes a branch, and yields the program of each side."""

    def of_chosen(self, args: Arguments, number: Callable[[CpuOp[C, Any]], Int]) -> Value:
        result = args.f.var(0)
        for program in self.chosen(args):
            result.value = number(program)
        return result.value

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return self.of_chosen(args, lambda program: program.tasks(args, phase))

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        for program in self.chosen(args):
            program.run(args, phase, begin, end, shared, local)
