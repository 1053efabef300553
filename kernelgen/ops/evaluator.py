"""From a formula's terms to code, for nests, attention and the epilogues of the CPU and the GPU."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kernelgen.ir.formulas import CONVERSIONS, Apply, Number, Term
from kernelgen.lang import Function, Int, Value
from kernelgen.maths import functions


@dataclass(frozen=True)
class Point:
    """A place in a kernel's loops. Along the vector axis it has `lanes` elements, of which `count` exist."""

    counters: Mapping[int, Int] = field(default_factory=dict)
    values: dict[Term, Value] = field(default_factory=dict)  # of the terms that have been computed on the way here
    lanes: int = 1
    count: Int = 1

    def at(self, axis: int, counter: Int) -> "Point":
        return replace(self, counters={**self.counters, axis: counter}, values=dict(self.values))


class Evaluator(ABC):
    """It does the arithmetic. A subclass supplies the terms that depend on the kernel's loops and memory."""

    def __init__(self, f: Function) -> None:
        self.f = f

    def value(self, term: Term, point: Point) -> Value:
        """The term in its working type. Its code is written once for each point."""
        if term not in point.values:
            point.values[term] = self.compute(term, point)
        return point.values[term]

    def compute(self, term: Term, point: Point) -> Value:
        match term:
            case Number(value, dtype):
                return self.f.const(value, functions.working_type(dtype))
            case Apply(function, (operand,), dtype) if function in CONVERSIONS:
                return functions.convert(function, self.value(operand, point), operand.dtype, dtype)
            case Apply(function, operands, _, alpha, beta):
                values = []
                for operand in operands:  # a comprehension would add a stack frame for each term of a long chain
                    values.append(self.value(operand, point))
                return functions.compute(function, values, alpha, beta)
        return self.fetch(term, point)

    @abstractmethod
    def fetch(self, term: Term, point: Point) -> Value:
        """Any term but a `Number` or an `Apply`."""
