"""The entries of a model's object. `backend/model_header.py` declares them, and says what each does."""

from collections.abc import Iterator, Sequence

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import CACHE_LINE, Function, Module, Value, load, select, store
from kernelgen.lang.system import text
from kernelgen.runtime import system
from kernelgen.runtime.layout import POOL_BYTES, State, is_null
from kernelgen.standalone import threads
from kernelgen.standalone.frames import Frames
from kernelgen.standalone.messages import define_fail
from kernelgen.standalone.records import MEANINGS, Code, Context, File, Model, Options, Status, fail_if, libc, zeroed
from kernelgen.standalone.targets import is_supported, plain_module
from kernelgen.standalone.weights import OVERWRITTEN, Weights


def generate(codes: Sequence[Code], file: File, prefix: str) -> Module:
    """The best target comes first."""
    module = plain_module(codes[0].target)
    entries = _Entries(module, codes, file, prefix)
    entries.define_loading()
    entries.define_contexts()
    entries.define_calls()
    entries.define_texts()
    return module


class _Entries:
    def __init__(self, module: Module, codes: Sequence[Code], file: File, prefix: str) -> None:
        self._module, self._codes, self._file, self._prefix = module, codes, file, prefix
        self._weights = Weights(module, codes, file)
        fail = define_fail(module)
        self._frames = [Frames(module, code, fail) for code in codes]

    def _entry(self, name: str, pointers: int, *, sized: bool = False, returns: bool = True) -> Function:
        parameters = [POINTER] * pointers + [S64] * sized
        return self._module.function(f"{self._prefix}_{name}", parameters, S32 if returns else None, export=True)

    def _chosen(self, model: Model) -> Iterator[Frames]:
        return (self._frames[number] for number in model.f.switch(model["code"], range(len(self._frames))))

    def define_loading(self) -> None:
        weights = self._weights
        f = adopt = self._module.function(
            f"{self._prefix}_load_memory", [POINTER, POINTER, S64, POINTER], S32, export=True
        )
        result, memory, size, given = f.args
        _clear(result)
        defaults = f.table([0] * len(Options.fields), S64)
        options = Options(select(is_null(given), defaults.to(S64), given.to(S64)).to(POINTER))
        fail_if(is_null(memory) | (memory.to(S64) % CACHE_LINE).ne(0) | (options["threads"] < 0), Status.BAD_ARGUMENT)
        fail_if(weights.is_other_file(memory, size), Status.WRONG_WEIGHTS)
        number = self._choose(options.pointer("target"))
        fail_if(f.call(weights.check, memory, number).ne(0), Status.WRONG_WEIGHTS)
        model = Model(zeroed(f, Model.padded_size() + POOL_BYTES))
        model["code"], model["weights"] = number, memory
        threads.start(model, options)
        store(result, model.base)
        f.ret(0)

        f = self._entry("load", 3)
        result, path, given = f.args
        _clear(result)
        fail_if(is_null(path), Status.BAD_ARGUMENT)
        mapping = weights.map(path)
        status = f.call(adopt, result, mapping.pointer("address"), self._file.size, given)
        for is_loaded in f.branch(status.eq(0)):
            if is_loaded:
                Model(load(result, POINTER))["mapping"] = mapping.base
            else:
                f.call(weights.unmap, mapping.base)
        f.ret(status)

        f = self._entry("unload", 1, returns=False)
        for _ in f.when(~is_null((model := Model(f.args[0])).base)):
            threads.stop(model)
            for _ in f.when(model.flag("mapping")):
                f.call(weights.unmap, model.pointer("mapping"))
            libc(f, "free", model.base)

    def _choose(self, name: Value) -> Value:
        """The number of the named target, or of the best if that is null; or else the function fails."""
        f, chosen = name.f, name.f.var(-1)
        for number, code in enumerate(self._codes):
            is_allowed = f.var(chosen.value < 0)
            for _ in f.when(is_allowed.value & ~is_null(name)):
                is_allowed.value = libc(f, "strcmp", name, text(f, code.target.name.encode())).eq(0)
            for _ in f.when(is_allowed.value):
                chosen.value = select(is_supported(f, code.target), f.const(number), -1)
        fail_if(chosen.value < 0, Status.UNSUPPORTED_CPU)
        return chosen.value

    def define_contexts(self) -> None:
        f = close = self._entry("close", 1, returns=False)
        for _ in f.when(~is_null((context := Context(f.args[0])).base)):
            for frames in self._chosen(context.model):
                f.call(frames.finish, context.base)
            for memory in (context.pointer("scratch"), context.pointer("workspace"), context.base):
                libc(f, "free", memory)

        f = self._entry("open", 2)
        result, model = f.args[0], Model(f.args[1])
        _clear(result)
        fail_if(is_null(model.base), Status.BAD_ARGUMENT)
        context = Context(zeroed(f, max(frames.context_bytes for frames in self._frames)))
        for field in State.all_fields():
            context[field] = model[field]
        context["model"], context["scratch_key"], context["needed"] = model.base, context.address("scratch"), -1
        for frames in self._chosen(model):
            for _ in f.when((status := f.call(frames.start, context.base)).ne(0)):
                f.call(close, context.base)
                f.ret(status)
        store(result, context.base)
        f.ret(0)

    def define_calls(self) -> None:
        f = self._entry("workspace_size", 3)
        context, (_, inputs, result) = self._called_with(f), f.args
        fail_if(is_null(result), Status.BAD_ARGUMENT)
        for frames in self._chosen(context.model):
            status = f.call(frames.resize, context.base, inputs)
            store(result, select(status.eq(0), context["needed"], 0))
            f.ret(status)

        f = self._entry("run", 4, sized=True)
        context, (_, _, outputs, workspace, _) = self._called_with(f), f.args
        fail_if(is_null(outputs) | (workspace.to(S64) % CACHE_LINE).ne(0), Status.BAD_ARGUMENT)
        written = f.call(self._weights.written, context.model.base)
        fail_if(written.eq(OVERWRITTEN), Status.WRONG_WEIGHTS)
        for frames in self._chosen(context.model):
            status = f.call(frames.run, *f.args)
            fail_if(f.call(self._weights.written, context.model.base).ne(written), Status.WRONG_WEIGHTS)
            f.ret(status)

    def _called_with(self, f: Function) -> Context:
        """For an entry whose first arguments are a context and the inputs."""
        fail_if(is_null(f.args[0]), Status.BAD_ARGUMENT)
        context = Context(f.args[0])
        context["status"] = 0
        if self._codes[0].manifest["model"]["inputs"]:
            fail_if(is_null(f.args[1]), Status.BAD_ARGUMENT)
        return context

    def define_texts(self) -> None:
        f = self._module.function(f"{self._prefix}_target", [POINTER], POINTER, export=True)
        for _ in f.when(is_null(f.args[0])):
            f.ret(system.null(f))
        for number in f.switch(Model(f.args[0])["code"], range(len(self._codes))):
            f.ret(text(f, self._codes[number].target.name.encode()))

        f = self._module.function(f"{self._prefix}_message", [POINTER, S32], POINTER, export=True)
        context, status = Context(f.args[0]), f.args[1].to(S64)
        for _ in f.when(~is_null(context.base) & status.ne(0)):
            for _ in f.when(context["status"].eq(status)):
                f.ret(context.message)
        meanings = {**{int(code): meaning for code, meaning in MEANINGS.items()}, -1: "no such status"}
        for code in f.switch(status, meanings):
            f.ret(text(f, meanings[code].encode()))


def _clear(result: Value) -> None:
    """So that a failure leaves a handle that may be closed."""
    fail_if(is_null(result), Status.BAD_ARGUMENT)
    store(result, system.null(result.f))
