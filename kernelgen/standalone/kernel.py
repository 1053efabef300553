"""One kernel for several targets. Each entry of the C ABI goes on to the best target that the CPU runs."""

from collections.abc import Mapping

from kernelgen.building.recipe import Built
from kernelgen.hardware.dtypes import POINTER, S32, S64, DType
from kernelgen.hardware.targets import Target
from kernelgen.lang import Function, Module, atomic_load, atomic_store
from kernelgen.lang.system import text, variable
from kernelgen.runtime.structs import null
from kernelgen.standalone.targets import image_address, is_supported, plain_module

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
    numbered = dict(enumerate(kernels, 1))
    module = plain_module(numbered[1])
    choose = _define_choose(module, numbered)

    f = module.function(f"{prefix}_supported", [], S32, export=True)
    f.ret((f.call(choose) > 0).to(S32))

    f = module.function(f"{prefix}_target", [], POINTER, export=True)
    for number in f.switch(f.call(choose), [*numbered, -1]):
        f.ret(text(f, numbered[number].name.encode()) if number > 0 else null(f))

    for name, (parameters, returns) in _ENTRIES.items():
        f = module.function(f"{prefix}_{name}", parameters, returns, export=True)
        for number in f.switch(f.call(choose), numbered):  # the last if the CPU runs none
            target = numbered[number]
            manifest, image = kernels[target]
            entry = image_address(f, target, image) + manifest["entries"][name]
            f.ret(f.call_pointer(entry, returns, *f.args))
    return module


def _define_choose(module: Module, numbered: Mapping[int, Target]) -> Function:
    """`choose()` gives the target's number, or -1. It keeps that, as asking takes microseconds in a virtual machine."""
    f = module.function("choose", [], S64)
    kept = variable(f, "choice")
    choice = f.var(atomic_load(kept, S64))
    for _ in f.when(choice.value.eq(0)):
        choice.value = -1
        for number, target in numbered.items():
            for _ in f.when(choice.value < 0):
                for _ in f.when(is_supported(f, target)):
                    choice.value = number
        atomic_store(kept, choice.value)
    f.ret(choice.value)
    return f
