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
from kernelgen.passes.digits import Digit, in_operands, resized_digits
from kernelgen.passes.options import PassOptions

SLICE_ELEMENTS = 4 << 20  # of the largest tensor. With so many, reading the weights again for each slice hardly counts
KEEPS_WHOLE = "do not work on each entry of the first axis alone, so a large batch is not taken in slices"


def slice_batch(graph: Graph, options: PassOptions) -> Graph:
    batch = next((atom for x in graph.inputs if x.rank and (atom := algebra.as_atom(x.shape[0]))), None)
    if not batch or batch.low > 1:  # the last slice may have one entry
        return graph
    by_entry = _by_entry(graph, batch)
    if isinstance(by_entry, Tensor):
        if by_entry.node >= 0:  # an input has no node
            graph.builder.remarks.append((by_entry.node, "sizes", KEEPS_WHOLE))
        return graph
    if not by_entry:
        return graph
    unstorable = within_attention(graph.tensors)
    stored = (x for x in by_entry if not isinstance(x, TensorView) and x not in unstorable)
    largest = functools.reduce(algebra.larger, dict.fromkeys([1, *(x.count // batch.size for x in stored)]))
    mark = InSlices(batch, algebra.larger(SLICE_ELEMENTS // largest, 1), shape=(), dtype="bool")

    def marked(result: Tensor) -> Tensor:
        graph.builder.add(mark)
        return result

    return with_results(graph, marked)


def _by_entry(graph: Graph, batch: Atom) -> dict[Tensor, Digit] | Tensor:
    """The tensors that have the batch, if each entry of the results depends only on the same entry of the inputs.

    Otherwise it gives the last tensor that stands in the way.
    """
    size = batch.size

    def outermost(x: Tensor) -> Digit | None:
        weight = algebra.divide_exactly(x.shape[0], size) if x.rank else None
        return None if weight is None or weight == 0 else Digit(0, size, weight)

    digits = {x: outermost(x) for x in (*graph.inputs, *graph.results)}  # None for a tensor that all entries share
    for x in reversed(graph.tensors):
        if isinstance(x, Control):
            return x
        if x not in digits:  # only checks read it
            continue
        digit = digits[x]
        shape = resized_digits(x.shape, (digit,), (1,)) if digit else x.shape
        if not all(_is_unrelated(part, batch) for part in flattened([*shape, *x.fields().values()])):
            return x
        if isinstance(x, Input):
            continue
        operands = in_operands(x, digit) if digit else dict.fromkeys(x.operands)
        if operands is None or any(digits.setdefault(operand, own) != own for operand, own in operands.items()):
            return x
    return {x: digit for x, digit in digits.items() if digit}


def _is_unrelated(part: Size | object, batch: Atom) -> bool:
    """False for a size that changes with the batch or with the data."""
    return not isinstance(part, Polynomial) or (
        "read" not in algebra.kinds(part) and batch not in algebra.unknowns(part)
    )
