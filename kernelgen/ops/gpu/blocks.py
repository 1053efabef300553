"""What a block of either kernel begins with: its arguments, and its tile of dst."""

from typing import NamedTuple

from kernelgen.config import Matmul
from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import Module, Value, View, ceil_div, gpu, minimum
from kernelgen.ops.program import Arguments

BAND = 8  # rows of tiles that are walked together, so that the blocks that run at one time share operands in L2


def define_kernel(
    module: Module, name: str, config: Matmul, threads: int, tensor_maps: int = 0
) -> tuple[Arguments, list[Value]]:
    """Adds a kernel, and returns its arguments and the addresses of its tensor maps, which are passed first."""
    signature = config.signature()
    types = [POINTER if slot in signature.slots.values() else S64 for slot in range(signature.packed_slot)]
    f = gpu.kernel(module, name, types, threads, tensor_maps)
    slots = View(f.stack(8 * len(types)), S64)  # optimised away
    for slot, value in enumerate(f.args[tensor_maps:]):
        slots.set(slot, value)
    return Arguments(slots.pointer, signature), f.args[:tensor_maps]


class Place(NamedTuple):
    """A tile's entry in the batch, and its first row and column."""

    entry: Value
    row: Value
    column: Value


class TileOrder:
    def __init__(self, m: Value, n: Value, tile_m: int, tile_n: int) -> None:
        self._tile_m, self._tile_n = tile_m, tile_n
        self._down = m.f.value(ceil_div(m, tile_m)).to(S32)
        self._across = n.f.value(ceil_div(n, tile_n)).to(S32)
        self.per_entry = self._down * self._across

    def place(self, number: Value) -> Place:
        entry = number // self.per_entry
        number = number - entry * self.per_entry
        first = number // self._across // BAND * BAND
        height = minimum(self._down - first, BAND)
        within = number - first * self._across
        row = (first + within % height).to(S64) * self._tile_m
        return Place(entry.to(S64), row, (within // height).to(S64) * self._tile_n)
