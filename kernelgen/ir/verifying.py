"""The invariants that lowering establishes and every pass keeps. A violation is a fault of the compiler."""

from collections.abc import Iterable

from kernelgen.ir.graphs import Control, Graph
from kernelgen.ir.products import Attention, Scores
from kernelgen.ir.tensors import Tensor


class InvalidGraph(AssertionError):
    pass


def verify(graph: Graph) -> None:
    if graph.captured:
        raise InvalidGraph(f"{graph.captured[0]!r} is used before it is defined")
    _verify_body(graph)


def _verify_body(graph: Graph) -> None:
    defined = set(graph.captured)
    for x in graph.tensors:
        if not defined.issuperset(x.operands):
            raise InvalidGraph(f"{x!r} uses a tensor before that is defined")
        if not x.is_consistent():
            raise InvalidGraph(f"{x!r} does not fit its operands {list(x.operands)}")
        if isinstance(x, Control):
            for body in x.bodies:
                _verify_body(body)
        defined.add(x)
    _verify_attention(graph)


def _verify_attention(graph: Graph) -> None:
    """Whatever follows from `Scores` reaches nothing but the weights of an `Attention`."""
    inside = within_attention(graph.tensors)
    outside = [*graph.results, *(x.values for x in graph.tensors if isinstance(x, Attention))]
    if not inside.isdisjoint(outside):
        raise InvalidGraph("attention's scores are used outside it")


def within_attention(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Each `Scores` and all that follows from it, short of its `Attention`. Each tensor comes after its operands."""
    inside: set[Tensor] = set()
    for x in tensors:
        if isinstance(x, Scores) or not (isinstance(x, Attention) or inside.isdisjoint(x.operands)):
            inside.add(x)
    return inside
