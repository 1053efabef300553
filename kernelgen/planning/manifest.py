"""From a planner's steps to the finished plan: lays out memory, assembles the table, and describes both."""

import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kernelgen.config.graph import GraphConfig
from kernelgen.graph.numbering import NodeNumbering
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Size
from kernelgen.ir.checks import Check
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Input, InSlices, RetypedPast, cache_of
from kernelgen.ir.tensors import Tensor
from kernelgen.planning import loading
from kernelgen.planning.assembler import Assembler
from kernelgen.planning.caches import described_state
from kernelgen.planning.growing import growing_buffers
from kernelgen.planning.joining import meeting_order
from kernelgen.planning.memory import Slot, assign_slots, lifetimes
from kernelgen.planning.sparing import Slices, only_for_wanted_outputs
from kernelgen.planning.steps import Address, Buffer, Grow, RunKernel, Step, bodies_of, buffers_of, nested
from kernelgen.planning.storage import CAPACITY, Storage, buffer_of, bytes_of
from kernelgen.planning.writer import StepWriter
from kernelgen.runtime.instructions import HOST


def assembled(graph: Graph, config: GraphConfig, storage: Storage, writer: StepWriter) -> dict[str, Any]:
    code = Assembler()
    numbering = NodeNumbering(config.nodes)
    capacity = code.variables[CAPACITY] = code.new()
    caches = [index for index, x in enumerate(graph.results) if cache_of(x)]
    results = [Address(buffer_of(storage.place(x))) if cache_of(x) else storage.address(x) for x in graph.results]
    given = [_give(code, x, address) for x, address in zip(graph.results, results, strict=True)]
    slices = _slices(graph, given)
    seen_by_caller = {slices.batch: slices.whole.size} if slices else {}
    inputs = [_input(code, storage, x, seen_by_caller) for x in graph.inputs]
    steps = []
    for step in writer.steps:
        if isinstance(step, Check) and slices:
            step = slices.of_whole(step)
        if isinstance(step, Check) and _is_on_inputs_alone(step):
            code.check("sizes", step)  # ahead of everything that is computed from those sizes
        else:
            steps.append(step)
    if slices:
        code.begin_sizes(slices.batch, slices.size)
    lasting = dict.fromkeys(address.buffer for address in results)
    used_by_calls = [*(x for step in steps for x in buffers_of(step)), *lasting]
    load_steps, large_fetches = loading.ordered(writer.load_steps, used_by_calls)
    memory = _lay_out(code, load_steps, steps, lasting)
    if large_fetches:
        memory["load_is_empty_at"] = large_fetches
    code.assemble("load", load_steps)
    call = only_for_wanted_outputs(steps, [address.buffer for address in results], caches)
    if slices:
        code.offsets = {buffer: slices.offset(buffer) for buffer in code.places if buffer.kind in ("input", "output")}
        call = slices.around(call)
        memory["workspace"] = code.of_first_slice(memory["workspace"])
    code.meeting_order = meeting_order(steps)
    code.assemble("run", call)
    code.offsets = {}
    memory["growing"] = growing_buffers(steps, code.places)
    remarks = {(numbering.outermost[node], field, text) for node, field, text in graph.builder.remarks if node >= 0}
    outputs = [
        _described(code, name, x, seen_by_caller) | {"given": is_given, "address": code.address(address)}
        for name, x, address, is_given in zip(config.outputs, graph.results, results, given, strict=True)
    ]
    model = {
        "inputs": inputs,
        "outputs": outputs,
        "weights": code.weights,
        "memory": memory,
        "checks": [check | {"node": numbering.outermost[check["node"]]} for check in code.checks],
        "remarks": [{"node": node, "field": field, "text": text} for node, field, text in sorted(remarks)],
        "steps": [
            _step(code, run, early) | _credits(run, numbering)
            for run, early in zip(code.runs, code.data_dependent_work, strict=True)
        ],
        "growing": code.growing,
        "host": list(HOST),
        "arena": code.arena,
        "capacity": capacity,
        **described_state(graph, code.size),
    }
    words, model["sections"] = code.table()
    model["registers"] = code.registers
    return {
        "kernels": [json.loads(text) for text, _ in writer.kernels],
        "at_load": sorted({step.kernel for step in load_steps if isinstance(step, RunKernel)}),
        "walker": {"op": "walker", "joins": True} if code.meeting_order else {"op": "walker"},
        "words": words,
        "relocations": code.relocations,
        "data": code.data.hex(),
        "model": model,
    }


def _slices(graph: Graph, given: Sequence[bool]) -> Slices | None:
    """Each slice writes its part of an output into the caller's array, so the caller must give that."""
    mark = next((x for x in graph.tensors if isinstance(x, InSlices)), None)
    if not mark:
        return None
    copied = [x for x, is_given in zip(graph.results, given, strict=True) if not is_given]
    copied = [x for x in copied if mark.batch in algebra.unknowns(x.count)]
    remark = "give an input or another output as an output, so a large batch is not taken in slices"
    graph.builder.remarks += [(x.node, "sizes", remark) for x in copied]
    return None if copied else Slices(mark)


def _is_on_inputs_alone(check: Check) -> bool:
    sizes = [part for part in (check.size, *check.message) if not isinstance(part, str)]
    return not check.waits and not any("read" in algebra.kinds(size) for size in sizes)


def _input(code: Assembler, storage: Storage, x: Tensor, seen_by_caller: Mapping[Atom, Size]) -> dict[str, Any]:
    """The caller writes the address, and each size that is not fixed, to its register."""
    assert isinstance(x, Input)
    for size in x.shape:
        if atom := algebra.as_atom(algebra.substitute(size, seen_by_caller)):
            code.variables.setdefault(atom, code.new())
    address = code.new()
    code.places[buffer_of(storage.place(x))] = address, None
    described = _described(code, x.name, x, seen_by_caller) | {"address": address}
    if isinstance(x, RetypedPast):
        described["own"] = {"dtype": x.own_dtype, "size": x.head_size}
    return described


def _described(code: Assembler, name: str, x: Tensor, seen_by_caller: Mapping[Atom, Size]) -> dict[str, Any]:
    def free(size: Size) -> dict[str, Any]:
        described = {"register": code.size(size), "name": algebra.spell(size), "typical": algebra.typical(size)}
        return described | {"bounds": list(algebra.bounds(size))} if isinstance(x, Input) else described

    shape = [size if isinstance(size, int) else free(algebra.substitute(size, seen_by_caller)) for size in x.shape]
    return {"name": name, "dtype": x.dtype, "shape": shape}


def _give(code: Assembler, x: Tensor, address: Address) -> bool:
    """Whether the caller gives the memory for an output. Otherwise it copies the output after the call."""
    buffer, offset = address
    is_known_early = not any("read" in algebra.kinds(size) for size in x.shape)
    is_whole_buffer = buffer.kind == "work" and offset == 0 and buffer.size == bytes_of(x)
    is_given = buffer.kind == "output" and cache_of(x) is not None
    is_given = is_given or (is_known_early and is_whole_buffer)
    if is_given:
        buffer.kind = "output"
        code.places[buffer] = code.new(), None
    return is_given


def _lay_out(code: Assembler, load_steps: list[Step], steps: list[Step], lasting: Collection[Buffer]) -> dict[str, Any]:
    """The registers with the bytes of the weights' arena and of the workspaces, and the plan of the call's."""
    spans = lifetimes(steps, lasting)
    kept = {buffer: Slot({buffer.size: None}) for buffer in [*spans, *lasting] if buffer.kind == "constant"}
    passing = {x: span for x, span in lifetimes(load_steps).items() if x.kind == "constant" and x not in kept}
    slots = assign_slots(steps, {buffer: span for buffer, span in spans.items() if buffer.kind == "work"})
    _share_growing(code, steps, lasting)
    numbers = {slot: number for number, slot in enumerate(dict.fromkeys(slots.values()))}
    runs_before = [0, *itertools.accumulate(sum(isinstance(x, RunKernel) for x in nested(step)) for step in steps)]

    def runs_of(first: int, last: int) -> tuple[int, int]:
        """A step that calls no kernel, such as the reading of a size, counts with the call before it."""
        through_last = runs_before[min(last + 1, len(steps))]
        return runs_before[first], max(through_last - 1, runs_before[first])

    return {
        "arena": code.lay_out(kept, "arena", "start"),
        "load": code.lay_out(assign_slots(load_steps, passing), "workspace", "start"),
        "workspace": code.lay_out(slots, "workspace", "sizes"),
        "buffers": [  # each one's slot, its first and last step, and its typical bytes
            [numbers[slot], *runs_of(*spans[buffer]), algebra.typical(buffer.size)] for buffer, slot in slots.items()
        ],
    }


def _share_growing(code: Assembler, steps: list[Step], lasting: Collection[Buffer] = ()) -> None:
    own = {step.buffer for step in steps if isinstance(step, Grow) and step.buffer.kind == "growing"}
    code.share(assign_slots(steps, {x: span for x, span in lifetimes(steps, lasting).items() if x in own}))
    for step in steps:
        for body in bodies_of(step):
            _share_growing(code, body)


def _step(code: Assembler, run: RunKernel, assembled_sizes: Mapping[Size, int]) -> dict[str, Any]:
    """The work of each of its turns is in registers when that turn ends."""
    work = {"flops": run.flops, "bytes": run.traffic}
    known = {name: assembled_sizes.get(size) or code.size(size) for name, size in work.items() if size is not None}
    return {"kind": run.kind, "kernel": run.kernel, **known}


def _credits(run: RunKernel, numbering: NodeNumbering) -> dict[str, Any]:
    """The config's own `nodes` that the step serves, and the paths of the `inner` ones in their bodies.

    No node makes an input or a weight, so a step that only copies one to an output has none.
    """
    numbers = [node for node in run.nodes if node >= 0]
    credits: dict[str, Any] = {"nodes": sorted({numbering.outermost[node] for node in numbers})}
    if inner := [list(numbering.paths[node]) for node in numbers if numbering.outermost[node] != node]:
        credits["inner"] = inner
    return credits
