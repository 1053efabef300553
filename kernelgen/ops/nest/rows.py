"""What a formula's terms depend on, and which are worth keeping from one pass over a row to the next."""

from collections.abc import Sequence

from kernelgen.config.steps import Nest, Term

LONGEST_KEPT = 16384  # a longer row would leave the caches, so its values are computed again


def axes_needed(terms: Sequence[Term]) -> list[frozenset[int]]:
    """For each term, the axes along which its value changes."""
    needs: list[frozenset[int]] = []
    for term in terms:
        axes = frozenset().union(*(needs[operand] for operand in term.operands))
        axes |= {axis for axis, stride in enumerate(term.strides) if stride != 0}
        needs.append(axes - set(term.axes) if term.op == "reduce" else axes | set(term.axes))
    return needs


def passes(nest: Nest, last: int) -> list[int]:
    """The terms that each pass over the row computes: the operands of its reductions, and then `last`."""
    return [*(term.operands[0] for term in nest.terms if term.op == "reduce" and term.axes == nest.row), last]


def kept_terms(nest: Nest, last: int) -> dict[int, int]:
    """The terms that a later pass reads back, each with the number of the pass that computes it."""
    terms, needs, length = nest.terms, axes_needed(nest.terms), nest.extents[nest.row[0]] if nest.row else 0
    if nest.row != (nest.vector,) or (isinstance(length, int) and length > LONGEST_KEPT):
        return {}
    first_pass: dict[int, int] = {}
    kept: dict[int, int] = {}

    def varying(index: int) -> list[int]:
        return [x for x in terms[index].operands if nest.vector in needs[x] and terms[index].op != "reduce"]

    def is_at_hand(index: int) -> bool:
        term = terms[index]
        in_memory = term.op == "load" and term.strides[nest.row[0]] == 1 and not varying(index)
        return index in kept or in_memory or term.op in ("index", "result")

    def is_cheap(index: int) -> bool:
        operands = varying(index)
        return terms[index].op in ("add", "sub", "mul") and len(operands) == 1 and is_at_hand(operands[0])

    for number, root in enumerate(passes(nest, last)):
        pending, seen = [root] if nest.vector in needs[root] else [], set()
        while pending:
            if (index := pending.pop()) in seen:
                continue
            seen.add(index)
            if first_pass.setdefault(index, number) == number or terms[index].dtype == "bool" or is_cheap(index):
                pending += varying(index)
            elif not is_at_hand(index):
                kept[index] = first_pass[index]
    return kept
