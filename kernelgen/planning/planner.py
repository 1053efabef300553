"""From primitives to steps, in the order of the graph. `Planner._store` has the step for each kind of primitive."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TypeVar

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Size
from kernelgen.ir.checks import Check
from kernelgen.ir.graphs import Branch, Graph, Loop, ResultOf
from kernelgen.ir.nodes import (
    Concat,
    Contiguous,
    Dense,
    Elementwise,
    InSlices,
    KVCache,
    OwnKernel,
    Permute,
    ReadSize,
    Scatter,
    StreamState,
    cache_of,
)
from kernelgen.ir.products import Attention, Contraction, Recurrence, Scores, TiedRows
from kernelgen.ir.tensors import Tensor, TensorView, in_order
from kernelgen.ir.views import inverse, narrow, permute, reshape_unchecked, transposed
from kernelgen.passes.codes import BYTES
from kernelgen.passes.options import PassOptions
from kernelgen.planning import nests
from kernelgen.planning.attention import draft_attention, write_attention
from kernelgen.planning.bodies import write_branch, write_loop
from kernelgen.planning.caches import place_in_cache, unless_streaming
from kernelgen.planning.drafting import Draft, drafted
from kernelgen.planning.epilogues import draft_epilogue, plan_epilogue
from kernelgen.planning.groups import Groups
from kernelgen.planning.layers import Layers
from kernelgen.planning.steps import Address, Buffer, LoadSize, Step
from kernelgen.planning.storage import Storage, dense_strides, in_memory, with_room
from kernelgen.planning.writer import StepWriter

T = TypeVar("T")


class Planner:
    """Once it is made, `writer` has the graph's steps, and `storage` the places of its results."""

    def __init__(self, graph: Graph, options: PassOptions, writer: StepWriter) -> None:
        self.storage = Storage()
        self.writer = writer
        self._options = options
        has_streams = any(isinstance(x, StreamState) for x in graph.tensors)
        self._layers = Layers(self.storage, self.writer, options.winograd, has_streams)
        self._parts: dict[Tensor, Sequence[Buffer]] = {}  # the results of each branch and loop
        for x in graph.all_tensors():
            if isinstance(x, KVCache):
                self.storage.places[x.past] = with_room(x.past, x.axis)
        self._groups = Groups(graph, options.target)
        self._plan(graph)

    def _plan(self, graph: Graph) -> None:
        for statement in graph.statements:
            if isinstance(statement, Check):
                self.writer.add(statement)
            elif statement in self._groups.roots:
                self._store(statement)

    @contextmanager
    def inside(self, body: Graph, steps: list[Step]) -> Iterator[None]:
        """What a body stores is forgotten after it, since it may not have run."""
        places, outer_groups = self.storage.places, self._groups
        known = len(places)
        self._groups = Groups(body, self._options.target)
        with self.writer.inside(steps):
            self._plan(body)
            yield
        self._groups = outer_groups
        stored = [places.popitem() for _ in range(len(places) - known)]
        places.update((x, place) for x, place in stored if x.constant)

    def _store(self, x: Tensor) -> None:
        """Adds the steps that write a root to memory. Its operands are there, or else in its group."""
        if x in self.storage:
            return
        match x:
            case ReadSize(source, index, atom):
                buffer, offset = self.storage.address(source)
                self.writer.add(LoadSize(atom, Address(buffer, offset + 8 * index)))
                return
            case InSlices() | StreamState():
                return
            case Branch():
                self._parts[x] = write_branch(self, x)
                return
            case Loop():
                self._parts[x] = write_loop(self, x)
                return
            case ResultOf(whole, index):
                buffer = self._parts[whole][index]
                place = with_room(x, cache.axis, buffer) if (cache := cache_of(x)) else in_memory(buffer, x)
            case Contiguous():
                place = self._contiguous(x)
            case Concat():
                place = self._concat(x)
            case Scatter():
                place = self._scatter(x)
            case Attention():
                place = self._attention(x)
            case Recurrence():
                place = self._layers.write_recurrence(x)
            case TiedRows():
                place = self._layers.write_tied_rows(x)
            case OwnKernel():
                place = self._layers.write_call(x)
            case _:
                place = self._as_epilogue(x) or self._as_nest(x)
        self.storage.places[x] = place

    def _complete_draft(self, root: Tensor, write: Callable[[Draft], T]) -> tuple[Draft, T]:
        """Drafts a formula of the root's group. What that cannot hold becomes a root, and is stored first."""
        own = {root, *self._groups.members[root]}
        while True:
            draft, result = drafted(write, self.storage, own, self._groups.unstorable)
            if draft.missing is None:
                return draft, result
            self._split_off(draft.missing, root)

    def _split_off(self, x: Tensor, root: Tensor) -> None:
        self._groups.split_off(x, root)
        self._store(x)

    # Nests

    def _write(self, dst: Tensor, x: Tensor, root: Tensor, steps: list[Step] | None = None) -> None:
        """Adds the step that writes `x`, by the root's group, to a place. With `steps`, it is added to that body."""
        if x.count == 0:
            return
        draft, _ = self._complete_draft(root, partial(nests.draft_store, dst=dst, x=x))
        with self.writer.inside(steps) if steps is not None else nullcontext():
            nests.write_nest(self.writer, draft, self._options.target.lanes, root.node)

    def write_copy(self, dst: Tensor, x: Tensor, node: int) -> None:
        if x.count != 0:
            draft, _ = self._complete_draft(x, partial(nests.draft_store, dst=dst, x=x))
            nests.write_nest(self.writer, draft, self._options.target.lanes, node)

    def _as_nest(self, x: Tensor) -> Tensor:
        self._store_products(x, self._products_of(x))
        place = self._new_place(x, x)
        self._write(place, x, x)
        return place

    def _contiguous(self, x: Contiguous) -> Tensor:
        layout = self.storage.layout(x.source)
        if layout and layout.strides == dense_strides(x.shape):
            return in_memory(layout.address, x)
        if layout and not isinstance(x, Dense):
            turned = self.storage.layout(transposed(x.source))
            if layout.strides[-1] == 1 or (turned and turned.strides[-1] == 1):
                return x.source
        place = self.writer.allocate(x)
        self._write(place, x.source, x)
        return place

    def _concat(self, x: Concat) -> Tensor:
        """Each part is computed into its own stretch."""
        self._store_products(x, self._products_of(x))
        largest = max(x.parts, key=lambda part: (part.number is None, algebra.typical(part.count)))
        if isinstance(x, KVCache):
            place = place_in_cache(self.writer, x, x, self.storage.cache_buffers.get(x))
        else:
            place = self._new_place(x, largest)
        start: Size = 0
        for number, part in enumerate(x.parts):
            stretch = narrow(place, x.axis, start, part.shape[x.axis])
            if isinstance(x, KVCache) and number == 0:
                copy_past = unless_streaming()
                self._write(stretch, part, x, copy_past.yes)
                self.writer.add(copy_past)
            else:
                self._write(stretch, part, x)
            start += part.shape[x.axis]
        return place

    def _scatter(self, x: Scatter) -> Tensor:
        if x.in_place:
            place = self.storage.place(x.target)
        else:
            place = self.writer.allocate(x)
            self._write(place, x.target, x)
        draft, _ = self._complete_draft(x, partial(nests.draft_scatter, dst=place, x=x))
        nests.write_nest(self.writer, draft, self._options.target.lanes, x.node, serial=True)
        return place

    def _new_place(self, x: Tensor, largest_part: Tensor) -> Tensor:
        """Laid out as a user wants it. Otherwise the axis that is contiguous in what it reads stays so."""
        if x not in self._groups.layouts:
            if x.rank - x.shape.count(1) < 2:  # a vector can lie in only one way
                return self.writer.allocate(x)
            draft, index = self._complete_draft(x, partial(nests.draft_value, x=largest_part))
            last = nests.contiguous_axis(draft, index)
            return self.writer.allocate(x, x.shape, sorted(range(x.rank), key=lambda axis: axis == last))
        view = self._known_part(self._groups.layouts[x], x)
        place = self.writer.allocate(view)
        while isinstance(view, TensorView):
            if isinstance(view, Permute):
                place = permute(place, inverse(view.axes))
            else:
                place = reshape_unchecked(place, view.source.shape)
            view = view.source
        return place

    def _known_part(self, view: Tensor, x: Tensor) -> Tensor:
        """As much of a view of `x` as is known, and checked to have as many elements, by the time `x` is computed."""
        known, reads = view, _reads(x)
        is_checked_early = not (self.writer.is_in_body or reads)
        while isinstance(view, TensorView):
            fits = _reads(view) <= reads and (is_checked_early or view.count == x.count)
            if not fits or view.constant != x.constant:
                known = view.source
            view = view.source
        return known

    # Products

    def _products_of(self, root: Tensor) -> list[Contraction]:
        """Those in its group that are not yet stored, the latest first."""
        return [x for x in self._groups.members[root] if isinstance(x, Contraction) and x not in self.storage]

    def _as_epilogue(self, root: Tensor) -> Tensor | None:
        """Computes the root in the epilogue of the latest product in its group, if it can."""
        products = self._products_of(root)
        pending = (x for x in self._groups.members[root] if x not in self.storage)
        if not products or not all(isinstance(x, Elementwise | Contraction) for x in pending):
            return None
        product = products[0]
        self._store_products(root, products[1:])
        if root is not product and product.node in self._options.unfused:
            return None
        draft, drafted_epilogue = self._complete_draft(root, partial(draft_epilogue, root=root, product=product))
        if not drafted_epilogue or product in self.storage:
            return None
        epilogue = plan_epilogue(draft, drafted_epilogue, product)
        return self._layers.write_product(root, product, epilogue) if epilogue else None

    def _store_products(self, root: Tensor, products: Sequence[Contraction]) -> None:
        """Stores products that the root's step cannot compute, each as the bytes that it becomes, if it does."""
        for product in reversed(products):
            self._split_off(self._as_bytes(product, root) or product, root)

    def _as_bytes(self, product: Contraction, root: Tensor) -> Tensor | None:
        """The member of the root's group that is the product after quantising, if that depends only on constants."""
        x: Tensor = product
        while x.dtype not in BYTES:
            users = [user for user in self._groups.members[root] if any(each.base is x for each in user.operands)]
            if len(users) != 1 or not isinstance(users[0], Elementwise) or users[0] is root:
                return None
            if not all(each.base is x or each.base.constant for each in users[0].operands):
                return None
            x = users[0]
        return x

    def _attention(self, x: Attention) -> Tensor:
        unstorable = self._groups.unstorable
        inside = in_order([x.weights], lambda each: [operand for operand in each.operands if operand in unstorable])
        scores = inside[0]
        assert isinstance(scores, Scores)
        permutes = [each for each in inside if isinstance(each, Permute)]
        self._store_products(x, self._products_of(x))
        draft, parts = self._complete_draft(x, partial(draft_attention, x=x, scores=scores, permutes=permutes))
        return write_attention(self.writer, draft, parts, x, scores)


def _reads(x: Tensor) -> set[Atom]:
    sizes = [size for size in x.shape if "read" in algebra.kinds(size)]
    return {atom for size in sizes for atom in algebra.unknowns(size) if atom.op == "read"}
