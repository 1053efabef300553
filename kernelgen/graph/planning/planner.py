"""From primitives to steps, in the order in which the tensors were made."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from kernelgen.graph.codes import BYTES
from kernelgen.graph.control import Body
from kernelgen.graph.planning import bodies, nests
from kernelgen.graph.planning.attention import attend
from kernelgen.graph.planning.caches import IS_COPIED, Cache, with_room
from kernelgen.graph.planning.epilogues import epilogue
from kernelgen.graph.planning.formula import FormulaBuilder, drafted
from kernelgen.graph.planning.groups import PRODUCTS, Groups
from kernelgen.graph.planning.layers import Products
from kernelgen.graph.planning.sensitivity import sensitive
from kernelgen.graph.planning.steps import Address, Branch, Buffer, Read, Run, Step
from kernelgen.graph.planning.storage import Storage, item_bytes
from kernelgen.graph.tensors import Check, Graph, Tensor
from kernelgen.graph.views import inverse, narrow, permute, reshape_unchecked
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size


class Planner:
    def __init__(self, graph: Graph, winograd: bool, caches: Sequence[Cache], unfused: Collection[int] = ()) -> None:
        self.storage, self._groups = Storage(graph, self._compute), Groups((), ())
        self._sensitive: set[Tensor] = set()
        self._products = Products(self.storage, self.dense, lambda x: winograd and x not in self._sensitive)
        self._copies: dict[Tensor, Address] = {}
        self._caches = {cache.joined for cache in caches}
        self.storage.views |= {cache.past: with_room(self.storage, cache.past, cache.axis) for cache in caches}
        self._parts: dict[Tensor, Sequence[Buffer]] = {}
        self._unfused = unfused

    def plan(self, body: Body) -> None:
        """A check, or the reading of a size, comes before every tensor that was made after it."""
        scope = body.scope
        order = sorted((x for x in body.tensors() if x.serial > scope.first), key=lambda x: x.serial)
        self._groups = Groups(order, [*body.results, *scope.reads])
        self._sensitive |= sensitive(order)
        roots = [x for x in order if x in self._groups.roots]
        events: set[Tensor | Check] = {*roots, *scope.reads, *scope.checks.values()}
        for event in sorted(events, key=lambda event: event.serial):
            if isinstance(event, Check):
                self.storage.steps.append(event)
            elif reads := scope.reads.get(event):
                buffer, offset = self.dense(event)
                self.storage.steps += [Read(atom, Address(buffer, offset + 8 * index)) for atom, index in reads.items()]
            else:
                self.storage.stored(event)

    @contextmanager
    def _inside(self, body: Body, steps: list[Step]) -> Iterator[bodies.Write]:
        """What a body stores is forgotten after it, since it may not have run."""
        storage, known = self.storage, len(self.storage.views)
        outer = storage.steps, self._groups, self._copies
        storage.steps, self._copies = steps, dict(self._copies)
        storage.depth += 1
        self.plan(body)
        yield self._copy
        storage.depth -= 1
        storage.steps, self._groups, self._copies = outer
        for x in [x for x in list(storage.views)[known:] if not x.constant and x.op != "input"]:
            del storage.views[x]

    def dense(self, x: Tensor) -> Address:
        """The address of a tensor's elements in row-major order. It is copied if they do not lie so."""
        if not (address := self.storage.if_dense(x) or self._copies.get(x)):
            self._copy(copy := self.storage.allocate(x), x)
            address = self._copies[x] = Address(copy.base.data)
        return address

    def _copy(self, dst: Tensor, x: Tensor) -> None:
        self._assign(dst, x, x)

    def _assign(self, dst: Tensor, x: Tensor, root: Tensor) -> None:
        """Adds the step that writes `x`, by the root's group, to a view of a buffer."""
        if x.count != 0:
            nests.emit(drafted(self.storage, self._groups, root, partial(_store, dst=dst, x=x)))

    def _compute(self, x: Tensor) -> None:
        storage = self.storage
        storage.graph.node = x.node  # which the views that are made for it will name
        if x.op in PRODUCTS:
            done = self._attend(x) or self._fuse(x, x)
            assert done
        elif x.op in ("branch", "loop"):
            for operand in x.operands:
                storage.stored(operand.base) if operand.base.operands else None
            is_loop = x.op == "loop"
            plan = partial(bodies.plan_loop, write_outside=self._copy) if is_loop else bodies.plan_branch
            self._parts[x], storage.views[x] = plan(storage, x.data, self._inside), x
        elif x.op == "part":
            storage.stored(x.operands[0])
            storage.views[x] = storage.view_of(self._parts[x.operands[0]][x.data], x.shape, x.dtype)
        elif x.op == "rnn":
            self._products.recur(x)
        elif x.op == "columns":
            self._products.look_up(x)
        elif x.op == "kernel":
            self._call(x)
        elif x.op == "scatter":
            if x.operands[0] in self._caches:
                dst = storage.stored(x.operands[0])
            else:
                self._assign(dst := storage.allocate(x), x.operands[0], x)
            nests.emit(drafted(storage, self._groups, x, partial(_scatter, dst=dst, x=x)), serial=True)
            storage.views[x] = dst
        else:
            self._map(x)

    def _map(self, x: Tensor) -> None:
        members = [member for member in self._groups.members[x] if member not in self.storage.views]
        products = [member for member in members if member.op in PRODUCTS and member not in self._groups.attention]
        is_elementwise = all(member.op in ("map", *PRODUCTS) for member in members)
        for other in products[is_elementwise:]:
            self._store_as_bytes(other, members)
        if products and is_elementwise and self._fuse(x, products[0]):
            return
        parts = x.operands if x.op == "concat" else [x]
        dst, steps = (
            with_room(self.storage, x, x.data) if x in self._caches else self._place(x, parts),
            self.storage.steps,
        )
        start: Size = 0
        for part in parts:
            length: Size = part.shape[x.data] if x.op == "concat" else 0
            if x in self._caches and part is parts[0]:
                steps.append(branch := Branch(IS_COPIED))
                self.storage.steps = branch.yes
            self._assign(narrow(dst, x.data, start, length) if x.op == "concat" else dst, part, x)
            self.storage.steps, start = steps, start + length
        self.storage.views[x] = dst

    def _store_as_bytes(self, product: Tensor, members: Sequence[Tensor]) -> None:
        """A product that a group cannot hold is stored where it has been quantised, if that depends on no other."""
        chain = [product]
        while len(users := [x for x in members if chain[-1] in x.operands]) == 1 and chain[-1].dtype not in BYTES:
            if users[0].op != "map" or not all(x.base.constant or x is chain[-1] for x in users[0].operands):
                return
            chain.append(users[0])
        if chain[-1].dtype in BYTES and chain[-1] is not members[0]:
            self._groups.members[chain[-1]] = chain[::-1]
            self.storage.stored(chain[-1])

    def _call(self, x: Tensor) -> None:
        (op, sizes), arrays = x.data, list(map(self.dense, x.operands))
        self.storage.views[x] = view = self.storage.allocate(x)
        traffic = sum(each.count * item_bytes(each.dtype) for each in (x, *x.operands))
        dst, kernel = view.base.data, self.storage.kernel({"op": op})
        self.storage.add(Run(kernel, [*arrays, Address(dst), *sizes, 0], dst, op, [x.node], 0, traffic), dst)

    def _attend(self, x: Tensor) -> bool:
        weights = self._groups.attention.get(x)
        if weights is None or weights in self.storage.views or x.node in self._unfused:
            return False
        scores = next(member for member in self._groups.members[weights] if member.op == "matmul")
        return drafted(self.storage, self._groups, weights, partial(attend, result=x, scores=scores))

    def _fuse(self, root: Tensor, product: Tensor) -> bool:
        if root is not product and product.node in self._unfused:
            return False
        is_loose = product.op == "conv" and product not in self._sensitive
        write = partial(epilogue, root=root, product=product, is_loose=is_loose)
        if found := drafted(self.storage, self._groups, root, write):
            self._products.emit(root, product, found)
        return found is not None

    def _place(self, x: Tensor, parts: Sequence[Tensor]) -> Tensor:
        """As a user needs it. Otherwise the axis that is contiguous in what it reads stays so."""
        if (view := self._groups.layouts.get(x)) is not None:
            view = self._settled(view, x)
            dst = self.storage.allocate(view)
            while view is not x:
                inner = view.operands[0]
                dst = permute(dst, inverse(view.data)) if view.op == "permute" else reshape_unchecked(dst, inner.shape)
                view = inner
            return dst
        last = drafted(self.storage, self._groups, x, partial(_contiguous_axis, parts=parts))
        return self.storage.allocate(x, x.shape, sorted(range(x.rank), key=lambda axis: axis == last))

    def _settled(self, view: Tensor, x: Tensor) -> Tensor:
        """As much of a view of `x` as is known, and checked to have as many elements, by the time `x` is computed."""
        settled, reads = view, _reads(x)
        while view is not x:
            is_checked_early = not (self.storage.depth or reads)
            if view.constant != x.constant or not (
                _reads(view) <= reads and (is_checked_early or view.count == x.count)
            ):
                settled = view.operands[0]
            view = view.operands[0]
        return settled


def _reads(x: Tensor) -> set[algebra.Atom]:
    return {atom for size in x.shape for atom in algebra.unknowns(size) if atom.op == "read"}


def _store(formula: FormulaBuilder, dst: Tensor, x: Tensor) -> FormulaBuilder:
    index = formula.over(x)
    formula.loads_numbers = x.constant
    formula.store(formula.storage.element(dst, index, formula.loops), formula.value(x, index))
    formula.nodes = formula.nodes or {x.node}
    return formula


def _scatter(formula: FormulaBuilder, dst: Tensor, x: Tensor) -> FormulaBuilder:
    (_, updates, *indices), (follows, function) = x.operands, x.data
    index = formula.over(updates)
    element, value = formula.taken(dst, indices, follows, index), formula.value(updates, index)
    value = formula.apply(function, x.dtype, formula.load(element), value) if function else value
    formula.store(element, value)
    formula.nodes.add(x.node)
    return formula


def _contiguous_axis(formula: FormulaBuilder, parts: Sequence[Tensor]) -> int | None:
    """Of the largest part, in the largest array that it reads."""
    x = max(parts, key=lambda part: (part.number is None, algebra.typical(part.count)))
    index, loops = formula.over(x), formula.loops
    formula.value(x, index)
    turns = {x: algebra.typical(algebra.product(loops.extents[loop] for loop in x.axes)) for x in formula.accesses}
    strides = max(turns, key=turns.__getitem__).strides if turns else ()
    contiguous = {loop for loop, stride in enumerate(strides) if stride == 1}
    return next((axis for axis, place in enumerate(index) if formula.loops_of([place]) & contiguous), None)
