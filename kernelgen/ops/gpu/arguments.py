"""A GPU kernel's parameters: any tensor maps, and then the slots of the argument block."""

from kernelgen.config import Matmul
from kernelgen.hardware.dtypes import POINTER, S64
from kernelgen.lang import Module, Value, View, gpu
from kernelgen.ops.program import Arguments


def define_kernel(
    module: Module, name: str, config: Matmul, threads: int, tensor_maps: int = 0
) -> tuple[Arguments, list[Value]]:
    """A new kernel's arguments, and the addresses of its tensor maps."""
    signature = config.signature()
    types = [POINTER if slot in signature.slots.values() else S64 for slot in range(signature.packed_slot)]
    f = gpu.kernel(module, name, types, threads, tensor_maps)
    slots = View(f.stack(8 * len(types)), S64)  # optimised away
    for slot, value in enumerate(f.args[tensor_maps:]):
        slots.set(slot, value)
    return Arguments(slots.pointer, signature), f.args[:tensor_maps]
