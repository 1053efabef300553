"""Asking for the CPU's features without a library, as a kernel's `supported` entry must."""

from kernelgen.hardware.dtypes import S64
from kernelgen.lang import Function, Value
from kernelgen.lang.system import call_machine_code
from kernelgen_client.contract import linux
from kernelgen_client.contract.cpus import READERS, CpuRegister

_ARCH_PRCTL = (
    b"\xb8" + linux.SYSTEM_CALLS["x86_64"]["arch_prctl"].to_bytes(4, "little")  # mov eax, its number
    + b"\x0f\x05"  # syscall
    + b"\xc3"  # ret
)  # fmt: skip


def read_register(f: Function, register: CpuRegister) -> Value:
    """Arm's identification registers are privileged, and Linux emulates their reading."""
    reader, arguments = register
    return call_machine_code(f, reader, READERS[reader], S64, *arguments)


def request_tiles(f: Function) -> Value:
    """Asks for AMX's registers, and says whether the process may use them."""
    return call_machine_code(f, "arch_prctl", _ARCH_PRCTL, S64, *linux.REQUEST_TILES).eq(0)
