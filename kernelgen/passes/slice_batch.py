"""Where each entry of a batch is computed alone, a call takes a large batch a slice at a time.

Memory then stops growing with the batch. This only marks the graph: the table of steps has the loop.
"""

import functools

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Polynomial, Size
from kernelgen.ir.graphs import Control, Graph
from kernelgen.ir.nodes import Input, InSlices
from kernelgen.ir.rewriting import with_results
from kernelgen.ir.tensors import Tensor, TensorView, flattened
from kernelgen.ir.verifying import within_attention
from kernelgen.passes.digits import Digit, in_operands
from kernelgen.passes.options import PassOptions

SLICE_ELEMENTS = 4 << 20  # of the largest tensor. With so many, reading the weights again for each slice hardly counts


def slice_batch(graph: Graph, options: PassOptions) -> Graph:
    batch = next((atom for x in graph.inputs if x.rank and (atom := algebra.as_atom(x.shape[0]))), None)
    by_entry = _by_entry(graph, batch) if batch and batch.low <= 1 else None
    if not batch or not by_entry:
        return graph
    unstorable = within_attention(graph.tensors)
    stored = (x for x in by_entry if not isinstance(x, TensorView) and x not in unstorable)
    largest = functools.reduce(algebra.larger, dict.fromkeys([1, *(x.count // batch.size for x in stored)]))
    mark = InSlices(batch, algebra.larger(SLICE_ELEMENTS // largest, 1), shape=(), dtype="bool")

    def marked(result: Tensor) -> Tensor:
        graph.builder.add(mark)
        return result

    return with_results(graph, marked)


def _by_entry(graph: Graph, batch: Atom) -> dict[Tensor, Digit] | None:
    """The tensors that have the batch. None unless the results' entries depend only on the inputs' same entries."""
    size = batch.size
    digits: dict[Tensor, Digit | None] = {}  # None for a tensor that all entries share
    for x in graph.results:
        if not x.rank or (weight := algebra.divide_exactly(x.shape[0], size)) is None:
            return None
        digits[x] = Digit(0, size, weight)
    for x in reversed(graph.tensors):
        if isinstance(x, Input) and x not in digits:  # only checks read it
            digits[x] = Digit(0, size) if x.shape[:1] == (size,) else None
        if isinstance(x, Control):
            return None
        if x not in digits:
            continue
        digit = digits[x]
        shape = [length // size if digit and axis == digit.axis else length for axis, length in enumerate(x.shape)]
        if not all(_is_unrelated(part, batch) for part in flattened([*shape, *x.fields().values()])):
            return None
        if isinstance(x, Input) and digit == Digit(0, size):
            continue
        operands = in_operands(x, digit) if digit else dict.fromkeys(x.operands)
        if operands is None or any(digits.setdefault(operand, own) != own for operand, own in operands.items()):
            return None
    return {x: digit for x, digit in digits.items() if digit}


def _is_unrelated(part: Size | object, batch: Atom) -> bool:
    """False for a size that changes with the batch or with the data."""
    return not isinstance(part, Polynomial) or (
        "read" not in algebra.kinds(part) and batch not in algebra.unknowns(part)
    )
