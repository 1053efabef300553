"""One target's code for a context: from the caller's tensors to the frame's registers, the walker, and back."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from kernelgen.hardware.dtypes import DTYPES, F64, POINTER, S32, S64
from kernelgen.lang import CACHE_LINE, Bool, Function, Int, Module, Value, View, atomic_update, round_up, select
from kernelgen.lang.system import text
from kernelgen.runtime import instructions, system
from kernelgen.runtime.instructions import HOST, LARGEST_READ
from kernelgen.runtime.layout import WORD, is_null
from kernelgen.standalone.messages import template
from kernelgen.standalone.records import MEANINGS, MESSAGE_BYTES, Code, Context, Status, Tensor, libc
from kernelgen.standalone.targets import image_address

Described = Mapping[str, Any]  # an input or an output, as the manifest has it
_TOO_LARGE = "with these inputs, a size is too large"


def _item_bytes(tensor: Described) -> int:
    return 1 if tensor["dtype"] == "bool" else DTYPES[tensor["dtype"]].bytes


class Frames:
    """Defines `start(context)`, `resize(context, inputs)`, `run(context, inputs, outputs, workspace, bytes)` and
    `finish(context)`. All but the last give a status."""

    def __init__(self, module: Module, code: Code, fail: Function) -> None:
        self._module, self._code, self._model, self._fail = module, code, code.manifest["model"], fail
        self._spare = self._model["registers"]  # two more, for the numbers in a message
        self.context_bytes = Context.padded_size() + MESSAGE_BYTES + WORD * (self._spare + 2)
        self._walk, self._owns = self._define_walk(), self._define_owns()
        self.start, self.resize, self.finish = self._define_start(), self._define_resize(), self._define_finish()
        self.run = self._define_run()

    def _begin(self, name: str, *parameters: Any, returns: Any = S32) -> tuple[Function, Context, View]:
        f = self._module.function(name, [POINTER, *parameters], returns)
        return f, (context := Context(f.args[0])), View(context.frame, S64)

    def _refuse(self, context: Context, when: Bool, status: Status, *parts: str | Value) -> None:
        f, spares = context.f, itertools.count(self._spare)
        for _ in f.when(when):
            message = [part if isinstance(part, str) else next(spares) for part in parts]
            for place, part in zip(message, parts, strict=True):
                if not isinstance(place, str) and not isinstance(part, str):
                    View(context.frame, S64).set(place, part)
            f.ret(f.call(self._fail, context.base, int(status), text(f, template(message))))

    def _section(self, context: Context, name: str) -> None:
        _pass_on(context.f.call(self._walk, context.base, self._model["sections"][name]))

    def _define_walk(self) -> Function:
        f, context, frame = self._begin("walk", S64)
        frame.set(HOST.index("fault"), 0)
        frame.set(HOST.index("next"), f.args[1])
        walk = frame.get(HOST.index("image")).to(POINTER) + self._code.manifest["entries"]["walk"]
        status, ends = f.var(f.const(int(instructions.Status.PAUSED), S32)), instructions.Status
        for _ in f.repeat(lambda: status.value.eq(int(ends.PAUSED))):
            status.value = f.call_pointer(walk, S32, context.frame)
        self._refuse(context, status.value.eq(int(ends.NO_MEMORY)), Status.NO_MEMORY, MEANINGS[Status.NO_MEMORY])
        self._refuse(context, status.value.eq(int(ends.OVERFLOW)), Status.BAD_INPUT, _TOO_LARGE)
        self._refuse(context, status.value < 0, Status.BAD_INPUT, "a kernel refuses its sizes")
        if checks := [template([f"{self._node(x['node'])}: ", *x["message"]]) + b"\0" for x in self._model["checks"]]:
            starts = View(f.table(itertools.accumulate(map(len, checks), initial=0), S32), S32)
            for _ in f.when(status.value > 0):
                message = text(f, b"".join(checks)) + starts.get(status.value.to(S64) - 1).to(S64)
                f.ret(f.call(self._fail, context.base, int(Status.BAD_INPUT), message))
        f.ret(0)
        return f

    def _node(self, index: int) -> str:
        node = self._code.manifest["config"]["nodes"][index]
        return f"{node['op']} {node['name'][:100]!r}" if node.get("name") else f"{node['op']} #{index}"

    def _define_start(self) -> Function:
        f, context, frame = self._begin("start")
        model, image = context.model, image_address(f, self._code.target, self._code.image)
        given = {"frame": context.frame, "image": image, "state": context.base}
        for name, value in (given | {"execute": model["execute"], "arena": model["weights"]}).items():
            frame.set(HOST.index(name), value.to(S64))
        self._section(context, "start")
        for (register, _), buffer in zip(self._model["arena"], self._code.buffers, strict=True):
            frame.set(register, buffer.offset)
        f.ret(0)
        return f

    def _define_finish(self) -> Function:
        f, _, frame = self._begin("finish", returns=None)
        for register in self._model["growing"]:
            libc(f, "free", frame.get(register))
        return f

    def _define_resize(self) -> Function:
        """Sizes are worked out again only if one has changed."""
        f, context, frame = self._begin("resize", POINTER)
        firsts: dict[int, str] = {}  # the input that gave each register
        for index, given in enumerate(self._model["inputs"]):
            tensor, name, rank = Tensor(f.args[1]).neighbour(index), repr(given["name"][:100]), len(given["shape"])

            def refuse(when: Value, *parts: str | Value, name: str = name) -> None:
                self._refuse(context, when, Status.BAD_INPUT, f"input {name}: ", *parts)

            refuse(tensor["rank"].ne(rank), f"expected the rank {rank}, got ", tensor["rank"])
            for axis, wanted in enumerate(given["shape"]):
                size = tensor[f"size{axis}"]
                if isinstance(wanted, int):
                    refuse(size.ne(wanted), f"expected the size {wanted} on axis {axis}, got ", size)
                    continue
                (low, high), register, said = wanted["bounds"], wanted["register"], f"{wanted['name'][:100]} is "
                before = frame.get(register)
                if register in firsts:
                    refuse(size.ne(before), said, size, " here, and ", before, f" in {firsts[register]}")
                    continue
                refuse((size < low) | (size > high), said, size, f", and must be from {low} to {high}")
                firsts[register], context["needed"] = name, select(size.eq(before), context["needed"], -1)
                frame.set(register, size)
        for _ in f.when(context["needed"] < 0):
            self._section(context, "sizes")
            context["needed"] = self._place_outputs(context, None)
        f.ret(0)
        return f

    def _place_outputs(self, context: Context, workspace: Value | None) -> Value:
        """Those that a call is given memory for follow its own part of the workspace. Returns the size of all."""
        frame = View(context.frame, S64)
        end = frame.get(self._model["memory"]["workspace"])
        for output in (x for x in self._model["outputs"] if x["given"]):
            sizes = [context.f.value(_size(frame, size)) for size in (_item_bytes(output), *output["shape"])]
            if workspace is None:
                rough = sum([end.to(F64), math.prod((size.to(F64) for size in sizes[1:]), start=sizes[0].to(F64))])
                self._refuse(context, context.f.value(rough > LARGEST_READ), Status.NO_MEMORY, _TOO_LARGE)
            else:
                frame.set(output["address"], workspace.to(S64) + end)
            end += round_up(math.prod(sizes[1:], start=sizes[0]), CACHE_LINE)
        return end

    def _define_owns(self) -> Function:
        """`owns(context, address)`: whether it lies in memory of the context's that a call may write or free."""
        f, context, frame = self._begin("owns", POINTER)
        found = _is_within(f.args[1], context.base, self.context_bytes)
        for buffer in (context.pointer("workspace"), *(frame.get(x).to(POINTER) for x in self._model["growing"])):
            found |= _is_within(f.args[1], system.contents(buffer), system.capacity(buffer))
        f.ret(found.to(S32))
        return f

    def _define_run(self) -> Function:
        f, context, frame = self._begin("run", POINTER, POINTER, POINTER, S64)
        _, inputs, outputs, callers, size = f.args
        _pass_on(f.call(self.resize, context.base, inputs))
        needed, workspace = context["needed"], f.var(callers)
        parts = "the workspace has ", size, " bytes, and these inputs need ", needed
        self._refuse(context, ~is_null(callers) & (size < needed), Status.SMALL_WORKSPACE, *parts)
        for index, given in enumerate(self._model["inputs"]):
            self._set_address(context, given, Tensor(inputs).neighbour(index), callers)
        for _ in f.when(is_null(callers)):
            for _ in f.when(system.capacity(context.pointer("workspace")) <= needed):
                libc(f, "free", context.pointer("workspace"))
                context["workspace"] = own = system.allocate(context.state, needed + 1)
                self._refuse(
                    context, is_null(own), Status.NO_MEMORY, "cannot allocate a workspace of ", needed, " bytes"
                )
            workspace.value = system.contents(context.pointer("workspace"))
        frame.set(HOST.index("workspace"), workspace.value.to(S64))
        if self._code.needs_random_calls:
            call = system.random_word(context.state) % LARGEST_READ
        else:
            call = atomic_update("add", context.model.address("calls"), f.const(1), "monotonic")
        frame.set(HOST.index("calls"), call)
        self._place_outputs(context, workspace.value)
        self._section(context, "run")
        for index, output in enumerate(self._model["outputs"]):
            tensor = Tensor(outputs).neighbour(index)
            tensor["data"], tensor["rank"] = frame.get(output["address"]), len(output["shape"])
            for axis, each in enumerate(output["shape"]):
                tensor[f"size{axis}"] = _size(frame, each)
        f.ret(0)
        return f

    def _set_address(self, context: Context, given: Described, tensor: Tensor, workspace: Value) -> None:
        f, data, name = context.f, tensor.pointer("data"), f"input {given['name'][:100]!r}: "
        has_elements = f.value(True)
        for axis in range(len(given["shape"])):
            has_elements &= tensor[f"size{axis}"] > 0
        for _ in f.when(has_elements):
            is_unusable = is_null(data) | (data.to(S64) % _item_bytes(given)).ne(0)
            self._refuse(context, is_unusable, Status.BAD_INPUT, name, "its data is null or misaligned")
            in_callers = ~is_null(workspace) & _is_within(data, workspace, context["needed"])
            is_overwritten = in_callers | f.call(self._owns, context.base, data).ne(0)
            self._refuse(context, is_overwritten, Status.BAD_INPUT, name, "this call would overwrite it; copy it first")
        View(context.frame, S64).set(given["address"], select(has_elements, data.to(S64), context.base.to(S64)))


def _size(frame: View, size: int | Described) -> Int:
    return size if isinstance(size, int) else frame.get(size["register"])


def _is_within(address: Value, start: Value, size: Int) -> Value:
    offset = address.to(S64) - start.to(S64)
    return (offset >= 0) & (offset < size)


def _pass_on(status: Value) -> None:
    for _ in status.f.when(status.ne(0)):
        status.f.ret(status)
