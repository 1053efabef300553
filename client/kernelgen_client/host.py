"""Which targets this process can run. The CPU is asked, since /proc/cpuinfo is wrong under emulators."""

import ctypes
import os
import struct
from functools import cache

from kernelgen_client import system
from kernelgen_client.contract import cpus
from kernelgen_client.contract.cpus import EAX, EBX, ECX, EDX, FEATURES, CpuRegister, cpuid
from kernelgen_client.errors import LoadError
from kernelgen_client.loading.memory import Code

AMX_SWITCH = "KERNELGEN_ENABLE_AMX"
# For each CPU target, the one that all targets of its architecture include.
BASES = {name: list(targets)[-1] for targets in FEATURES.values() for name in targets}


def host_targets() -> list[str]:
    """The CPU targets that this process can run, best first."""
    return [target for target in FEATURES[system.architecture()] if not _obstacle(target)]


def base_target() -> str:
    """The target that every other one of this architecture includes."""
    return list(FEATURES[system.architecture()])[-1]


def require(target: str) -> None:
    """Raises LoadError unless this process can run the target."""
    if obstacle := _obstacle(target):
        runs = ", ".join(host_targets()) or "none"
        raise LoadError(f"cannot run the target {target}: {obstacle} (targets that run here: {runs})")


@cache
def cpu_model() -> str:
    """A name for the kind of core, such as `AuthenticAMD-25-17`, under which tuned schedules are kept."""
    if system.architecture() == "x86_64":
        letters = struct.pack("<3I", *(_read(cpuid(0, 0, word)) for word in (EBX, EDX, ECX)))
        vendor = "".join(filter(str.isalnum, letters.decode("ascii", "ignore")))
        version = _read(cpuid(1, 0, EAX))
        family = (version >> 8 & 0xF) + (version >> 20 & 0xFF)
        model = version >> 4 & 0xF | version >> 12 & 0xF0
        return f"{vendor}-{family}-{model}"
    core = system.arm_core_id()
    if core is None:
        return "aarch64"
    return f"aarch64-{core >> 24 & 0xFF:02x}-{core >> 4 & 0xFFF:03x}"


def _obstacle(target: str) -> str | None:
    needed = FEATURES[system.architecture()].get(target)
    if needed is None:
        return f"it is not a CPU target of {system.architecture()}"
    if missing := [feature for feature in needed if not _has(feature)]:
        return f"this CPU or system lacks {', '.join(missing)}"
    if target == "amx" and os.environ.get(AMX_SWITCH, "").strip().lower() in ("0", "false", "no", "off"):
        return f"{AMX_SWITCH} turns it off"
    if target == "amx" and not system.request_tiles():
        return "Linux does not permit this process to use the tile registers"
    return None


@cache
def _has(feature: str) -> bool:
    return all(cpus.is_met(requirement, _read(requirement[0])) for requirement in cpus.REQUIREMENTS[feature])


@cache
def _read(register: CpuRegister) -> int:
    if not system.may_read_cpu_registers():
        return 0
    reader, arguments = register
    prototype = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_int64] * len(arguments))
    return int(prototype(_mapped(reader).address)(*arguments))


@cache
def _mapped(reader: str) -> Code:
    return Code(cpus.READERS[reader])
