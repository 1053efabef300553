"""Which of a formula's terms are worth keeping from one pass over a row to the next."""

from kernelgen.config.steps import Nest
from kernelgen.ir.formulas import Apply, Counter, Load, Reduction, Result, Term

LONGEST_KEPT = 16384  # a longer row would leave the caches, so its values are computed again


def row_reductions(nest: Nest) -> list[Reduction]:
    """The reductions over the row, each after those that it needs."""
    return [term for term in nest.formula.of_kind(Reduction) if term.over == nest.row]


def passes(nest: Nest, last: Term) -> list[Term]:
    """The term that each pass over the row computes: the operands of its reductions, and then `last`."""
    return [*(term.operand for term in row_reductions(nest)), last]


def kept_terms(nest: Nest, last: Term) -> dict[Term, int]:
    """The terms that a later pass reads back, each with the number of the pass that computes it."""
    if nest.row != (nest.vector,):
        return {}
    (axis,) = nest.row
    length = nest.extents[axis]
    if isinstance(length, int) and length > LONGEST_KEPT:
        return {}
    first_pass: dict[Term, int] = {}
    kept: dict[Term, int] = {}

    def varying_inputs(term: Term) -> list[Term]:
        return [] if isinstance(term, Reduction) else [x for x in term.inputs if axis in x.axes]

    def is_at_hand(term: Term) -> bool:
        is_contiguous = isinstance(term, Load) and term.stride(axis) == 1 and not term.is_indexed_along(axis)
        return term in kept or is_contiguous or isinstance(term, Counter | Result)

    def is_cheap(term: Term) -> bool:
        inputs = varying_inputs(term)
        is_simple = isinstance(term, Apply) and term.function in ("add", "sub", "mul")
        return is_simple and len(inputs) == 1 and is_at_hand(inputs[0])

    for number, root in enumerate(passes(nest, last)):
        pending = [root] if axis in root.axes else []
        seen = set()
        while pending:
            term = pending.pop()
            if term in seen:
                continue
            seen.add(term)
            if first_pass.setdefault(term, number) == number or term.dtype == "bool" or is_cheap(term):
                pending += varying_inputs(term)
            elif not is_at_hand(term):
                kept[term] = first_pass[term]
    return kept
