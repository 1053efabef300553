"""Branches and loops as steps. Their results and their state lie in buffers that grow during the call."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

from kernelgen.graph.control import Body, Branching, Looping
from kernelgen.graph.planning.steps import Assign, Branch, Buffer, Grow, Repeat, Step, Swap
from kernelgen.graph.planning.storage import Storage, item_bytes
from kernelgen.graph.tensors import Tensor
from kernelgen.graph.views import narrow, pick
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Shape

Write = Callable[[Tensor, Tensor], None]  # to a view of a buffer, a tensor
Inside = Callable[[Body, list[Step]], AbstractContextManager[Write]]  # plans a body, and adds all steps to that list


def _own_buffers(count: int) -> list[Buffer]:
    return [Buffer("growing", 0, "own") for _ in range(count)]


def _put(storage: Storage, write: Write, buffer: Buffer, x: Tensor) -> None:
    storage.steps.append(Grow(buffer, x.count * item_bytes(x.dtype)))
    write(storage.view_of(buffer, x.shape, x.dtype), x)


def _assign(variables: Sequence[Atom], pairs: Iterable[tuple[Shape, Shape]]) -> Assign:
    """Each variable in a first shape gets the size beside it in the second."""
    sizes = {algebra.as_atom(a): b for general, own in pairs for a, b in zip(general, own, strict=True)}
    return Assign(variables, [sizes.get(atom, 0) for atom in variables])


def plan_branch(storage: Storage, data: Branching, inside: Inside) -> list[Buffer]:
    buffers, step = _own_buffers(len(data.shapes)), Branch(data.condition)
    for body, steps in zip(data.bodies, (step.yes, step.no), strict=True):
        with inside(body, steps) as write:
            for buffer, x in zip(buffers, body.results, strict=True):
                _put(storage, write, buffer, x)
            steps.append(_assign(data.variables, zip(data.shapes, (x.shape for x in body.results), strict=True)))
    storage.steps.append(step)
    return buffers


def plan_loop(storage: Storage, data: Looping, inside: Inside, write_outside: Write) -> list[Buffer]:
    carried, turn = len(data.initial), data.counter.size
    state, following, stacks = _own_buffers(carried), _own_buffers(carried), _own_buffers(len(data.stacked))
    for buffer, parameter, x in zip(state, data.parameters, data.initial, strict=True):
        _put(storage, write_outside, buffer, x)
        storage.views[parameter] = storage.view_of(buffer, parameter.shape, x.dtype)
    shapes, step = [x.shape for x in data.parameters], Repeat(data.running.size)
    storage.steps += [Grow(buffer, 0) for buffer in stacks]
    storage.steps.append(_assign(data.variables, zip(shapes, (x.shape for x in data.initial), strict=True)))
    storage.steps.append(Assign([data.counter, data.running], [0, data.first]))
    storage.steps += [Assign([length], [0]) for length in data.lengths.values()]
    with inside(data.body, step.body) as write:
        for buffer, x in zip(following, data.body.results, strict=False):
            _put(storage, write, buffer, x)
        pairs, longer = list(zip(shapes, (x.shape for x in data.body.results), strict=False)), []
        for place, (buffer, x) in enumerate(zip(stacks, data.body.results[carried:], strict=True)):
            size = x.count * item_bytes(x.dtype)
            if length := data.lengths.get(place):
                kept = length.size * item_bytes(x.dtype)
                step.body.append(Grow(buffer, kept + size, kept))
                write(narrow(storage.view_of(buffer, (length.size + x.count,), x.dtype), 0, length.size, x.count), x)
                longer.append((length, length.size + x.count))
            else:
                step.body.append(Grow(buffer, (turn + 1) * size, turn * size))
                write(pick(storage.view_of(buffer, (turn + 1, *x.shape), x.dtype), 0, turn), x)
                pairs.append((data.stacked[place], x.shape))
        sizes = _assign(data.variables, pairs)
        following_values = dict(zip(sizes.atoms, sizes.values, strict=True)) | dict(longer)
        following_values |= {data.counter: turn + 1, data.running: data.again}
        step.body += [Swap(*pair) for pair in zip(state, following, strict=True)]
        step.body.append(Assign(list(following_values), list(following_values.values())))
    storage.steps.append(step)
    return [*state, *stacks]
