"""The entry that tells a C program whether this CPU can run the kernel. It uses baseline instructions only."""

from collections.abc import Iterable

from kernelgen.hardware.dtypes import S32
from kernelgen.hardware.targets import Target
from kernelgen.lang import Function, Module, Value
from kernelgen.runtime.system import cpus
from kernelgen_client.contract.cpus import REQUIREMENTS, CpuRegister, Requirement, is_met


def define_test(module: Module, name: str, target: Target, *, export: bool = False) -> Function:
    """Each register is read once, since a virtual machine takes microseconds to answer."""
    f = module.function(name, [], S32, export=export, baseline=True)
    contents: dict[CpuRegister, Value] = {}
    for requirement in _merged(target.instructions):
        register = requirement[0]
        if register not in contents:
            contents[register] = cpus.read_register(f, register)
        _require(is_met(requirement, contents[register]))
    if "amx-tile" in target.instructions:
        _require(cpus.request_tiles(f))
    f.ret(1)
    return f


def _merged(features: Iterable[str]) -> Iterable[Requirement]:
    """The features' requirements in order, with one for all flags of a register and one for each other field."""
    merged: dict[tuple[CpuRegister, int | None], Requirement] = {}
    for feature in features:
        for register, mask, least in REQUIREMENTS[feature]:
            are_flags = mask == least
            key = register, None if are_flags else mask
            _, other_mask, other_least = merged.get(key, (register, 0, 0))
            mask |= other_mask
            merged[key] = register, mask, mask if are_flags else max(least, other_least)
    return merged.values()


def _require(condition: Value) -> None:
    for _ in condition.f.when(~condition):
        condition.f.ret(0)
