"""The tensors in which even Winograd's rounding error would matter. Convolutions among them use the direct algorithm.

The kernel keeps each output's error small beside its window, and gives an exact 0 for a window of zeros. It cannot see
that an output is exactly 0 because its weights are, or that two outputs tie because their windows are equal. A function
with a pole or a jump turns the noise in those into a large error.
"""

from collections.abc import Iterable, Iterator, Sequence

from kernelgen.graph.control import Body
from kernelgen.graph.tensors import VIEWS, Tensor, in_order

# Those functions, each with the operands in which it has the pole or the jump.
_SENSITIVE = {
    **dict.fromkeys(("sqrt", "log", "power", "pow", "floor", "ceil", "round", "saturate", "bitcast"), (0,)),
    **dict.fromkeys(("less", "at_most", "equal", "mod", "remainder"), (0, 1)),
    "div": (1,),
}


def _bodies(x: Tensor) -> Sequence[Body]:
    return x.data.bodies if x.op == "branch" else [x.data.body] if x.op == "loop" else []


def _with_bodies(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for x in tensors:
        yield x
        for body in _bodies(x):
            yield from _with_bodies(inner for inner in body.tensors() if inner.serial > body.scope.first)


def sensitive(order: Iterable[Tensor]) -> set[Tensor]:
    """Those whose elements reach such a function by any way but a sum of many, as in a product or a norm."""
    operands: list[Tensor] = []
    carried: dict[Tensor, list[Tensor]] = {}  # what a loop's parameter may hold
    for x in _with_bodies(order):
        if x.op == "map":
            places = (0,) if x.data[0] == "cast" and not x.is_float else _SENSITIVE.get(x.data[0], ())
            operands += [x.operands[place] for place in places]
        elif x.op == "loop":
            for parameter, *values in zip(x.data.parameters, x.data.initial, x.data.body.results, strict=False):
                carried[parameter] = values

    def sources(x: Tensor) -> Sequence[Tensor]:
        if x.op == "part":
            whole = x.operands[0]
            initial = whole.data.initial[x.data : x.data + 1] if whole.op == "loop" else []
            return [*initial, *(body.results[x.data] for body in _bodies(whole))]
        selects = x.op in ("reduce", "scan") and x.data[0] != "add"
        if selects or x.op in ("map", "take", "concat", "scatter", *VIEWS):
            return x.operands
        return carried.get(x, ())

    return set(in_order(operands, sources))
