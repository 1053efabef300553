"""Binding and calling a CPU kernel: the complete path, which converts arguments and explains refusals."""

import copy
import ctypes
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from kernelgen_client.calling.arguments import Array, CheckedArgument, Parameter, address_of, check
from kernelgen_client.calling.binding import BOUND_IN_PLACE, Binding
from kernelgen_client.calling.sizes import Sizes
from kernelgen_client.loading.memory import Code, aligned_buffer
from kernelgen_client.loading.runtime import Runtime
from kernelgen_client.old_formats.runtimes import upgraded_entries

_PackedSize = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_Pack = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class CpuBinding(Binding):
    def __init__(self, manifest: Mapping[str, Any], image: bytes, runtime: Runtime) -> None:
        super().__init__(manifest)
        self.runtime = runtime
        self._code = Code(image)
        self._entries = {name: self._code.address + offset for name, offset in manifest["entries"].items()}
        self.entry_table = self._entry_table(team=0)
        self._packed: Array | None = None

    def on_openmp(self, library: ctypes.CDLL) -> Self:
        shared = copy.copy(self)
        shared.entry_table = self._entry_table(self.runtime.team(library))
        return shared

    def _entry_table(self, team: int) -> Array:
        return np.array(self.runtime.record("Kernel", {**upgraded_entries(self._entries), "team": team}), np.int64)

    def check(self, parameter: Parameter, value: Any, sizes: Sizes, lasting: bool) -> CheckedArgument:
        return check(parameter, value, sizes, no_copy=BOUND_IN_PLACE if lasting and parameter.role != "const" else "")

    def bind(self, arguments: Mapping[str, Any], lasting: bool = True) -> Self:
        bound = super().bind(arguments, lasting)
        given = [self.parameters[name] for name in arguments if self.parameters[name].role == "const"]
        if given and any(parameter.role == "const" for parameter in bound.free.values()):
            # Packing needs every const argument. Until the rest arrive, copies keep these as they are now.
            for parameter in given:
                snapshot = bound.checked[parameter.name].views[0].copy()
                bound.checked[parameter.name] = check(parameter, snapshot, bound.sizes)
        elif given:
            bound._pack()
        return bound

    def _pack(self) -> None:
        block = self.block()
        packed = aligned_buffer(_PackedSize(self._entries["packed_size"])(address_of(block)))
        _Pack(self._entries["pack"])(address_of(block), address_of(packed))
        self._packed = packed
        self.checked = {name: a for name, a in self.checked.items() if a.parameter.role != "const"}

    def block(self) -> Array:
        block = super().block()
        if self._packed is not None:
            block[self.manifest["packed_slot"]] = address_of(self._packed)
        return block

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self.bind(self.name_arguments(args, kwargs), lasting=False)
        for name, parameter in bound.free.items():
            output = np.empty(parameter.concrete_shape(bound.sizes), parameter.dtype)
            bound.checked[name] = check(parameter, output, bound.sizes)
        block = bound.block()
        status = self.runtime.execute(address_of(self.entry_table), address_of(block))
        if status < 0:
            raise MemoryError("cannot allocate the kernel's scratch memory")
        if status > 0:
            raise list(self.parameters.values())[status - 1].error("holds a value that is out of range")
        return bound.result()
