"""The compiled file, of which a C program uses only the packed weights.

The object knows where each buffer lies, and its checksum. It checks them as it loads, and again whenever the file may
have changed.
"""

from collections.abc import Sequence

from kernelgen.hardware.dtypes import POINTER, S32, S64, U64
from kernelgen.lang import Function, Module, Value, View, atomic_load, atomic_store
from kernelgen.runtime.checksum import define_checksum
from kernelgen.runtime.structs import Struct, is_null
from kernelgen.runtime.system import process
from kernelgen.runtime.system.files import FileMapper, OpenFile, set_errno
from kernelgen.standalone.records import ModelHandle, Status, TargetCode, WeightsFile, zeroed

OVERWRITTEN = -(2**63)  # in place of a time


class WatchedFile(Struct):
    """The mapped file, and its times when the weights were last found sound."""

    fields = (*OpenFile.fields, "mtime", "ctime")


class WeightsGuard:
    """Defines `status check(memory, code)`, for the number of a target's code, and `written(model)`.

    The second gives the file's mtime, 0 for weights that are no file, or OVERWRITTEN.
    """

    def __init__(self, module: Module, codes: Sequence[TargetCode], file: WeightsFile) -> None:
        self._module = module
        self._codes = codes
        self._file = file
        self._mapper = FileMapper(module, file.size)
        self.check = self._define_check()
        self.written = self._define_written()

    def map(self, path: Value) -> WatchedFile:
        """If the file cannot be mapped or has another size, the function fails."""
        f = path.f
        mapping = WatchedFile(zeroed(f, WatchedFile.size()))
        error = f.call(self._mapper.map, mapping.base, path)
        for _ in f.when(error.ne(0)):
            process.free(mapping.base)
            set_errno(error)
            f.ret(Status.CANNOT_READ)
        status = OpenFile(mapping.base).status()
        mapping["mtime"] = status.mtime
        mapping["ctime"] = status.ctime
        for _ in f.when(status.size.ne(self._file.size)):
            self.unmap(mapping.base)
            f.ret(Status.WRONG_WEIGHTS)
        return mapping

    def unmap(self, mapping: Value) -> None:
        mapping.f.call(self._mapper.unmap, mapping)
        process.free(mapping)

    def is_other_file(self, memory: Value, size: Value) -> Value:
        """True if the size or the header differs."""
        differs = memory.f.var(size.ne(self._file.size))
        for _ in memory.f.when(~differs.value):
            differs.value = ~process.begins_with(memory, self._file.header)
        return differs.value

    def _define_check(self) -> Function:
        checksum = define_checksum(self._module, "checksum", export=False)
        f = self._module.function("check_weights", [POINTER, S64], S32)
        for number in f.switch(f.args[1], range(len(self._codes))):
            buffers = sorted(set(self._codes[number].buffers))
            table = View(f.table([word for buffer in buffers for word in buffer], U64), U64, (3, 1))
            for row in f.loop(len(buffers)):
                offset, size, expected = (table.get(row, column) for column in range(3))
                f.ret_if(f.call(checksum, f.args[0] + offset, size.to(S64)).ne(expected), Status.WRONG_WEIGHTS)
        f.ret(0)
        return f

    def _define_written(self) -> Function:
        """Renaming, `chmod` and `touch` change a file's times too, so the bytes decide."""
        f = self._module.function("written", [POINTER], S64)
        model = ModelHandle(f.args[0])
        mapping = WatchedFile(model.pointer("mapping"))
        f.ret_if(is_null(mapping.base), 0)
        status = OpenFile(mapping.base).status()
        f.ret_if(self.is_other_file(model.pointer("weights"), status.size), OVERWRITTEN)
        sound_mtime = atomic_load(mapping.address("mtime"), S64)
        sound_ctime = atomic_load(mapping.address("ctime"), S64)
        for _ in f.when(status.mtime.ne(sound_mtime) | status.ctime.ne(sound_ctime)):
            f.ret_if(f.call(self.check, model.pointer("weights"), model["code"]).ne(0), OVERWRITTEN)
            atomic_store(mapping.address("mtime"), status.mtime)
            atomic_store(mapping.address("ctime"), status.ctime)
        f.ret(status.mtime)
        return f
