"""Finds all the small weights that decide a size or an axis, so that the caller is asked for them once.

Lowering stops at the first such weight on each path. This looks further, at the nodes alone.
"""

from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from kernelgen.config.graph import Body, GraphConfig, Node
from kernelgen.graph.values import TRAVELLING_ELEMENTS
from kernelgen.ir import algebra

_REDUCTIONS = ("Sum", "Prod", "Min", "Max", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
# The inputs whose values an operator's translation asks for. One that is missing here costs another request.
DECIDING: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split", "TopK", "OneHot"), (1,)),
    **dict.fromkeys(("CumSum", "Upsample", *(f"Reduce{name}" for name in _REDUCTIONS)), (1,)),
    "ConstantOfShape": (0,),
    "Slice": (1, 2, 3, 4),
    "Pad": (1, 3),
    "Resize": (2, 3),
    "Col2Im": (1, 2),
    "MaxUnpool": (2,),
}
_JOINING = ("Concat", "Cast", "Identity")  # the constant parts of their results stay known
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


class _Follows(IntEnum):
    """What a value depends on, besides constants and small weights."""

    NOTHING = 0
    SHAPES = 1
    DATA = 2


@dataclass(eq=False)
class _Origin:
    follows: _Follows
    weight: str | None = None
    op: str = ""
    operands: Sequence["_Origin"] = ()


_DATA = _Origin(_Follows.DATA)
_CONSTANT = _Origin(_Follows.NOTHING)


def all_needs(config: GraphConfig, order: Iterable[int], asked: Collection[str]) -> set[str]:
    """The names that lowering has `asked` for, and those that the nodes in `order` would ask for next."""
    small = {x.name for x in config.weights if algebra.at_least(TRAVELLING_ELEMENTS, algebra.product(x.shape))}
    origins = {name: _Origin(_Follows.NOTHING, name) for name in small} | {x.name: _CONSTANT for x in config.constants}
    deciding = _trace([config.nodes[index] for index in order], ChainMap(origins))
    certain = _weights(deciding, _Follows.NOTHING)
    # A weight that is combined with a shape is needed only if that shape is fixed, which lowering alone can tell.
    likely = _weights(deciding, _Follows.SHAPES)
    return {*asked, *(certain if likely.difference(certain).isdisjoint(asked) else likely)}


def _trace(nodes: Iterable[Node], origins: ChainMap[str, _Origin]) -> list[_Origin]:
    """Adds the origins of the nodes' outputs, and gives those of their deciding inputs."""
    deciding = []
    for node in nodes:
        operands = [origins.get(name, _DATA) if name else _CONSTANT for name in node.inputs]
        deciding += [operands[place] for place in _deciding_places(node) if place < len(operands)]
        bodies = [value for value in node.attributes.values() if isinstance(value, Body)]
        for body in bodies:
            own = dict.fromkeys(body.inputs, _DATA) | {x.name: _CONSTANT for x in body.constants}
            deciding += _trace(body.nodes, origins.new_child(own))
        origins.update(dict.fromkeys(node.outputs, _DATA if bodies else _result(node, operands)))
    return deciding


def _deciding_places(node: Node) -> tuple[int, ...]:
    if node.domain:
        return ()
    if node.op == "Resize" and len(node.inputs) == 2:  # as in opset 10
        return (1,)
    return DECIDING.get(node.op, ())


def _result(node: Node, operands: Sequence[_Origin]) -> _Origin:
    if node.domain or node.op in _RANDOM:
        return _DATA
    if node.op in ("Shape", "Size", "EyeLike"):  # they read no value
        return _Origin(_Follows.SHAPES)
    if node.op == "CastLike":
        operands = operands[:1]
    return _Origin(max((x.follows for x in operands), default=_Follows.NOTHING), None, node.op, operands)


def _weights(deciding: Iterable[_Origin], most: _Follows) -> set[str]:
    """The weights behind those parts of the values that follow no more than that."""
    seen = set()
    pending = list(deciding)
    while pending:
        origin = pending.pop()
        if origin not in seen and (origin.follows <= most or origin.op in _JOINING):
            seen.add(origin)
            pending += origin.operands
    return {origin.weight for origin in seen if origin.weight}
