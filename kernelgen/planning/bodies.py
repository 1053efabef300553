"""The steps for branches and loops. Their results and their state lie in buffers that grow during the call."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Shape, Size
from kernelgen.ir.graphs import Branch, Graph, Loop
from kernelgen.ir.nodes import cache_of
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import narrow, pick
from kernelgen.planning.caches import place_in_cache
from kernelgen.planning.steps import Assign, Buffer, Choose, Grow, Repeat, Step, Swap
from kernelgen.planning.storage import Storage, bytes_of, in_memory, item_bytes
from kernelgen.planning.writer import StepWriter


class BodyPlanner(Protocol):
    storage: Storage
    writer: StepWriter

    def inside(self, body: Graph, steps: list[Step]) -> AbstractContextManager[None]:
        """Plans a body into that list. Further steps go there too, until the context ends."""

    def write_copy(self, dst: Tensor, x: Tensor, node: int) -> None:
        """Adds the step that copies a tensor to a place, for that node."""


def _carried(count: int) -> list[Buffer]:
    return [Buffer("carried", 0) for _ in range(count)]


def _put(planner: BodyPlanner, buffers: Sequence[Buffer], tensors: Sequence[Tensor], node: int) -> None:
    for buffer, x in zip(buffers, tensors, strict=True):
        planner.writer.add(Grow(buffer, bytes_of(x)))
        planner.write_copy(in_memory(buffer, x), x, node)


def _values(variables: Sequence[Atom], shapes: Iterable[Shape], tensors: Iterable[Tensor]) -> dict[Atom, Size]:
    """Each variable in a shape gets the size that the tensor beside it has there. Any other gets 0."""
    sizes = {
        algebra.as_atom(general): own
        for shape, x in zip(shapes, tensors, strict=True)
        for general, own in zip(shape, x.shape, strict=True)
    }
    return {atom: sizes.get(atom, 0) for atom in variables}


def write_branch(planner: BodyPlanner, branch: Branch) -> list[Buffer]:
    """Gives the buffers of the results. A merged decoder's first side appends to a cache where it lies."""
    buffers = _carried(len(branch.shapes))
    caches = [None if x in branch.yes.captured else cache_of(x) for x in branch.yes.results]
    planner.storage.cache_buffers |= {cache: buffer for cache, buffer in zip(caches, buffers, strict=True) if cache}
    step = Choose(branch.condition)
    for body, steps in ((branch.yes, step.yes), (branch.no, step.no)):
        with planner.inside(body, steps):
            for buffer, x, cache in zip(buffers, body.results, caches, strict=True):
                if not cache:
                    _put(planner, [buffer], [x], branch.node)
                elif body is branch.no:
                    planner.write_copy(place_in_cache(planner.writer, x, cache, buffer), x, branch.node)
            planner.writer.add(Assign(_values(branch.variables, branch.shapes, body.results)))
    planner.writer.add(step)
    return buffers


def write_loop(planner: BodyPlanner, loop: Loop) -> list[Buffer]:
    """Gives the buffers of the results."""
    writer, carried, turn = planner.writer, len(loop.initial), loop.counter.size
    state = _carried(carried)
    next_state = _carried(carried)
    stacks = _carried(len(loop.stacked))
    shapes = [x.shape for x in loop.body.inputs]
    _put(planner, state, loop.initial, loop.node)
    for buffer, parameter in zip(state, loop.body.inputs, strict=True):
        planner.storage.places[parameter] = in_memory(buffer, parameter)
    for buffer in stacks:
        writer.add(Grow(buffer, 0))
    writer.add(Assign(_values(loop.variables, shapes, loop.initial)))
    writer.add(Assign({loop.counter: 0, loop.running: loop.first} | dict.fromkeys(filter(None, loop.lengths), 0)))
    step = Repeat(loop.running.size)
    with planner.inside(loop.body, step.body):
        tensors = list(loop.body.results[:carried])
        _put(planner, next_state, tensors, loop.node)
        values: dict[Atom, Size] = {loop.counter: turn + 1, loop.running: loop.again}
        for buffer, x, share, length in zip(
            stacks, loop.body.results[carried:], loop.stacked, loop.lengths, strict=True
        ):
            if length:
                values[length] = length.size + x.count
                kept = length.size * item_bytes(x.dtype)
                writer.add(Grow(buffer, kept + bytes_of(x), kept))
                end = narrow(in_memory(buffer, x, (values[length],)), 0, length.size, x.count)
                planner.write_copy(end, x, loop.node)
            else:
                writer.add(Grow(buffer, (turn + 1) * bytes_of(x), turn * bytes_of(x)))
                planner.write_copy(pick(in_memory(buffer, x, (turn + 1, *x.shape)), 0, turn), x, loop.node)
                shapes.append(share)
                tensors.append(x)
        for pair in zip(state, next_state, strict=True):
            writer.add(Swap(*pair))
        writer.add(Assign(_values(loop.variables, shapes, tensors) | values))
    writer.add(step)
    return [*state, *stacks]
