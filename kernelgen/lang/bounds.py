"""The lowest and the highest that an s64 can be. A result that may wrap can be anything."""

from collections.abc import Iterable

Bounds = tuple[int, int]
LOWEST, HIGHEST = ANY_S64 = -(2**63), 2**63 - 1


def of_sum(constant: int, multiples: Iterable[tuple[Bounds, int]]) -> Bounds:
    """The bounds of a constant plus numbers within these bounds, each times its factor."""
    low = high = constant
    for bounds, factor in multiples:
        least, most = bounds if factor > 0 else bounds[::-1]
        low += least * factor
        high += most * factor
    return (low, high) if low >= LOWEST and high <= HIGHEST else ANY_S64


def of_instruction(name: str, x: Bounds, y: Bounds) -> Bounds:
    """The bounds of an instruction's result, for those with which sizes are divided and multiplied."""
    if name == "ashr" and y[0] == y[1] and 0 <= y[0] < 64:
        return x[0] >> y[0], x[1] >> y[0]
    if name == "and" and y[0] >= 0:
        return 0, y[1]
    if name == "udiv" and x[0] >= 0 and y[0] > 0:
        return x[0] // y[1], x[1] // y[0]
    if name == "mul" and x[0] >= 0 and y[0] >= 0 and x[1] * y[1] <= HIGHEST:
        return x[0] * y[0], x[1] * y[1]
    return ANY_S64


def outcome(relation: str, x: Bounds, y: Bounds) -> bool | None:
    """The result of a comparison, if it is the same for all numbers within these bounds."""
    possible = set()
    if x[0] < y[1]:
        possible.add(relation in ("<", "<=", "!="))
    if x[1] > y[0]:
        possible.add(relation in (">", ">=", "!="))
    if x[0] <= y[1] and y[0] <= x[1]:
        possible.add(relation in ("<=", ">=", "=="))
    return possible.pop() if len(possible) == 1 else None
