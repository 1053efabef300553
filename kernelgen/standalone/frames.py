"""One target's code for a context: from the caller's tensors to the frame's registers, the walker, and back.

The checks of shapes and the messages are the client's own: `contract.frames` runs here on runtime values.
"""

import itertools
import math
from dataclasses import dataclass

from kernelgen.hardware.dtypes import DTYPES, F64, POINTER, S32, S64, DType
from kernelgen.lang import CACHE_LINE, Bool, Function, Int, Module, Value, View, atomic_update, round_up, select
from kernelgen.lang.system import text
from kernelgen.runtime import scratch
from kernelgen.runtime.instructions import LARGEST_READ
from kernelgen.runtime.structs import WORD, is_null
from kernelgen.runtime.system import process
from kernelgen.standalone.messages import ShapeAt, template
from kernelgen.standalone.records import MESSAGE_BYTES, ContextHandle, CTensor, Status, TargetCode
from kernelgen.standalone.targets import image_address
from kernelgen_client.contract.frames import FAILURES, BoundSizes, Described, WalkStatus, check_message, shape_faults

_SPARE_REGISTERS = 2  # after the model's own, for the numbers in a message


@dataclass(frozen=True)
class _Shape:
    """A tensor's shape as `shape_faults` takes it."""

    tensor: CTensor

    def rank(self) -> Value:
        return self.tensor["rank"]

    def __getitem__(self, axis: int) -> Value:
        return self.tensor.shape.get(axis)


class Frames:
    """Defines `start(context)`, `resize(context, inputs, capacity)`, `finish(context)` and
    `run(context, inputs, outputs, workspace, bytes, capacity)`. All but `finish` give a status.

    The capacity is a stream's, whose caches are updated where they lie, or 0.
    """

    def __init__(self, module: Module, code: TargetCode, fail: Function) -> None:
        self._module = module
        self._code = code
        self._model = code.manifest["model"]
        self._host = {name: register for register, name in enumerate(self._model["host"])}
        self._fail = fail
        registers = self._model["registers"] + _SPARE_REGISTERS
        self.context_bytes = ContextHandle.padded_size() + MESSAGE_BYTES + WORD * registers
        self._walk = self._define_walk()
        self._owns = self._define_owns()
        self.start = self._define_start()
        self.resize = self._define_resize()
        self.run = self._define_run()
        self.finish = self._define_finish()

    def _begin(self, name: str, *parameters: DType, returns: DType | None = S32) -> tuple[Function, ContextHandle]:
        """A new function whose first argument is a context."""
        f = self._module.function(name, [POINTER, *parameters], returns)
        return f, ContextHandle(f.args[0])

    def refuse(self, context: ContextHandle, when: Bool, status: Status, *parts: str | Value | _Shape) -> None:
        f = context.f
        spares = itertools.count(self._model["registers"])

        def in_template(part: str | Value | _Shape) -> str | int | ShapeAt:
            if isinstance(part, str):
                return part
            register: int = next(spares)
            if isinstance(part, _Shape):
                context.frame.set(register, part.tensor.base.to(S64))
                return ShapeAt(register)
            context.frame.set(register, part)
            return register

        for _ in f.when(when):
            f.ret(f.call(self._fail, context.base, status, text(f, template(map(in_template, parts)))))

    def _section(self, context: ContextHandle, name: str) -> None:
        status = context.f.call(self._walk, context.base, self._model["sections"][name])
        context.f.ret_if(status.ne(0), status)

    def _define_walk(self) -> Function:
        """`status walk(context, section)` runs the section to its end."""
        f, context = self._begin("walk", S64)
        frame = context.frame
        frame.set(self._host["fault"], 0)
        frame.set(self._host["next"], f.args[1])
        walk = frame.get(self._host["image"]).to(POINTER) + self._code.manifest["entries"]["walk"]
        status = f.var(f.const(WalkStatus.PAUSED, S32))
        for _ in f.repeat(lambda: status.value.eq(WalkStatus.PAUSED)):
            status.value = f.call_pointer(walk, S32, frame.pointer)
        for failure, message in FAILURES.items():
            kind = Status.NO_MEMORY if failure == WalkStatus.NO_MEMORY else Status.BAD_INPUT
            self.refuse(context, status.value.eq(failure), kind, message)
        checks = [template(check_message(self._code.manifest, check)) + b"\0" for check in self._model["checks"]]
        if checks:
            starts = View(f.table(itertools.accumulate(map(len, checks), initial=0), S32), S32)
            for _ in f.when(status.value > 0):
                chosen = text(f, b"".join(checks)) + starts.get(status.value.to(S64) - 1).to(S64)
                f.ret(f.call(self._fail, context.base, Status.BAD_INPUT, chosen))
        f.ret(0)
        return f

    def _define_start(self) -> Function:
        """The file's index is not signed, so each buffer of weights must have the size that the code computes."""
        f, context = self._begin("start")
        frame = context.frame
        given = {
            "frame": frame.pointer,
            "image": image_address(f, self._code.target, self._code.image),
            "state": context.base,
            "execute": context.model["execute"],
            "arena": context.model["weights"],
        }
        for name, value in given.items():
            frame.set(self._host[name], value.to(S64))
        self._section(context, "start")
        rows = [
            (offset_register, buffer.offset, size_register, buffer.size)
            for (offset_register, size_register), buffer in zip(self._model["arena"], self._code.buffers, strict=True)
        ]
        table = View(f.table(itertools.chain.from_iterable(rows), S64), S64, (4, 1))
        for row in f.loop(len(rows)):
            offset_register, offset, size_register, size = (table.get(row, column) for column in range(4))
            f.ret_if(frame.get(size_register).ne(size), Status.WRONG_WEIGHTS)
            frame.set(offset_register, offset)
        f.ret(0)
        return f

    def _define_finish(self) -> Function:
        f, context = self._begin("finish", returns=None)
        for register in self._model["growing"]:
            process.free(context.frame.get(register))
        return f

    def _define_resize(self) -> Function:
        """Sizes are worked out again only if one has changed."""
        f, context = self._begin("resize", POINTER, S64)
        inputs = self._model["inputs"]
        shapes = [_Shape(CTensor(f.args[1]).neighbour(index)) for index in range(len(inputs))]
        bound: BoundSizes = {}
        for message, _ in shape_faults(inputs, shapes, bound, f.when, _Shape.rank):
            self.refuse(context, True, Status.BAD_INPUT, *message)
        bound[self._model["capacity"]] = "", f.args[2]
        for register, (_, size) in bound.items():
            context["needed"] = select(size.eq(context.frame.get(register)), context["needed"], -1)
            context.frame.set(register, size)
        for _ in f.when(context["needed"] < 0):
            self._section(context, "sizes")
            context["needed"] = self._workspace_bytes(context)
        f.ret(0)
        return f

    def _given_outputs(self) -> list[Described]:
        """Those that a call is given memory for. They follow its own part of the workspace."""
        return [output for output in self._model["outputs"] if output["given"]]

    def _byte_factors(self, context: ContextHandle, output: Described) -> list[Int]:
        """Their product is the output's part of the workspace. A stream's caches take none."""
        factors = [item_bytes(output), *_sizes(context.frame, output)]
        if any(output is self._model["outputs"][x["output"]] for x in self._model["caches"]):
            factors.append(context.frame.get(self._model["capacity"]).eq(0).to(S64))
        return factors

    def _workspace_bytes(self, context: ContextHandle) -> Value:
        f = context.f
        end = context.frame.get(self._model["memory"]["workspace"])
        for output in self._given_outputs():
            factors = self._byte_factors(context, output)
            rough = end.to(F64) + math.prod(f.value(factor).to(F64) for factor in factors)
            self.refuse(context, rough > LARGEST_READ, Status.NO_MEMORY, FAILURES[WalkStatus.OVERFLOW])
            end += round_up(math.prod(factors), CACHE_LINE)
        return end

    def _place_outputs(self, context: ContextHandle, workspace: Value) -> None:
        address = workspace.to(S64) + context.frame.get(self._model["memory"]["workspace"])
        for output in self._given_outputs():
            context.frame.set(output["address"], address)
            address += round_up(math.prod(self._byte_factors(context, output)), CACHE_LINE)

    def _define_owns(self) -> Function:
        """`owns(context, address)` says whether that lies in memory of the context's that a call may write or free."""
        f, context = self._begin("owns", POINTER)
        growing = [context.frame.get(register).to(POINTER) for register in self._model["growing"]]
        found = _is_within(f.args[1], context.base, self.context_bytes)
        for buffer in (context.pointer("workspace"), *growing):
            found |= _is_within(f.args[1], scratch.contents(buffer), scratch.capacity(buffer))
        f.ret(found.to(S32))
        return f

    def _define_run(self) -> Function:
        f, context = self._begin("run", POINTER, POINTER, POINTER, S64, S64)
        _, inputs, outputs, callers_workspace, size, capacity = f.args
        frame = context.frame
        status = f.call(self.resize, context.base, inputs, capacity)
        f.ret_if(status.ne(0), status)
        needed = context["needed"]
        parts = "the workspace has ", size, " bytes, and these inputs need ", needed
        self.refuse(context, ~is_null(callers_workspace) & (size < needed), Status.SMALL_WORKSPACE, *parts)
        for index, given in enumerate(self._model["inputs"]):
            self._set_address(context, given, CTensor(inputs).neighbour(index), callers_workspace)
        workspace = f.var(callers_workspace)
        for _ in f.when(is_null(callers_workspace)):
            workspace.value = self._own_workspace(context, needed)
        frame.set(self._host["workspace"], workspace.value.to(S64))
        if self._code.needs_random_calls:
            call = context.state.system.random_word() % LARGEST_READ
        else:
            call = atomic_update("add", context.model.address("calls"), f.const(1), "monotonic")
        frame.set(self._host["calls"], call)
        self._place_outputs(context, workspace.value)
        for _ in f.when(capacity > 0):
            for x in self._model["caches"]:
                data = CTensor(inputs).neighbour(x["input"])["data"]
                frame.set(self._model["inputs"][x["input"]]["address"], data)
                frame.set(self._model["outputs"][x["output"]]["address"], data)
        self._section(context, "run")
        for index, output in enumerate(self._model["outputs"]):
            CTensor(outputs).neighbour(index).describe(frame.get(output["address"]), _sizes(frame, output))
        f.ret(0)
        return f

    def _own_workspace(self, context: ContextHandle, needed: Value) -> Value:
        for _ in context.f.when(scratch.capacity(context.pointer("workspace")) <= needed):
            process.free(context.pointer("workspace"))
            context["workspace"] = scratch.allocate(context.state.system, needed + 1)
            parts = "cannot allocate a workspace of ", needed, " bytes"
            self.refuse(context, is_null(context.pointer("workspace")), Status.NO_MEMORY, *parts)
        return scratch.contents(context.pointer("workspace"))

    def _set_address(self, context: ContextHandle, given: Described, tensor: CTensor, workspace: Value) -> None:
        f = context.f
        data = tensor.pointer("data")
        name = f"input {given['name']!r}"
        has_elements = f.value(True)
        for axis in range(len(given["shape"])):
            has_elements &= tensor.shape.get(axis) > 0
        for _ in f.when(has_elements):
            is_unusable = is_null(data) | (data.to(S64) % item_bytes(given)).ne(0)
            self.refuse(context, is_unusable, Status.BAD_INPUT, name, ": its data is null or misaligned")
            in_callers = ~is_null(workspace) & _is_within(data, workspace, context["needed"])
            is_in_use = in_callers | f.call(self._owns, context.base, data).ne(0)
            self.refuse(context, is_in_use, Status.BAD_INPUT, name, ": this call would overwrite it; copy it first")
        context.frame.set(given["address"], select(has_elements, data.to(S64), context.base.to(S64)))


def item_bytes(tensor: Described) -> int:
    return 1 if tensor["dtype"] == "bool" else DTYPES[tensor["dtype"]].bytes


def _sizes(frame: View, tensor: Described) -> list[Int]:
    return [size if isinstance(size, int) else frame.get(size["register"]) for size in tensor["shape"]]


def _is_within(address: Value, start: Value, size: Int) -> Value:
    offset = address.to(S64) - start.to(S64)
    return (offset >= 0) & (offset < size)
