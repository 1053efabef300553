"""From a graph of primitives to a plan: the configs of its kernels, and the table that calls them.

`groups` decides what is fused, and `planner` walks the result. A group becomes a `formula` over `indexing`'s loops, and
that one of the `nests`, one of the `epilogues` of the `layers`, or `attention`. `storage` knows where each tensor
lies, `memory` shares buffers by lifetime, and `assembler` writes the table.
"""

import itertools
import json
from collections.abc import Collection
from typing import Any

from kernelgen.config import Graph as GraphConfig
from kernelgen.config.errors import Unsupported
from kernelgen.graph.control import Body
from kernelgen.graph.lowering import Lowered, lower
from kernelgen.graph.planning.assembler import Assembler
from kernelgen.graph.planning.caches import CAPACITY, find_caches
from kernelgen.graph.planning.memory import Slot, assign_slots, lifetimes
from kernelgen.graph.planning.planner import Planner
from kernelgen.graph.planning.steps import Address, Branch, Buffer, Fetch, Grow, Repeat, Run, Step, nested
from kernelgen.graph.planning.storage import Storage, item_bytes
from kernelgen.graph.tensors import Tensor
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import NeedsValues, Refused
from kernelgen.runtime.instructions import HOST, Op


def plan(config: GraphConfig, unfused: Collection[int] = ()) -> dict[str, Any]:
    """JSON with the `kernels`' configs, the table's `words`, `relocations` and `data`, and the manifest's `model`.

    `at_load` has the numbers of the kernels that run in that section.
    Or only `needs`: the weights and inputs whose values the config must hold as constants.
    The products of the `unfused` nodes get steps of their own.
    """
    try:
        return _plan(config, lower(config), unfused)
    except NeedsValues as error:
        return {"needs": error.names}
    except Refused as error:
        raise Unsupported(("config", "nodes"), str(error)) from None
    except RecursionError:
        raise Unsupported(("config", "nodes"), "a chain of views or sizes is too long") from None


def _plan(config: GraphConfig, lowered: Lowered, unfused: Collection[int]) -> dict[str, Any]:
    caches = {cache.present: cache for cache in find_caches(lowered.outputs)}
    planner = Planner(lowered.graph, config.winograd, list(caches.values()), unfused)
    planner.plan(Body(lowered.graph.scope, lowered.outputs))
    storage, code = planner.storage, Assembler()
    results = [Address(storage.stored(x).base.data) if x in caches else planner.dense(x) for x in lowered.outputs]
    code.variables[CAPACITY] = code.new()
    inputs = [_input(code, storage, x) for x in lowered.inputs]
    given = [_give(code, x, address, x in caches) for x, address in zip(lowered.outputs, results, strict=True)]
    steps = [step for step in storage.steps if not code.checked_early(step)]
    memory = _lay_out(code, storage, steps, results)
    weights = [step.name for step in storage.load_steps if isinstance(step, Fetch)]
    for section, each in (("load", storage.load_steps), ("run", steps)):
        code.assemble(section, each, {name: number for number, name in enumerate(weights)})
    outputs = [
        {"name": name, "dtype": x.dtype, "shape": _shape(code, x), "given": own, "address": code.address(address)}
        for name, x, address, own in zip(config.outputs, lowered.outputs, results, given, strict=True)
    ]
    model: dict[str, Any] = {
        "inputs": inputs,
        "outputs": outputs,
        "weights": weights,
        "memory": memory,
        "checks": code.checks,
        "remarks": [{"node": node, "text": text} for node, text in sorted(lowered.graph.remarks.items())],
    }
    model |= {"steps": [_step(code, run) for run in code.runs], "growing": code.growing, "host": list(HOST)}
    model["arena"] = code.arena
    model["capacity"], model["caches"] = (
        code.variables[CAPACITY],
        [
            {"input": lowered.inputs.index(x.past), "output": lowered.outputs.index(x.present), "axis": x.axis}
            for x in caches.values()
        ],
    )
    code.draw_entropy()
    words: list[int] = []
    model |= {"sections": {}, "registers": code.registers}
    for name, instructions in code.code.items():
        model["sections"][name] = 4 * len(words)
        words += [*map(int, instructions), int(Op.STOP), 0, 0, 0]
    table = {"words": words, "relocations": code.relocations, "data": code.data.hex()}
    at_load = sorted({step.kernel for step in storage.load_steps if isinstance(step, Run)})
    return {"kernels": [json.loads(text) for text, _ in storage.kernels], "at_load": at_load, **table, "model": model}


def _input(code: Assembler, storage: Storage, x: Tensor) -> dict[str, Any]:
    """The caller writes the address, and each size that is not fixed, to its register."""
    for atom in filter(None, map(algebra.as_atom, x.shape)):
        code.variables.setdefault(atom, code.new())
    address = code.new()
    code.places[storage.stored(x).base.data] = address, None
    return {"name": x.data, "dtype": x.dtype, "shape": _shape(code, x), "address": address}


def _shape(code: Assembler, x: Tensor) -> list[Any]:
    def free(size: Size) -> dict[str, Any]:
        described = {"register": code.size(size), "name": algebra.spell(size), "typical": algebra.typical(size)}
        return described | {"bounds": list(algebra.bounds(size))} if x.op == "input" else described

    return [size if isinstance(size, int) else free(size) for size in x.shape]


def _give(code: Assembler, x: Tensor, address: Address, is_cache: bool) -> bool:
    """Whether the caller gives the memory for an output. Otherwise it copies the output after the call."""
    buffer, offset = address
    early = not any("read" in algebra.kinds(size) for size in x.shape)
    is_whole = early and buffer.kind == "work" and offset == 0 and buffer.size == x.count * item_bytes(x.dtype)
    if own := is_whole or is_cache:
        buffer.kind, code.places[buffer] = "output", (code.new(), None)
    return own


def _lay_out(code: Assembler, storage: Storage, steps: list[Step], results: list[Address]) -> dict[str, Any]:
    """The registers with the bytes of the weights' arena and of the workspaces, and the plan of the call's."""
    lasting = dict.fromkeys(address.buffer for address in results)
    spans, at_load = lifetimes(steps, lasting), lifetimes(storage.load_steps)
    kept = {buffer: Slot({buffer.size: None}) for buffer in [*spans, *lasting] if buffer.kind == "constant"}
    passing = {buffer: span for buffer, span in at_load.items() if buffer.kind == "constant" and buffer not in kept}
    slots = assign_slots(steps, {buffer: span for buffer, span in spans.items() if buffer.kind == "work"})
    _share_growing(code, steps, lasting)
    numbers = {slot: number for number, slot in enumerate(dict.fromkeys(slots.values()))}
    runs_before = [0, *itertools.accumulate(sum(isinstance(x, Run) for x in nested(step)) for step in steps)]

    def runs_of(first: int, last: int) -> tuple[int, int]:
        """A step that calls no kernel, such as the reading of a size, counts with the call before it."""
        through_last = runs_before[min(last + 1, len(steps))]
        return runs_before[first], max(through_last - 1, runs_before[first])

    return {
        "arena": code.lay_out(kept, "arena", "start"),
        "load": code.lay_out(assign_slots(storage.load_steps, passing), "workspace", "start"),
        "workspace": code.lay_out(slots, "workspace", "sizes"),
        "buffers": [  # each one's slot, its first and last step, and its typical bytes
            [numbers[slot], *runs_of(*spans[buffer]), algebra.typical(buffer.size)] for buffer, slot in slots.items()
        ],
    }


def _share_growing(code: Assembler, steps: list[Step], lasting: Collection[Buffer] = ()) -> None:
    own = {step.buffer for step in steps if isinstance(step, Grow) and not step.buffer.content}
    code.share(assign_slots(steps, {x: span for x, span in lifetimes(steps, lasting).items() if x in own}))
    for step in steps:
        for body in (
            (step.yes, step.no) if isinstance(step, Branch) else [step.body] if isinstance(step, Repeat) else ()
        ):
            _share_growing(code, body)


def _step(code: Assembler, run: Run) -> dict[str, Any]:
    """Its work is given by the inputs' sizes. Where it depends on data, it is left out."""
    work = {"flops": run.flops, "bytes": run.traffic}
    known = {name: code.size(size) for name, size in work.items() if "read" not in algebra.kinds(size)}
    return {"kind": run.kind, "kernel": run.kernel, "nodes": list(run.nodes), **known}
