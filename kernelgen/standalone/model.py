"""The entries of a model's object. `backend/model_header.py` declares them, and says what each does."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from kernelgen.hardware.dtypes import POINTER, S32, S64, DType
from kernelgen.hardware.targets import Target
from kernelgen.lang import CACHE_LINE, Function, Module, Value, load, minimum, select, store
from kernelgen.lang.system import text
from kernelgen.runtime.layout import POOL_BYTES, State
from kernelgen.runtime.structs import is_null, null
from kernelgen.runtime.system import process
from kernelgen.standalone import threads
from kernelgen.standalone.frames import Frames
from kernelgen.standalone.messages import define_fail
from kernelgen.standalone.records import (
    MEANINGS,
    ContextHandle,
    LoadOptions,
    ModelHandle,
    Status,
    StreamHandle,
    TargetCode,
    WeightsFile,
    zeroed,
)
from kernelgen.standalone.streams import StreamCalls, StreamMemory, share_kept
from kernelgen.standalone.targets import choose, plain_module
from kernelgen.standalone.weights import OVERWRITTEN, WeightsGuard


def generate(codes: Sequence[TargetCode], file: WeightsFile, prefix: str) -> Module:
    """`codes` has the best target first."""
    module = plain_module(codes[0].target)
    entries = _Entries(module, codes, file, prefix)
    entries.define_load(entries.define_load_memory())
    entries.define_unload()
    entries.define_open(entries.define_close())
    entries.define_workspace_size()
    entries.define_run()
    if "stream" in codes[0].manifest["model"]:
        entries.define_streams()
    entries.define_target()
    entries.define_message()
    return module


class _Entries:
    def __init__(self, module: Module, codes: Sequence[TargetCode], file: WeightsFile, prefix: str) -> None:
        self._module = module
        self._codes = codes
        self._file = file
        self._prefix = prefix
        self._weights = WeightsGuard(module, codes, file)
        fail = define_fail(module)
        self._frames = [Frames(module, code, fail) for code in codes]

    def _entry(self, name: str, *parameters: DType, returns: DType | None = S32) -> Function:
        return self._module.function(f"{self._prefix}_{name}", parameters, returns, export=True)

    def _chosen(self, model: ModelHandle) -> Iterator[Frames]:
        """A switch over the targets."""
        return (self._frames[number] for number in model.f.switch(model["code"], range(len(self._frames))))

    def define_load_memory(self) -> Function:
        f = self._entry("load_memory", POINTER, POINTER, S64, POINTER)
        result, memory, size, given = f.args
        _clear(result)
        defaults = f.table([0] * len(LoadOptions.fields), S64)
        options = LoadOptions(select(is_null(given), defaults.to(S64), given.to(S64)).to(POINTER))
        f.ret_if(is_null(memory) | _is_misaligned(memory) | (options["threads"] < 0), Status.BAD_ARGUMENT)
        f.ret_if(self._weights.is_other_file(memory, size), Status.WRONG_WEIGHTS)
        number = choose(f, [code.target for code in self._codes], partial(_is_allowed, options.pointer("target")))
        f.ret_if(number < 0, Status.UNSUPPORTED_CPU)
        f.ret_if(f.call(self._weights.check, memory, number).ne(0), Status.WRONG_WEIGHTS)
        model = ModelHandle(zeroed(f, ModelHandle.padded_size() + POOL_BYTES))
        model["code"] = number
        model["weights"] = memory
        threads.start(model, options)
        store(result, model.base)
        f.ret(0)
        return f

    def define_load(self, load_memory: Function) -> None:
        f = self._entry("load", POINTER, POINTER, POINTER)
        result, path, options = f.args
        _clear(result)
        f.ret_if(is_null(path), Status.BAD_ARGUMENT)
        mapping = self._weights.map(path)
        status = f.call(load_memory, result, mapping.pointer("address"), self._file.size, options)
        for is_loaded in f.branch(status.eq(0)):
            if is_loaded:
                ModelHandle(load(result, POINTER))["mapping"] = mapping.base
            else:
                self._weights.unmap(mapping.base)
        f.ret(status)

    def define_unload(self) -> None:
        f = self._entry("unload", POINTER, returns=None)
        model = ModelHandle(f.args[0])
        for _ in f.when(~is_null(model.base)):
            threads.stop(model)
            for _ in f.when(model.flag("mapping")):
                self._weights.unmap(model.pointer("mapping"))
            process.free(model.base)

    def define_close(self) -> Function:
        f = self._entry("close", POINTER, returns=None)
        context = ContextHandle(f.args[0])
        for _ in f.when(~is_null(context.base)):
            for frames in self._chosen(context.model):
                f.call(frames.finish, context.base)
            for memory in (context.pointer("scratch"), context.pointer("workspace"), context.base):
                process.free(memory)
        return f

    def define_open(self, close: Function) -> None:
        f = self._entry("open", POINTER, POINTER)
        result = f.args[0]
        model = ModelHandle(f.args[1])
        _clear(result)
        f.ret_if(is_null(model.base), Status.BAD_ARGUMENT)
        context = ContextHandle(zeroed(f, max(frames.context_bytes for frames in self._frames)))
        for field in State.fields:
            context[field] = model[field]
        context["model"] = model.base
        context["scratch_key"] = context.address("scratch")
        context["needed"] = -1
        for frames in self._chosen(model):
            status = f.call(frames.start, context.base)
            for _ in f.when(status.ne(0)):
                f.call(close, context.base)
                f.ret(status)
        store(result, context.base)
        f.ret(0)

    def define_workspace_size(self) -> None:
        f = self._entry("workspace_size", POINTER, POINTER, POINTER)
        _, inputs, result = f.args
        context = self._begin_call(f)
        f.ret_if(is_null(result), Status.BAD_ARGUMENT)
        for frames in self._chosen(context.model):
            status = f.call(frames.resize, context.base, inputs, 0)
            store(result, select(status.eq(0), context["needed"], 0))
            f.ret(status)

    def define_run(self) -> None:
        f = self._entry("run", POINTER, POINTER, POINTER, POINTER, S64)
        _, _, outputs, workspace, _ = f.args
        context = self._begin_call(f)
        f.ret_if(is_null(outputs) | _is_misaligned(workspace), Status.BAD_ARGUMENT)
        self._run_watched(context, lambda number: f.call(self._frames[number].run, *f.args, 0))

    def _run_watched(self, context: ContextHandle, run: Callable[[int], Value]) -> None:
        """Returns the status of the call for the chosen target's number, unless the weights change."""
        f = context.f
        written = f.call(self._weights.written, context.model.base)
        f.ret_if(written.eq(OVERWRITTEN), Status.WRONG_WEIGHTS)
        for number in f.switch(context.model["code"], range(len(self._frames))):
            status = run(number)
            f.ret_if(f.call(self._weights.written, context.model.base).ne(written), Status.WRONG_WEIGHTS)
            f.ret(status)

    def define_streams(self) -> None:
        memory = StreamMemory(self._module, self._codes[0].manifest["model"])
        self._define_stream_create(memory)
        self._define_stream_run(memory)
        self._define_stream_lengths(memory)
        self._define_stream_fork(memory)
        for name in ("reset", "free"):
            f = self._entry(f"stream_{name}", POINTER, returns=None)
            for _ in f.when(~is_null(f.args[0])):
                f.call(memory.reset, f.args[0])
                if name == "free":
                    process.free(f.args[0])

    def _define_stream_create(self, memory: StreamMemory) -> None:
        f = self._entry("stream_create", POINTER, POINTER)
        result, model = f.args
        _clear(result)
        f.ret_if(is_null(model), Status.BAD_ARGUMENT)
        stream = StreamHandle(zeroed(f, memory.stream_bytes))
        stream["model"] = model
        store(result, stream.base)
        f.ret(0)

    def _define_stream_run(self, memory: StreamMemory) -> None:
        calls = [StreamCalls(self._module, *pair, memory) for pair in zip(self._codes, self._frames, strict=True)]
        f = self._entry("stream_run", POINTER, POINTER, POINTER, POINTER)
        _, stream, inputs, outputs = f.args
        context = self._begin_call(f)
        f.ret_if(is_null(stream) | is_null(inputs) | is_null(outputs), Status.BAD_ARGUMENT)
        f.ret_if(StreamHandle(stream)["model"].ne(context["model"]), Status.BAD_ARGUMENT)
        self._run_watched(context, lambda number: f.call(calls[number].run, *f.args))

    def _define_stream_lengths(self, memory: StreamMemory) -> None:
        length = self._entry("stream_length", POINTER, returns=S64)
        length.ret_if(is_null(length.args[0]), 0)
        length.ret(memory.length(StreamHandle(length.args[0])))
        f = self._entry("stream_truncate", POINTER, S64)
        stream, tokens = f.args
        f.ret_if(is_null(stream) | (tokens < 0) | (tokens > f.call(length, stream)), Status.BAD_ARGUMENT)
        for cache in memory.caches(StreamHandle(stream)):
            cache.tensor.shape.set(cache.axis, minimum(cache.length, tokens))
        f.ret(0)

    def _define_stream_fork(self, memory: StreamMemory) -> None:
        f = self._entry("stream_fork", POINTER, POINTER)
        result, source = f.args
        _clear(result)
        f.ret_if(is_null(source), Status.BAD_ARGUMENT)
        fork = StreamHandle(zeroed(f, memory.stream_bytes))
        fork["model"] = StreamHandle(source)["model"]
        for _ in f.when(StreamHandle(source).flag("is_started")):
            process.copy(fork.base, source, memory.stream_bytes)
            for _ in f.when(f.call(memory.move, fork.base, memory.length(fork)).ne(0)):
                process.free(fork.base)
                f.ret(Status.NO_MEMORY)
            share_kept(fork.pointer("kept"))
        store(result, fork.base)
        f.ret(0)

    def _begin_call(self, f: Function) -> ContextHandle:
        """Checks an entry's first two arguments, the context and the inputs, and clears the last failure."""
        f.ret_if(is_null(f.args[0]), Status.BAD_ARGUMENT)
        context = ContextHandle(f.args[0])
        context["status"] = 0
        if self._codes[0].manifest["model"]["inputs"]:
            f.ret_if(is_null(f.args[1]), Status.BAD_ARGUMENT)
        return context

    def define_target(self) -> None:
        f = self._entry("target", POINTER, returns=POINTER)
        f.ret_if(is_null(f.args[0]), null(f))
        for number in f.switch(ModelHandle(f.args[0])["code"], range(len(self._codes))):
            f.ret(text(f, self._codes[number].target.name.encode()))

    def define_message(self) -> None:
        f = self._entry("message", POINTER, S32, returns=POINTER)
        context = ContextHandle(f.args[0])
        status = f.args[1].to(S64)
        for _ in f.when(~is_null(context.base) & status.ne(0)):
            for _ in f.when(context["status"].eq(status)):
                f.ret(context.message)
        meanings = {int(code): meaning for code, meaning in MEANINGS.items()}
        meanings[-1] = "no such status"  # a switch takes its last case for any other value
        for code in f.switch(status, meanings):
            f.ret(text(f, meanings[code].encode()))


def _is_allowed(name: Value, target: Target) -> Value:
    """True if the name is null, or the target's."""
    is_allowed = name.f.var(is_null(name))
    for _ in name.f.when(~is_null(name)):
        is_allowed.value = process.is_text(name, target.name)
    return is_allowed.value


def _is_misaligned(memory: Value) -> Value:
    return (memory.to(S64) % CACHE_LINE).ne(0)


def _clear(result: Value) -> None:
    """Sets a handle to null, so that it may be closed after a failure."""
    result.f.ret_if(is_null(result), Status.BAD_ARGUMENT)
    store(result, null(result.f))
