"""One kernel for several targets. Each entry of the C ABI goes on to the best target that the CPU runs."""

from collections.abc import Mapping

from kernelgen.building.recipe import Built
from kernelgen.hardware.dtypes import POINTER, S32, S64, DType
from kernelgen.hardware.targets import Target
from kernelgen.lang import Function, Module, atomic_load, atomic_store
from kernelgen.lang.system import text, variable
from kernelgen.runtime.structs import null
from kernelgen.standalone.targets import choose, image_address, plain_module

_ENTRIES: dict[str, tuple[list[DType], DType | None]] = {
    "packed_size": ([POINTER], S64),
    "pack": ([POINTER, POINTER], None),
    "plan": ([POINTER, POINTER], S32),
    "call": ([POINTER, POINTER], None),
    "tasks": ([POINTER, S64], S64),
    "run": ([POINTER, S64, S64, S64, POINTER, POINTER], None),
    "work": ([POINTER, S64], S64),
}


def generate(kernels: Mapping[Target, Built], prefix: str) -> Module:
    """`kernels` has the best target first."""
    targets = list(kernels)
    module = plain_module(targets[0])
    choice = _define_choice(module, targets)

    f = module.function(f"{prefix}_supported", [], S32, export=True)
    f.ret((f.call(choice) >= 0).to(S32))

    f = module.function(f"{prefix}_target", [], POINTER, export=True)
    for index in f.switch(f.call(choice), [*range(len(targets)), -1]):
        f.ret(text(f, targets[index].name.encode()) if index >= 0 else null(f))

    for name, (parameters, returns) in _ENTRIES.items():
        f = module.function(f"{prefix}_{name}", parameters, returns, export=True)
        for index in f.switch(f.call(choice), range(len(targets))):  # the last if the CPU runs none
            target = targets[index]
            manifest, image = kernels[target]
            entry = image_address(f, target, image) + manifest["entries"][name]
            f.ret(f.call_pointer(entry, returns, *f.args))
    return module


def _define_choice(module: Module, targets: list[Target]) -> Function:
    """`choice()` gives the target's index, or -1. It keeps that, as asking takes microseconds in a virtual machine."""
    f = module.function("choice", [], S64)
    kept = variable(f, "choice")  # the index plus 2, or 0 before the first call
    for _ in f.when(atomic_load(kept, S64).eq(0)):
        atomic_store(kept, choose(f, targets) + 2)
    f.ret(atomic_load(kept, S64) - 2)
    return f
