"""From a config's nodes to primitives. Every node that cannot be built is found in one go."""

import graphlib
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from kernelgen.config.base import quoted
from kernelgen.config.graph import Body, GraphConfig, Node, all_nodes
from kernelgen.config.sized import SizeHint
from kernelgen.graph import operators
from kernelgen.graph.cases import Cases
from kernelgen.graph.needs import all_needs
from kernelgen.graph.numbering import NodeNumbering
from kernelgen.graph.operators.call import Call, Item, literal
from kernelgen.graph.primitives import apply
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Size
from kernelgen.ir.errors import NeedsValues, Refused
from kernelgen.ir.folding import from_sizes, is_symbolic, sizes_of
from kernelgen.ir.graphs import Graph, Statement
from kernelgen.ir.nodes import Dense, Input, Reshape, Weight
from kernelgen.ir.tensors import Expand, GraphBuilder, Tensor, TensorView
from kernelgen.ir.views import resized
from kernelgen_client.contract.frames import PEERS_ARE_EQUAL

MOST_REASONS = 100  # in one message
MOST_NAMES = 20  # for one reason
LONGEST_NAME = 120
MOST_RESHAPES = 4  # in a chain of views. Each may double the length of an index
MOST_VIEWS = 64
MOST_EXPANSIONS = 32  # of functions inside functions
MOST_ATTEMPTS = 16  # at guessing the conditions that decide ranks
MOST_PEERS = 3  # a text's tokens, mask and segments


def label(nodes: Sequence[Node], index: int) -> str:
    return ascii(nodes[index].name[-LONGEST_NAME:]) if nodes[index].name else f"#{index}"


def names_used(node: Node) -> Iterator[str]:
    """Its inputs, and what its bodies take from around them."""
    yield from filter(None, node.inputs)
    bodies = [value for value in node.attributes.values() if isinstance(value, Body)]
    for body in bodies:
        own = {*body.inputs, *(x.name for x in body.constants), *(name for x in body.nodes for name in x.outputs)}
        used = [*(name for inner in body.nodes for name in names_used(inner)), *body.outputs]
        yield from (name for name in used if name not in own)


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[str], given: Collection[str]) -> list[int]:
    """Those that the outputs depend on, each after its inputs, and otherwise in their own order.

    A refusal names nodes by their places in `nodes`.
    """
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise Refused(f"{quoted(name)} is defined twice", [index])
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
        cycle = error.args[1][:MOST_NAMES]
        raise Refused(f"these nodes form a cycle: {', '.join(label(nodes, i) for i in cycle)}", cycle) from None


def _shortened(x: Item) -> Item:
    """Ends a long chain of views, so that indices through it stay short."""
    chain: list[TensorView] = []
    view = x
    while isinstance(view, TensorView):
        chain.append(view)
        view = view.source
    is_long = len(chain) > MOST_VIEWS or sum(isinstance(view, Reshape) for view in chain) > MOST_RESHAPES
    if is_long and not isinstance(x, Expand):
        return x.builder.add(Dense(x, shape=x.shape, dtype=x.dtype))
    return x


def _with_joined_sizes(x: Tensor) -> Tensor:
    """A tensor from before two sizes of one name met, as the nodes after that must see it."""
    joined = x.builder.joined
    if x.value is not None and is_symbolic(x.value):
        return x.builder.literal(from_sizes(list(map(joined, sizes_of(x.value))), x.value.shape, x.dtype), x.dtype)
    shape = tuple(map(joined, x.shape))
    return x if shape == x.shape else resized(x, shape)


class Translator:
    """Translates the nodes of one graph or function. `values` has what each name stands for."""

    def __init__(
        self,
        cases: Cases,
        numbering: NodeNumbering,
        opset: Mapping[str, int],
        values: ChainMap[str, Item],
        depth: int = 0,
    ) -> None:
        self._cases = cases
        self._numbering = numbering
        self._opset = opset
        self._values = values
        self._depth = depth

    def value(self, name: str) -> Item:
        if name not in self._values:
            raise Refused(f"nothing defines {quoted(name)}")
        item = self._values[name]
        return _with_joined_sizes(item) if isinstance(item, Tensor) and item.builder.joins else item

    def translate(self, node: Node) -> None:
        inputs = [self.value(name) if name else None for name in node.inputs]
        results = operators.translate(Call(self._cases, node, node.opsets(self._opset), self.run), inputs)
        if any(node.outputs[len(results) :]):
            raise Refused(f"it has {len(node.outputs)} outputs, of which {len(results)} can be computed")
        for name, x in zip(node.outputs, results, strict=False):
            if name:
                self._values[name] = _shortened(x)

    def run(self, body: Body, inputs: Sequence[Item], opset: Mapping[str, int] | None = None) -> list[Item]:
        """A graph inside a node or, with an `opset` of its own, a function, which sees none of the values around it."""
        if len(inputs) != len(body.inputs) or self._depth > MOST_EXPANSIONS:
            raise Refused(f"its graph takes {len(body.inputs)} inputs and not {len(inputs)}, or is nested too deeply")
        builder = self._cases.builder
        own = dict(zip(body.inputs, inputs, strict=True)) | {x.name: literal(builder, x) for x in body.constants}
        values = ChainMap(own) if opset else self._values.new_child(own)
        inner = Translator(self._cases, self._numbering, opset or self._opset, values, self._depth + 1)
        outer = builder.place
        holder = builder.node
        numbers = [self._numbering.number(node, holder) for node in body.nodes]
        try:
            order = needed_nodes(body.nodes, body.outputs, own)
        except Refused as error:
            raise Refused(str(error), [numbers[index] for index in error.nodes]) from None
        for index in order:
            builder.node = numbers[index]
            op = quoted(body.nodes[index].op)[1:-1]
            place = f"in its {op}, " if opset else f"in its {op} {label(body.nodes, index)}, "
            builder.place = outer if opset else outer + place  # a check names no part of ONNX's own functions
            try:
                inner.translate(body.nodes[index])
            except Refused as error:
                raise Refused(f"{place}{error}", error.nodes or [numbers[index]]) from None
            finally:
                builder.node = holder
                builder.place = outer
        return [inner.value(name) for name in body.outputs]


def lower(config: GraphConfig) -> Graph:
    """Raises Refused, or NeedsValues. The sizes get their bounds, and no typical values.

    A guess at a rank may leave a later node unbuildable. Then other guesses are tried, the fewest reversed first.
    """
    attempts = [frozenset[str]()]
    reports: list[Refused] = []
    while len(reports) < min(len(attempts), MOST_ATTEMPTS):
        reversed_guesses = attempts[len(reports)]
        cases = Cases(GraphBuilder(apply), config.cases, reversed_guesses)
        outcome = _lower_case(config, cases)
        if isinstance(outcome, Graph):
            return outcome
        reports.append(outcome)
        further = (reversed_guesses | {name} for name in cases.guessed[:MOST_ATTEMPTS])
        attempts = list(dict.fromkeys([*attempts, *further]))
    raise reports[0]


def _inputs(builder: GraphBuilder, config: GraphConfig) -> list[Tensor]:
    """Each free size is an unknown of its own. The builder joins those of one name if they meet."""
    by_name: dict[str, list[Atom]] = defaultdict(list)
    inputs = []
    for number, given in enumerate(config.inputs):
        shape: list[Size] = []
        for axis, declared in enumerate(given.shape):
            if isinstance(declared, int):
                shape.append(declared)
                continue
            hint = config.sizes.get(declared or "", SizeHint())
            shown = declared or f"{given.name}[{axis}]"
            shape.append(algebra.unknown("input", f"place {number} {axis}", (hint.min, hint.max), None, shown))
            if declared and (atom := algebra.as_atom(shape[-1])):
                by_name[declared].append(atom)
        inputs.append(builder.add(Input(given.name, shape=tuple(shape), dtype=given.dtype)))
    builder.namesakes = {atom: atoms for atoms in by_name.values() if len(atoms) > 1 for atom in atoms}
    if config.cases.get(PEERS_ARE_EQUAL, True):
        builder.peers = _peers(config, inputs)
    return inputs


def _peers(config: GraphConfig, inputs: Sequence[Tensor]) -> dict[Atom, list[Atom]]:
    """Some exporters name the sizes of a text model's tokens and masks differently, or not at all.

    Broadcasting them against each other would hide the batch and the positions from every pass. So they are joined if
    they meet, unless the model has no attention or has more inputs with free sizes, such as a cache or a second text.
    """
    free = [(given, x) for given, x in zip(config.inputs, inputs, strict=True) if not isinstance(x.count, int)]
    has_attention = any(node.op == "Softmax" or node.op.endswith("Attention") for node in config.nodes)
    is_one_text = len(free) <= MOST_PEERS and all(x.rank == 2 for _, x in free) and not all(x.is_float for _, x in free)
    if not (has_attention and is_one_text):
        return {}
    peers: dict[Atom, list[Atom]] = {}
    for axis in (0, 1):
        unhinted = (x.shape[axis] for given, x in free if given.shape[axis] not in config.sizes)
        atoms = [atom for atom in map(algebra.as_atom, unhinted) if atom]
        peers |= dict.fromkeys(atoms, atoms)
    return peers


def _lower_case(config: GraphConfig, cases: Cases) -> Graph | Refused:
    """The graph, or else a report on the nodes that cannot be built."""
    builder = cases.builder
    statements: list[Statement] = []
    with builder.scope(statements):
        inputs = _inputs(builder, config)
        values: dict[str, Item] = {given.name: x for given, x in zip(config.inputs, inputs, strict=True)}
        values |= {x.name: literal(builder, x) for x in config.constants}
        values |= {x.name: builder.add(Weight(x.name, shape=x.shape, dtype=x.dtype)) for x in config.weights}
        order = needed_nodes(config.nodes, config.outputs, values)
        numbering = NodeNumbering(config.nodes)
        translator = Translator(cases, numbering, config.opset, ChainMap(values))
        if report := _translate_all(config, numbering, order, translator, builder):
            return report
        builder.node = -1  # so that the last node gets no credit for what later stages make
        outputs = [translator.value(name) for name in config.outputs]
    for name, output in zip(config.outputs, outputs, strict=True):
        if not isinstance(output, Tensor):
            return Refused(f"the output {quoted(name)} is not a tensor")
    return Graph(builder, inputs, statements, outputs)


def _translate_all(
    config: GraphConfig, numbering: NodeNumbering, order: list[int], translator: Translator, builder: GraphBuilder
) -> Refused | None:
    """Goes on past a node that fails, and gives a report on all such."""
    reasons: dict[tuple[str, str], list[int]] = defaultdict(list)
    needs: set[str] = set()
    failed: set[str] = set()
    at_fault: list[int] = []
    for index in order:
        builder.node = index
        node = config.nodes[index]
        try:
            refusals = ((inner, operators.refusal(inner, config.opset)) for inner in all_nodes((node,)))
            if unknown := {numbering.number(inner, index): why for inner, why in refusals if why}:
                raise Refused("; ".join(sorted(set(unknown.values()))), list(unknown))
            if failed.isdisjoint(names_used(node)):
                translator.translate(node)
                continue
        except Refused as error:
            reasons[node.op, str(error)].append(index)
            at_fault += error.nodes or [index]
        except NeedsValues as error:
            needs.update(error.names)
        failed.update(node.outputs)
    if needs and not reasons:
        raise NeedsValues(all_needs(config, order, needs))
    return Refused(_report(config.nodes, reasons), at_fault) if reasons else None


def _report(nodes: Sequence[Node], reasons: Mapping[tuple[str, str], Sequence[int]]) -> str:
    total = sum(map(len, reasons.values()))
    lines = [f"{total} nodes cannot be built:" if total > 1 else "1 node cannot be built:"]
    for (op, reason), indices in list(reasons.items())[:MOST_REASONS]:
        names = ", ".join(label(nodes, index) for index in indices[:MOST_NAMES])
        if len(indices) > MOST_NAMES:
            names += f" and {len(indices) - MOST_NAMES} more"
        lines.append(f"{quoted(op)[1:-1]} {names}: {reason}")
    if len(reasons) > MOST_REASONS:
        lines.append(f"and {len(reasons) - MOST_REASONS} more reasons")
    return "\n  ".join(lines)
