"""How a pass makes one graph from another. Tensors that do not change are shared between the two."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from kernelgen.ir.algebra import Polynomial, Size
from kernelgen.ir.checks import Check
from kernelgen.ir.folding import from_sizes, is_symbolic, sizes_of
from kernelgen.ir.graphs import Control, Graph, Statement
from kernelgen.ir.tensors import Tensor, TensorView, mapped
from kernelgen.ir.views import viewed

# It gets a tensor whose operands are rewritten already. It gives a tensor of the same shape and type to stand for
# that, or None to keep it. What a rule makes is not passed to it again.
Rule = Callable[[Any], Tensor | None]


def rewrite(graph: Graph, rules: Mapping[type[Tensor], Rule]) -> Graph:
    """Applies each rule to every tensor that its primitive or pattern matches, in order and inside bodies too."""
    tensors = list(graph.all_tensors())
    return rewrite_chosen(graph, {x: rule for kind, rule in rules.items() for x in tensors if isinstance(x, kind)})


def rewrite_chosen(graph: Graph, rules: Mapping[Tensor, Rule]) -> Graph:
    """Applies to each of these tensors a rule of its own, which an analysis of the whole graph has chosen."""
    return Rewriter(rules).graph(graph) if rules else graph


def with_results(graph: Graph, change: Callable[[Tensor], Tensor]) -> Graph:
    """Changes each result, and none of its other uses."""
    builder = graph.builder
    statements: list[Statement] = []
    results = []
    with builder.scope(statements):
        for statement in graph.statements:
            if isinstance(statement, Check):
                builder.add_check(statement)
            else:
                builder.keep(statement)
        for x in graph.results:
            builder.node = x.node
            results.append(change(x))
    builder.node = -1
    return Graph(builder, graph.inputs, statements, results)


def with_sizes(graph: Graph, change: Callable[[Size], Size]) -> Graph:
    """Changes every size. Views and checks that are then trivial disappear."""
    return Rewriter(change_size=change).graph(graph)


class Rewriter:
    """For a pass whose rules need tensors from further up than their own operands."""

    def __init__(
        self, rules: Mapping[Tensor, Rule] | None = None, change_size: Callable[[Size], Size] | None = None
    ) -> None:
        self.rules = dict(rules or {})
        self._change_size = change_size
        self._new: dict[Tensor, Tensor] = {}  # for each tensor that has changed
        self._superseded: set[Tensor] = set()  # replaced tensors that a graph would keep for their effect

    def graph(self, old: Graph) -> Graph:
        builder = old.builder
        statements: list[Statement] = []
        holder = builder.node  # of a body, which is rebuilt next
        with builder.scope(statements):
            for statement in old.statements:
                builder.node = statement.node
                if isinstance(statement, Check):
                    if check := self._check(statement):
                        builder.add_check(check)
                else:
                    self._visit(statement)
        builder.node = holder
        inputs, results = self._translated(old.inputs), self._translated(old.results)
        new = Graph(builder, inputs, [x for x in statements if x not in self._superseded], results)
        return old if (new.statements, new.results) == (old.statements, old.results) else new

    def new(self, old: Tensor) -> Tensor:
        """What stands for a tensor that has been visited."""
        return self._new.get(old, old)

    def _check(self, check: Check) -> Check | None:
        if not self._change_size:
            return check
        check = dataclasses.replace(check, size=self._translated(check.size), message=self._translated(check.message))
        return None if check.always_holds else check

    def _visit(self, old: Tensor) -> None:
        may_change = self._change_size or isinstance(old, Control) or not self._new.keys().isdisjoint(old.operands)
        new = self._rebuilt(old) if may_change else old.builder.keep(old)
        if old in self.rules and type(new) is type(old):
            replacement = self.rules[old](new) or new
            if replacement is not new and new.has_effect:
                self._superseded.add(new)
            new = replacement
        if new is old:
            self._new.pop(old, None)  # a constant may have changed in another body
        else:
            self._new[old] = new

    def _rebuilt(self, old: Tensor) -> Tensor:
        """The same primitive of the new operands."""
        builder, shape = old.builder, old.shape
        if self._change_size:
            if old.value is not None and is_symbolic(old.value):
                sizes = [self._translated(size) for size in sizes_of(old.value)]
                return builder.literal(from_sizes(sizes, old.value.shape, old.dtype), old.dtype)
            shape = self._translated(shape)
        fields = self._translated(old.field_values)
        if fields == old.field_values and shape == old.shape:
            return builder.keep(old)
        new = type(old)(*fields, shape=shape, dtype=old.dtype, value=old.value)
        if isinstance(new, TensorView):
            may_simplify = self._change_size or isinstance(new.source, TensorView) or new.source.value is not None
            if may_simplify:
                return viewed(new, new.source)
        return builder.add(new)

    def _translated(self, value: Any) -> Any:
        """A field's value in the new graph."""
        return mapped(value, self._translated_part)

    def _translated_part(self, part: Any) -> Any:
        if isinstance(part, Tensor):
            return self._new.get(part, part)
        if isinstance(part, Graph):
            return self.graph(part)
        return self._change_size(part) if self._change_size and isinstance(part, Polynomial) else part
