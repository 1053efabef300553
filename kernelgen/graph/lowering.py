"""From a config's nodes to primitives. Every node that cannot be built is found in one go."""

import graphlib
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelgen.config import Graph as GraphConfig
from kernelgen.config.base import quoted
from kernelgen.config.graph import Body, Input, Node, all_nodes
from kernelgen.config.sized import SizeHint
from kernelgen.graph import operators
from kernelgen.graph.cases import Cases
from kernelgen.graph.operators.call import Call, Item, literal
from kernelgen.graph.primitives import TRAVELLING_ELEMENTS
from kernelgen.graph.tables import tied_layers
from kernelgen.graph.tensors import VIEWS, Graph, SameName, Tensor
from kernelgen.ir import algebra
from kernelgen.ir.errors import NeedsValues, Refused

MOST_REASONS = 100  # in one message
MOST_NAMES = 20  # for one reason
LONGEST_NAME = 120
MOST_RESHAPES = 4  # in a chain of views. Each may double the length of an index
MOST_VIEWS = 64
MOST_EXPANSIONS = 32  # of functions inside functions
MOST_ATTEMPTS = 16  # at guessing the conditions that decide ranks


class Lowered(NamedTuple):
    graph: Graph
    inputs: list[Tensor]
    outputs: list[Tensor]


def label(nodes: Sequence[Node], index: int) -> str:
    return ascii(nodes[index].name[-LONGEST_NAME:]) if nodes[index].name else f"#{index}"


def names_used(node: Node) -> Iterator[str]:
    """Its inputs, and what its bodies take from around them."""
    yield from filter(None, node.inputs)
    for body in (value for value in node.attributes.values() if isinstance(value, Body)):
        own = {*body.inputs, *(x.name for x in body.constants), *(name for x in body.nodes for name in x.outputs)}
        used = [*(name for inner in body.nodes for name in names_used(inner)), *body.outputs]
        yield from (name for name in used if name not in own)


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[str], given: Collection[str]) -> list[int]:
    """Those that the outputs depend on, each after its inputs, and otherwise in their own order."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise Refused(f"{quoted(name)} is defined twice")
            makers[name] = index
    sources: dict[int, set[int]] = {}
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (index := pending.pop()) not in sources:
            sources[index] = {makers[name] for name in names_used(nodes[index]) if name in makers}
            pending += sources[index]
    if all(source < index for index, each in sources.items() for source in each):
        return sorted(sources)
    try:
        return list(graphlib.TopologicalSorter({i: sorted(sources[i]) for i in sorted(sources)}).static_order())
    except graphlib.CycleError as error:
        raise Refused(f"these nodes form a cycle: {', '.join(label(nodes, i) for i in error.args[1][:20])}") from None


def _shortened(x: Item) -> Item:
    """A long chain of views ends in a copy, which is a join of one part."""
    chain, view = [], x
    while isinstance(view, Tensor) and view.op in VIEWS:
        chain.append(view.op)
        view = view.operands[0]
    if (chain.count("reshape") > MOST_RESHAPES or len(chain) > MOST_VIEWS) and x.rank and x.op != "expand":
        return x.graph.make("concat", [x], 0, x.shape, x.dtype)
    return x


class Translator:
    def __init__(self, cases: Cases, opset: Mapping[str, int], values: ChainMap[str, Item], depth: int = 0) -> None:
        self.cases, self.opset, self.values, self._depth = cases, opset, values, depth

    def value(self, name: str) -> Item:
        if name not in self.values:
            raise Refused(f"nothing defines {quoted(name)}")
        return self.values[name]

    def translate(self, node: Node) -> None:
        inputs = [self.value(name) if name else None for name in node.inputs]
        results = operators.translate(Call(self.cases, node, node.opsets(self.opset), self.run), inputs)
        if any(node.outputs[len(results) :]):
            raise Refused(f"it has {len(node.outputs)} outputs, of which {len(results)} can be computed")
        self.values.update((name, _shortened(x)) for name, x in zip(node.outputs, results, strict=False) if name)

    def run(self, body: Body, inputs: Sequence[Item], opset: Mapping[str, int] | None = None) -> list[Item]:
        """A graph inside a node or, with an `opset` of its own, a function, which sees none of the values around it."""
        if len(inputs) != len(body.inputs) or self._depth > MOST_EXPANSIONS:
            raise Refused(f"its graph takes {len(body.inputs)} inputs and not {len(inputs)}, or is nested too deeply")
        own = dict(zip(body.inputs, inputs, strict=True))
        own |= {x.name: literal(self.cases.graph, x) for x in body.constants}
        values = ChainMap(own) if opset else self.values.new_child(own)
        inner = Translator(self.cases, opset or self.opset, values, self._depth + 1)
        graph, outer = self.cases.graph, self.cases.graph.place
        for index in needed_nodes(body.nodes, body.outputs, own):
            op = quoted(body.nodes[index].op)[1:-1]
            place = f"in its {op}, " if opset else f"in its {op} {label(body.nodes, index)}, "
            graph.place = outer if opset else outer + place  # a check names no part of ONNX's own functions
            try:
                inner.translate(body.nodes[index])
            except Refused as error:
                raise Refused(f"{place}{error}") from None
            finally:
                graph.place = outer
        return [inner.value(name) for name in body.outputs]


def lower(config: GraphConfig) -> Lowered:
    """Raises Refused, or NeedsValues. The translations see the sizes' bounds, and never what is typical."""
    bounds = {name: SizeHint(min=hint.min, max=hint.max) for name, hint in config.sizes.items()}
    lowered = _lower_some_case(config.model_copy(update={"sizes": bounds}))
    for given, x in zip(config.inputs, lowered.inputs, strict=True):
        for axis, (declared, size) in enumerate(zip(given.shape, x.shape, strict=True)):
            if atom := algebra.as_atom(size):
                hint = config.sizes.get(declared, SizeHint()) if isinstance(declared, str) else SizeHint()
                default = 1 if axis == 0 else 128 if x.rank < 4 else 224
                atom.usual = hint.typical or default
    return lowered


def _lower_some_case(config: GraphConfig) -> Lowered:
    """A guess at a rank may leave a later node unbuildable. Then guesses are reversed, as few as possible."""
    attempts, errors = [frozenset[str]()], list[Refused]()
    while len(errors) < min(len(attempts), MOST_ATTEMPTS):
        reversed_guesses, guessed = attempts[len(errors)], list[str]()
        try:
            return _lower_case(config, reversed_guesses, guessed)
        except Refused as error:
            errors.append(error)
        further = (reversed_guesses | {name} for name in guessed[:MOST_ATTEMPTS])
        attempts = list(dict.fromkeys([*attempts, *further]))
    raise errors[0]


def _lower_case(config: GraphConfig, reversed_guesses: frozenset[str], guessed: list[str]) -> Lowered:
    """Adds the names of the conditions that it guesses to `guessed`."""
    joined: set[str] = set()

    def once(graph: Graph) -> Lowered:
        return _lower(Cases(graph, config.cases, reversed_guesses, guessed), config, joined)

    while True:
        try:
            lowered = once(Graph(config.compress))
            tied = tied_layers(lowered.graph)
            return once(Graph(config.compress, tied)) if tied else lowered
        except SameName as name:
            joined.add(name.args[0])


def _inputs(graph: Graph, config: GraphConfig, joined: Collection[str]) -> list[Tensor]:
    """Each free size is an unknown of its own, but for the names that have been `joined`."""
    names: dict[algebra.Atom, str] = {}

    def size(given: Input, number: int, axis: int) -> algebra.Size:
        if isinstance(declared := given.shape[axis], int):
            return declared
        hint = config.sizes.get(declared or "", SizeHint())
        identity = f"name {declared}" if declared in joined else f"place {number} {axis}"
        shown = declared or f"{given.name}[{axis}]"
        result = algebra.unknown("input", identity, (hint.min, hint.max), None, shown)
        if declared and declared not in joined and (atom := algebra.as_atom(result)):
            names[atom] = declared
        return result

    graph.names = names
    return [
        graph.make("input", (), x.name, [size(x, number, axis) for axis in range(len(x.shape))], x.dtype)
        for number, x in enumerate(config.inputs)
    ]


def _lower(cases: Cases, config: GraphConfig, joined: Collection[str]) -> Lowered:
    graph = cases.graph
    inputs, nodes = _inputs(graph, config, joined), config.nodes
    values: dict[str, Item] = {x.data: x for x in inputs} | {x.name: literal(graph, x) for x in config.constants}
    values |= {x.name: graph.make("weight", (), x.name, x.shape, x.dtype) for x in config.weights}
    translator, order = Translator(cases, config.opset, ChainMap(values)), needed_nodes(nodes, config.outputs, values)
    reasons: dict[tuple[str, str], list[int]] = defaultdict(list)
    failed: set[str] = set()
    needs: dict[str, set[str]] = defaultdict(set)
    for graph.node in order:
        node = nodes[graph.node]
        try:
            if unknown := {why for inner in all_nodes((node,)) if (why := operators.refusal(inner, config.opset))}:
                raise Refused("; ".join(sorted(unknown)))
            if failed.isdisjoint(names_used(node)):
                translator.translate(node)
                continue
        except Refused as error:
            reasons[node.op, str(error)].append(graph.node)
        except NeedsValues as error:
            needs[node.op].update(error.names)
        failed.update(node.outputs)
    if reasons:
        raise Refused(_report(nodes, reasons))
    if needs:
        raise NeedsValues([*(name for names in needs.values() for name in names), *_likewise(config, needs)])
    outputs = [translator.value(name) for name in config.outputs]
    for name, output in zip(config.outputs, outputs, strict=True):
        if not isinstance(output, Tensor):
            raise Refused(f"the output {quoted(name)} is not a tensor")
    return Lowered(graph, inputs, [x for x in outputs if isinstance(x, Tensor)])


def _likewise(config: GraphConfig, needs: Mapping[str, set[str]]) -> Iterator[str]:
    """The small weights that later nodes have in the same place, so that the caller is asked once for all.

    A first input is left out, as it holds an operator's data, whose values must stay with the caller.
    """
    small = {x.name for x in config.weights if algebra.at_least(TRAVELLING_ELEMENTS, algebra.product(x.shape))}
    uses = [(node.op, place, name) for node in all_nodes(config.nodes) for place, name in enumerate(node.inputs)]
    wanted = set().union(*needs.values())
    places = {(op, place) for op, place, name in uses if place and name in wanted and op in needs}
    return (name for op, place, name in uses if (op, place) in places and name in small)


def _report(nodes: Sequence[Node], reasons: Mapping[tuple[str, str], Sequence[int]]) -> str:
    total = sum(map(len, reasons.values()))
    lines = [f"{total} node{'s' * (total > 1)} cannot be built:"]
    for (op, reason), indices in list(reasons.items())[:MOST_REASONS]:
        names = ", ".join(label(nodes, index) for index in indices[:MOST_NAMES])
        more = f" and {len(indices) - MOST_NAMES} more" * (len(indices) > MOST_NAMES)
        lines.append(f"{quoted(op)[1:-1]} {names}{more}: {reason}")
    return "\n  ".join(lines + [f"and {len(reasons) - MOST_REASONS} more reasons"] * (len(reasons) > MOST_REASONS))
