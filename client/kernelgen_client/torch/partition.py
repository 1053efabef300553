"""Cuts an ATen graph into parts, between which PyTorch runs the ops that cannot be translated.

Each op gets the earliest *stage* that its inputs allow: an odd one is a part, and an even one is PyTorch's. Views,
sizes and what depends on weights alone have no stage of their own, and are computed wherever they are needed. So no
part takes or gives a view, and results alias each other and the arguments as in eager PyTorch.
"""

import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from kernelgen_client.torch.nodes import SYMBOLIC, example, is_item, is_view
from kernelgen_client.torch.translation import refusal


class Subgraph(NamedTuple):
    """The nodes of one part, in order, with the nodes that it reads and those that others read from it."""

    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Node]

    def in_pytorch(self) -> GraphModule:
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in self.inputs}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self.outputs])
        return GraphModule({}, graph)


def ancestors(nodes: Iterable[Node], among: Collection[Node]) -> set[Node]:
    """Return these nodes, and those `among` the others that they depend on."""
    found = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += (operand for operand in node.all_input_nodes if operand in among)
    return found


class Partition:
    def __init__(self, module: GraphModule, weights: Collection[Node]) -> None:
        self._module = module
        self._order = {node: place for place, node in enumerate(module.graph.nodes)}
        self.left: dict[Node, str] = {}  # the ops that PyTorch runs, with the reasons
        self._stages: dict[Node, int] = {}
        self._floating: set[Node] = set()
        self._constant = set(weights)
        self._latest = 0  # the last stage in which PyTorch runs an op
        for node in module.graph.nodes:
            self._stages[node] = self._place(node) if node.op == "call_function" else 0

    def _place(self, node: Node) -> int:
        operands = node.all_input_nodes
        stage = max(map(self._stages.__getitem__, operands), default=0)
        if is_item(node):
            for kind in (self._floating, self._constant):
                if operands[0] in kind:
                    kind.add(node)
            return stage
        is_number = isinstance(example(node), (*SYMBOLIC, int, float))
        if reason := refusal(node):
            if not is_view(node) and example(node) is not None and not (is_number and self._has_no_tensors(node)):
                self.left[node] = reason
            self._latest = max(self._latest, stage + stage % 2)  # in order, for the sake of random numbers
            return self._latest
        is_constant = all(x in self._constant or isinstance(example(x), SYMBOLIC) for x in operands)
        if is_constant:
            self._constant.add(node)
        if is_constant or is_number or is_view(node):
            self._floating.add(node)
            return stage
        return stage if stage % 2 else stage + 1

    @staticmethod
    def _has_no_tensors(node: Node) -> bool:
        return "sym_" in str(node.target) or not any(isinstance(example(x), Tensor) for x in node.all_input_nodes)

    def _sorted(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._order.__getitem__)

    def joined(self, part: Callable[[Subgraph], Callable[..., Any]]) -> GraphModule:
        """Return a graph in which each odd stage is one call, of the function that `part` makes for it."""
        graph = Graph()
        copies: dict[Node, Node] = {}
        stages: dict[int, list[Node]] = {}
        *nodes, output = self._module.graph.nodes
        for node in (x for x in nodes if x not in self._floating):
            stages.setdefault(self._stages[node], []).append(node)
        stages[2 * len(nodes) + 2] = [output]
        members = {stage: ancestors(own, self._floating) for stage, own in stages.items()}
        taken = {
            stage: {operand for node in each for operand in node.all_input_nodes} - each
            for stage, each in members.items()
        }
        passed = set[Node]().union(*taken.values())
        for stage in sorted(stages):
            if stage % 2 == 0:
                for node in self._sorted(members[stage] - copies.keys()):
                    copies[node] = graph.node_copy(node, copies.__getitem__)
                    is_work = isinstance(example(node), Tensor) and not is_view(node) and not is_item(node)
                    if node in self._floating and is_work:
                        self.left[node] = "it needs no input, and no kernel needs it"
            elif outputs := [node for node in stages[stage] if node in passed]:
                subgraph = Subgraph(self._sorted(taken[stage]), self._sorted(members[stage]), outputs)
                call = graph.call_function(part(subgraph), tuple(copies[node] for node in subgraph.inputs))
                copies |= {node: graph.call_function(operator.getitem, (call, i)) for i, node in enumerate(outputs)}
        return GraphModule(self._module, graph)
