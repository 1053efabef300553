"""Derived sizes and bounds in the native entry.

The client turns a manifest's expressions and bounds into a list of `SizeStep`s. Their operands are slots of the
argument block, which it extends with constants and with room for intermediate results.
"""

from collections.abc import Callable

from kernelgen.ir.algebra import OPERATORS
from kernelgen.lang import Bool, Value, View, maximum, minimum
from kernelgen.runtime.layout import SIZE_OPERATIONS, SizeStep

# Arithmetic on larger numbers could overflow, so it is left to Python.
_LARGEST_OPERAND = 2**31


def run_size_steps(steps: SizeStep, count: Value, block: View, refuse: Callable[[Bool], None]) -> None:
    f = steps.f
    for index in f.loop(count):
        step = steps.neighbour(index)
        left, right = block.get(step["left"]), block.get(step["right"])
        for code in f.switch(step["operation"], range(len(SIZE_OPERATIONS))):
            match SIZE_OPERATIONS[code]:
                case "require_at_most":
                    refuse(left > right)
                case "assign":  # `left` is a derived size, which is negative unless an array's shape has shown it
                    refuse((right < 0) | ((left >= 0) & left.ne(right)))
                    block.set(step["result"], right)
                case operation:
                    block.set(step["result"], _arithmetic(operation, left, right, refuse))


def _arithmetic(operation: str, left: Value, right: Value, refuse: Callable[[Bool], None]) -> Value:
    if operation in ("min", "max"):
        return minimum(left, right) if operation == "min" else maximum(left, right)
    refuse((maximum(left, right) > _LARGEST_OPERAND) | (minimum(left, right) < -_LARGEST_OPERAND))
    if operation == "//":
        refuse(right.eq(0))
    result: Value = left - right if operation == "-" else OPERATORS[operation](left, right)
    return result
