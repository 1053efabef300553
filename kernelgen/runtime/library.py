"""The client's native half, generated like a kernel: the thread pool, the entry that Python calls, a checksum."""

from kernelgen.hardware.targets import Target
from kernelgen.lang import Module
from kernelgen.runtime.checksum import define_checksum
from kernelgen.runtime.entry import define_entry
from kernelgen.runtime.pool import define_execute


def generate(target: Target, prefix: str) -> str:
    module = Module(target)
    define_entry(module, f"{prefix}_enter", define_execute(module, f"{prefix}_execute")[1])
    define_checksum(module, f"{prefix}_checksum")
    return module.text()
