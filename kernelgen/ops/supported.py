"""The entry that tells a C program whether this CPU can run the kernel. It uses baseline instructions only."""

import functools
import operator

from kernelgen.hardware.dtypes import S32
from kernelgen.hardware.targets import Target
from kernelgen.lang import Function, Module, Value
from kernelgen.runtime.system import cpus
from kernelgen_client.contract.cpus import REQUIREMENTS, CpuRegister, Requirement


def define(module: Module, prefix: str) -> None:
    define_test(module, f"{prefix}_supported", module.target, export=True)


def define_test(module: Module, name: str, target: Target, *, export: bool = False) -> Function:
    """Each register is read once, since a virtual machine takes microseconds to answer."""
    f = module.function(name, [], S32, export=export, baseline=True)
    by_register: dict[CpuRegister, list[Requirement]] = {}
    for requirement in dict.fromkeys(each for feature in target.instructions for each in REQUIREMENTS[feature]):
        by_register.setdefault(requirement.register, []).append(requirement)
    for register, requirements in by_register.items():
        content = cpus.read_register(f, register)
        _require(functools.reduce(operator.and_, (each.is_met_by(content) for each in requirements)))
    if "amx-tile" in target.instructions:
        _require(cpus.request_tiles(f))
    f.ret(1)
    return f


def _require(condition: Value) -> None:
    for _ in condition.f.when(~condition):
        condition.f.ret(0)
