"""A decoder's streams for C. A stream holds an array of inputs, in which it fills in the state itself.

Its caches lie in one reservation of address space, as the client's do. A fork copies their tokens, and shares what is
kept of an encoder.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from kernelgen.hardware.dtypes import F64, POINTER, S32, S64
from kernelgen.lang import (
    CACHE_LINE,
    Function,
    Int,
    Module,
    Value,
    View,
    atomic_update,
    maximum,
    minimum,
    round_up,
    select,
)
from kernelgen.runtime.instructions import LARGEST_READ
from kernelgen.runtime.structs import is_null, null
from kernelgen.runtime.system import process
from kernelgen.standalone.frames import Frames, item_bytes
from kernelgen.standalone.records import ContextHandle, CTensor, Status, StreamHandle, TargetCode
from kernelgen_client.contract.frames import RESERVED_TOKENS, TOKENS_UNIT, Described

_NO_MEMORY = "cannot allocate the memory of a stream"


class _Cache(NamedTuple):
    """One of a stream's caches, in a loop over them."""

    tensor: CTensor
    output: Value
    axis: Value
    item_bytes: Value

    @property
    def length(self) -> Value:
        return self.tensor.shape.get(self.axis)

    def rows(self) -> Value:
        return _product(self.tensor, 0, self.axis)

    def width(self) -> Value:
        """The bytes of a token in one row."""
        return _product(self.tensor, self.axis + 1, self.tensor["rank"]) * self.item_bytes


def _product(tensor: CTensor, start: Int, stop: Int) -> Value:
    """Of these sizes. It stops growing before it could overflow."""
    product = tensor.f.var(1)
    for axis in tensor.f.loop(start, stop):
        product.value = _times(product.value, tensor.shape.get(axis))
    return product.value


def _times(a: Value, b: Value) -> Value:
    return select(a.to(F64) * b.to(F64) > LARGEST_READ // 256, LARGEST_READ // 256, a * b)


class StreamMemory:
    """What is the same for all targets. Defines `status move(stream, tokens)` and `reset(stream)`."""

    def __init__(self, module: Module, model: Mapping[str, Any]) -> None:
        self._module = module
        self._model = model
        self.stream_bytes = StreamHandle.size() + len(model["inputs"]) * CTensor.size()
        self.move = self._define_move()
        self.reset = self._define_reset()

    def caches(self, stream: StreamHandle) -> Iterator[_Cache]:
        f = stream.f
        inputs, caches = self._model["inputs"], self._model["caches"]
        words = [word for x in caches for word in (x["input"], x["output"], x["axis"], item_bytes(inputs[x["input"]]))]
        table = View(f.table(words, S64), S64, (4, 1))
        for number in f.loop(len(caches)):
            place, output, axis, item = (table.get(number, column) for column in range(4))
            yield _Cache(stream.input(place), output, axis, item)

    def length(self, stream: StreamHandle) -> Value:
        length = stream.f.var(0)
        for cache in self.caches(stream):
            length.value = maximum(length.value, cache.length)
        return length.value

    def _define_move(self) -> Function:
        """Copies the caches to new memory with room for at least so many tokens. The old memory stays mapped."""
        f = self._module.function("move_caches", [POINTER, S64], S32)
        stream, tokens = StreamHandle(f.args[0]), f.args[1]
        token_bytes = f.var(1)
        for cache in self.caches(stream):
            token_bytes.value = minimum(token_bytes.value + _times(cache.rows(), cache.width()), LARGEST_READ)
        likely = minimum(process.reservable_bytes(f) // token_bytes.value, RESERVED_TOKENS)
        capacity = f.value(round_up(maximum(likely, 2 * tokens + 1), TOKENS_UNIT))
        size = _times(capacity, token_bytes.value)
        memory = process.reserve(size)
        f.ret_if(is_null(memory), Status.NO_MEMORY)
        end = f.var(memory)
        for cache in self.caches(stream):
            rows, width = cache.rows(), cache.width()
            for row in f.loop(select(cache.length > 0, rows, 0)):
                old = cache.tensor.pointer("data") + row * stream["capacity"] * width
                process.copy(end.value + row * capacity * width, old, cache.length * width)
            cache.tensor["data"] = end.value
            end.value += rows * capacity * width
        stream["memory"] = memory
        stream["bytes"] = size
        stream["capacity"] = capacity
        f.ret(0)
        return f

    def _define_reset(self) -> Function:
        f = self._module.function("reset_stream", [POINTER])
        stream = StreamHandle(f.args[0])
        model = stream["model"]
        process.release(stream.pointer("memory"), stream["bytes"])
        drop_kept(stream.pointer("kept"))
        process.clear(stream.base, self.stream_bytes)
        stream["model"] = model
        return f


def share_kept(kept: Value) -> None:
    """Kept tensors follow a cache line with the number of streams that have them."""
    for _ in kept.f.when(~is_null(kept)):
        atomic_update("add", kept, kept.f.const(1))


def drop_kept(kept: Value) -> None:
    f = kept.f
    for _ in f.when(~is_null(kept)):
        for _ in f.when(atomic_update("add", kept, f.const(-1)).eq(1)):
            process.free(kept)


class StreamCalls:
    """Defines one target's `status run(context, stream, inputs, outputs)`."""

    def __init__(self, module: Module, code: TargetCode, frames: Frames, memory: StreamMemory) -> None:
        self._model = code.manifest["model"]
        self._stream = self._model["stream"]
        self._frames = frames
        self._memory = memory
        self._fed = [place for place in range(len(self._model["inputs"])) if place not in state_inputs(self._model)]
        self.run = module.function("run_stream", [POINTER] * 4, S32)
        self._define_run(self.run)

    def _define_run(self, f: Function) -> None:
        context, stream = ContextHandle(f.args[0]), StreamHandle(f.args[1])
        given, outputs = CTensor(f.args[2]), CTensor(f.args[3])
        for place in self._fed:
            stream.input(place).assign(given.neighbour(place))
        for _ in f.when(~stream.flag("is_started")):
            self._start(stream, given)
        length = self._memory.length(stream)
        is_first = ~stream.flag("is_started")
        if self._stream["flag"] is not None:
            self._set_flag(stream, length > 0)
            is_first = length.eq(0)
        self._make_room(context, stream, length)
        status = f.call(
            self._frames.run, context.base, stream.input(0).base, outputs.base, null(f), 0, stream["capacity"]
        )
        f.ret_if(status.ne(0), status)
        if self._stream["kept"]:
            for _ in f.when(is_first):
                self._keep(context, stream, outputs)
        for cache in self._memory.caches(stream):
            present = outputs.neighbour(cache.output)
            cache.tensor.shape.set(cache.axis, present.shape.get(cache.axis))
            present["data"] = 0
        stream["is_started"] = 1
        f.ret(0)

    def _start(self, stream: StreamHandle, given: CTensor) -> None:
        """Gives the state its first shapes. An earlier first call may have failed with others."""
        inputs, outputs = self._model["inputs"], self._model["outputs"]
        process.release(stream.pointer("memory"), stream["bytes"])
        stream["memory"] = stream["capacity"] = 0
        named: dict[str, Int] = {}
        for place in reversed(self._fed):
            for axis, size in enumerate(inputs[place]["shape"]):
                if not isinstance(size, int):
                    named[size["name"]] = given.neighbour(place).shape.get(axis)
        batch = next((given.neighbour(x).shape.get(0) for x in self._fed if len(inputs[x]["shape"]) > 1), 1)
        for x in self._model["caches"]:
            sizes = _guessed(inputs[x["input"]], outputs[x["output"]]["shape"], named, batch)
            sizes[x["axis"]] = 0
            stream.input(x["input"]).describe(stream.base, sizes)
        for x in self._stream["kept"]:
            if x["is_fed"]:
                stream.input(x["input"]).assign(given.neighbour(x["input"]))
                continue
            shape = inputs[x["input"]]["shape"]
            free = [size["name"] for size in shape[1:] if not isinstance(size, int)]
            sizes = _guessed(inputs[x["input"]], shape, dict.fromkeys(free, 0) | named, batch)
            stream.input(x["input"]).describe(stream.base, sizes)  # the first call does not read it

    def _set_flag(self, stream: StreamHandle, has_past: Value) -> None:
        stream["has_past"] = has_past.to(S64)
        place = self._stream["flag"]
        stream.input(place).describe(stream.address("has_past"), [1] * len(self._model["inputs"][place]["shape"]))

    def _make_room(self, context: ContextHandle, stream: StreamHandle, length: Value) -> None:
        """Checks the inputs' shapes, and reserves or, rarely, enlarges the caches' memory."""
        f, frames = context.f, self._frames
        status = f.call(frames.resize, context.base, stream.input(0).base, maximum(stream["capacity"], 1))
        f.ret_if(status.ne(0), status)
        names = [x["name"] for x in self._model["inputs"]]
        for name, register in self._stream["counted_masks"].items():
            columns, new = stream.input(names.index(name)).shape.get(1), context.frame.get(register)
            message = f"input {name!r}", ": expected a column for each of ", length + new, " tokens, got ", columns
            frames.refuse(context, columns.ne(length + new), Status.BAD_INPUT, *message)
        registers = dict.fromkeys(x["most"] for x in self._model["caches"])
        most = reduce(maximum, map(context.frame.get, registers))
        for _ in f.when(maximum(most, 1) > stream["capacity"]):
            old, size = stream.pointer("memory"), stream["bytes"]
            frames.refuse(context, f.call(self._memory.move, stream.base, most).ne(0), Status.NO_MEMORY, _NO_MEMORY)
            process.release(old, size)

    def _keep(self, context: ContextHandle, stream: StreamHandle, outputs: CTensor) -> None:
        """Copies the outputs that later calls take as inputs."""
        f = context.f
        kept = self._stream["kept"]
        words = [
            word for x in kept for word in (x["input"], x["output"], item_bytes(self._model["inputs"][x["input"]]))
        ]
        table = View(f.table(words, S64), S64, (3, 1))

        def each() -> Iterator[tuple[CTensor, CTensor, Value]]:
            for number in f.loop(len(kept)):
                output = outputs.neighbour(table.get(number, 1))
                size = _product(output, 0, output["rank"]) * table.get(number, 2)
                yield stream.input(table.get(number, 0)), output, size

        total = f.var(CACHE_LINE)
        for _, _, size in each():
            total.value += round_up(size, CACHE_LINE)
        memory = process.allocate(CACHE_LINE, total.value)
        self._frames.refuse(context, is_null(memory), Status.NO_MEMORY, _NO_MEMORY)
        View(memory, S64).set(0, 1)
        end = f.var(memory + CACHE_LINE)
        for held, output, size in each():
            process.copy(end.value, output.pointer("data"), size)
            output["data"] = end.value
            held.assign(output)
            end.value += round_up(size, CACHE_LINE)
        drop_kept(stream.pointer("kept"))
        stream["kept"] = memory


def state_inputs(model: Mapping[str, Any]) -> set[int]:
    """The places of the inputs that a stream supplies, from its second call on."""
    stream = model["stream"]
    return {x["input"] for x in (*model["caches"], *stream["kept"])} | {stream["flag"]} - {None}


def _guessed(past: Described, like: Sequence[Any], named: Mapping[str, Int], batch: Int) -> list[Int]:
    """A free size is the one that `like` fixes, or that of the same name among the feeds, or else the batch."""
    sizes = [size if isinstance(size, int) else other for size, other in zip(past["shape"], like, strict=True)]
    return [
        size if isinstance(size, int) else named.get(own["name"], batch)
        for size, own in zip(sizes, past["shape"], strict=True)
    ]
