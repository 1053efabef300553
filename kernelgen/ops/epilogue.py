"""What happens to a result on its way to dst, as a graph of elementwise functions.

The graph's leaves are the op's result, numbers, and arguments. `post_ops` is one way to write such a graph: a chain.
A `Fetcher` finds the arguments' elements, for every op and on the GPU too.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from kernelgen.config import Binary, Operand, PostOp, Sum
from kernelgen.config.steps import CONVERSIONS, Fused
from kernelgen.hardware.dtypes import DTYPES, F32, S32, DType
from kernelgen.lang import Function, Int, Value, View, known, narrow, widen
from kernelgen.maths import functions


@dataclass(frozen=True)
class Result:
    """The op's own value: a sum of products, in f32 or s32."""


@dataclass(frozen=True)
class Read:
    """An argument's element."""

    name: str
    broadcast: str  # it has one element for each: tensor, row, channel (a column), or full


@dataclass(frozen=True, eq=False)
class Apply:
    """One of `kernelgen.maths.functions` with its alpha and beta, or `add_exactly`."""

    function: str
    operands: tuple["Node", ...]
    alpha: float = 0
    beta: float = 0
    dtype: str | None = None  # of a formula's term. Without one, the operands are widened to f32 first


Node = Result | Read | Apply | float
Load = Callable[[View], Value]  # from a view, the elements that go with the lanes of a result
Known = Mapping[Node, Value]
RESULT, DST = Result(), Read("dst", "full")


def apply(function: str, *operands: Node) -> Apply:
    return Apply(function, operands)


def _compute(f: Function, node: Apply, operands: list[Value]) -> Value:
    if node.dtype:
        if node.function in ("number", "widen"):
            return widen(operands[0]) if operands else f.const(node.alpha, functions.working_type(node.dtype))
        if node.function in CONVERSIONS:
            return functions.convert(node.function, operands[0], "", node.dtype)
        return functions.compute(node.function, operands, node.alpha, node.beta)
    if node.function == "add_exactly" and all(x.dtype == S32 for x in operands):
        return operands[0] + operands[1]
    return functions.compute(node.function.removesuffix("_exactly"), list(map(widen, operands)), node.alpha, node.beta)


@dataclass(frozen=True)
class Epilogue:
    root: Node = RESULT
    dtype: DType = F32  # of dst

    @cached_property
    def nodes(self) -> list[Node]:
        """Each once, after its operands."""
        order: dict[Node, None] = {}

        def visit(node: Node) -> None:
            if node not in order:
                for operand in node.operands if isinstance(node, Apply) else ():
                    visit(operand)
                order[node] = None

        visit(self.root)
        return list(order)

    @property
    def reads(self) -> list[Read]:
        return [node for node in self.nodes if isinstance(node, Read)]

    def downstream(self, leaves: Iterable[Node]) -> set[Node]:
        """These leaves, and the nodes that depend on them."""
        found = set(leaves)
        found.update(node for node in self.nodes if isinstance(node, Apply) and found.intersection(node.operands))
        return found

    def stored(self, x: Value) -> Value:
        """The root's value as elements of dst."""
        return x if x.dtype == self.dtype else narrow(widen(x), self.dtype)

    @property
    def cost(self) -> int:
        """About how many instructions a vector takes, with its store."""
        store = 1 if self.dtype == F32 else 4 if self.dtype.is_integer or self.dtype.bits == 16 else 16
        each_time = self.downstream([RESULT, *(read for read in self.reads if read.broadcast == "full")])
        return store + sum(functions.cost(node.function) for node in each_time if isinstance(node, Apply))


@dataclass(frozen=True)
class Fetcher:
    """Where the epilogue's arguments and dst lie. Each view has the axes row and column, and 0 broadcasts."""

    epilogue: Epilogue
    views: Mapping[Read, View]

    @classmethod
    def of(
        cls, epilogue: Epilogue, vector: Callable[[str], View], matrix: Callable[[str], View], column: Int = 0
    ) -> "Fetcher":
        """From `column` on. `matrix` gives an argument of dst's shape from there, and `vector` any other one whole."""

        def view(read: Read) -> View:
            if read.broadcast == "full":
                return matrix(read.name)
            strides = int(read.broadcast == "row"), int(read.broadcast == "channel")
            return replace(vector(read.name), strides=strides).at(0, column)

        return cls(epilogue, {read: view(read) for read in (DST, *epilogue.reads)})

    def at(self, row: Int, column: Int = 0) -> "Fetcher":
        return replace(self, views={read: view.at(row, column) for read, view in self.views.items()})

    @property
    def T(self) -> "Fetcher":
        return replace(self, views={read: view.T for read, view in self.views.items()})

    @property
    def dst(self) -> View:
        return self.views[DST]

    def for_all_rows(self, load: Load) -> Known:
        """The nodes that have the same value in every row."""
        by_row = [read for read in self.epilogue.reads if not known(self.views[read].strides[0], 0)]
        varying = self.epilogue.downstream([RESULT, *by_row])
        return self._evaluate([node for node in self.epilogue.nodes if node not in varying], load, {})

    def finish(self, result: Value, load: Load, shared: Known | None = None) -> Value:
        """The root's value for a result at the views' origin."""
        values = self._evaluate(self.epilogue.nodes, load, {**(shared or {}), RESULT: result})
        return values[self.epilogue.root].splat(result.lanes)

    def _evaluate(self, nodes: Iterable[Node], load: Load, values: dict[Node, Value]) -> Known:
        for node in (node for node in nodes if node not in values):
            if isinstance(node, Apply):
                values[node] = _compute(self.dst.pointer.f, node, [values[operand] for operand in node.operands])
            elif isinstance(node, Read):
                view = self.views[node]
                values[node] = view.get() if all(known(stride, 0) for stride in view.strides) else load(view)
            elif not isinstance(node, Result):
                values[node] = self.dst.pointer.f.const(node, F32)
        return values


# From a config's fields to a graph


def scale_of(name: str, operand: Operand) -> list[Node]:
    """An input's scale, unless it has none or the scale changes along the sum."""
    return [Read(f"{name}_scale", operand.scale)] if operand.scale and operand.scale != "group" else []


def add(x: Node, term: Node, dst: Operand) -> Node:
    """Two s32 on their way to an s32 dst are added as integers."""
    return apply("add_exactly" if dst.dtype == "s32" else "add", x, term)


def chain(x: Node, post_ops: Iterable[PostOp]) -> Node:
    for op in post_ops:
        if isinstance(op, Sum):
            x = apply("fma", apply("sub", DST, op.zero_point) if op.zero_point else DST, op.scale, x)
        elif isinstance(op, Binary):
            x = apply(op.op, x, Read(op.arg, op.broadcast))
        else:
            x = Apply(op.op, (x,), op.alpha or 0, op.beta or 0)
    return x


def stepwise(x: Node, scales: Iterable[Node], bias: str | None, post_ops: Iterable[PostOp], dst: Operand) -> Epilogue:
    """post_ops(x × scales + bias) / dst_scale + dst_zero_point, rounded at each step of that formula."""
    for scale in scales:
        x = apply("mul", x, scale)
    x = chain(apply("add", x, Read("bias", "channel")) if bias else x, post_ops)
    if dst.scale:
        x = apply("div", x, Read("dst_scale", dst.scale))
    if dst.zero_point:
        x = add(x, Read("dst_zero_point", dst.zero_point), dst)
    return Epilogue(x, DTYPES[dst.dtype])


def folded(x: Node, scales: Iterable[Node], bias: str | None, post_ops: Iterable[PostOp], dst: Operand) -> Epilogue:
    """The same in two multiply-adds around the post-ops, for sums so short that a division would take longer."""

    def affine(x: Node, factors: list[Node], term: Node | None) -> Node:
        factor = apply("mul", *factors) if len(factors) > 1 else factors[0]
        return apply("mul", x, factor) if term is None else apply("fma", x, factor, term)

    if factors := list(scales):
        x, bias = affine(x, factors, Read("bias", "channel") if bias else None), None
    if not dst.scale:
        return stepwise(x, [], bias, post_ops, dst)
    x = stepwise(x, [], bias, post_ops, Operand()).root
    zero_point = Read("dst_zero_point", dst.zero_point) if dst.zero_point else None
    return Epilogue(affine(x, [apply("div", 1.0, Read("dst_scale", dst.scale))], zero_point), DTYPES[dst.dtype])


def of_formula(config: Fused, post_ops: Iterable[PostOp], dst: Operand) -> Epilogue:
    """The epilogue that the graph compiler has written out."""
    broadcasts = {op.arg: op.broadcast for op in post_ops if isinstance(op, Binary)}
    nodes: list[Node] = []
    for term in config.formula:
        operands = tuple(nodes[i] for i in term.operands)
        if term.op == "cast" and config.formula[term.operands[0]].op == "result":
            operands = (RESULT,)  # in whichever type the kernel holds it
        if term.op == "load":
            read = Read(term.text, broadcasts[term.text])
            nodes.append(Apply("widen", (read,), dtype="f32") if term.dtype in ("f16", "bf16") else read)
        elif term.op == "result":  # a kernel may hold integer sums in f32
            nodes.append(Apply("cast", (RESULT,), dtype="s32") if term.dtype == "s32" else RESULT)
        elif term.op == "number":
            nodes.append(Apply("number", (), float(term.text), dtype=term.dtype))
        else:
            nodes.append(Apply(term.op, operands, term.alpha, term.beta, term.dtype))
    last = nodes[-1]  # a store saturates by itself
    return Epilogue(
        last.operands[0] if isinstance(last, Apply) and last.function == "saturate" else last, DTYPES[dst.dtype]
    )
