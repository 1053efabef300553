"""From a manifest's `launches` and an argument block to a function that starts the kernel."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_uint, c_uint64, c_void_p
from functools import lru_cache
from typing import Any, NamedTuple

from kernelgen_client.calling.arguments import Array, CheckedArgument, address_of
from kernelgen_client.calling.sizes import Sizes
from kernelgen_client.cuda.driver import Device, LaunchAttribute, LaunchConfig

Launch = Mapping[str, Any]
MAX_BLOCKS = 2**31 - 1

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_MAP_TYPES = {1: 0, 2: 1}  # the driver's unsigned type of so many bytes
_NO_INTERLEAVE, _SWIZZLE_128, _FETCH_256, _FILL_ZEROS = 0, 3, 3, 0
_PROGRAMMATIC_SERIALIZATION = 6


class MappedArray(NamedTuple):
    """An array as a tensor map describes it: three axes, the innermost first, and the outer two's strides in bytes."""

    address: int
    item_bytes: int
    sizes: Sequence[int]
    strides: Sequence[int]

    @classmethod
    def of(cls, argument: CheckedArgument, sizes: Sizes) -> "MappedArray":
        parameter = argument.parameter
        address, *given = argument.slots
        extents = list(reversed(parameter.concrete_shape(sizes)))
        if len(extents) == 2:
            extents.append(1)
        item_bytes = parameter.dtype.itemsize
        strides: list[int] = []
        span = extents[0] * item_bytes
        for axis in (1, 2):
            if extents[axis] == 1:  # no step is taken along it, and the driver still checks its stride
                strides.append(-(-span // 16) * 16)
            else:
                strides.append(given[-axis] * item_bytes if parameter.strided else span)
            span = strides[-1] * extents[axis]
        return cls(address, item_bytes, extents, strides)

    @property
    def is_possible(self) -> bool:
        """True if a tensor map can describe it. Indices are s32, and need room for a tile beyond the edge."""
        is_aligned = all(number % 16 == 0 for number in (self.address, *self.strides))
        lines_are_apart = self.strides[0] >= self.sizes[0] * self.item_bytes
        in_range = all(0 < size <= 2**30 for size in self.sizes) and all(0 < step < 2**40 for step in self.strides)
        return is_aligned and lines_are_apart and in_range

    def encode(self, device: Device, box: Sequence[int], destination: int) -> None:
        lines, length = box
        shape = (c_uint64 * 3)(*self.sizes), (c_uint64 * 2)(*self.strides), (c_uint * 3)(length, lines, 1)
        modes = (c_uint * 3)(1, 1, 1), _NO_INTERLEAVE, _SWIZZLE_128, _FETCH_256, _FILL_ZEROS
        dtype = _MAP_TYPES[self.item_bytes]
        device.driver.call("cuTensorMapEncodeTiled", destination, dtype, 3, self.address, *shape, *modes)


class Choice(NamedTuple):
    launch: Launch
    tiles: int
    mapped: list[MappedArray]


def choose(launches: Sequence[Launch], arguments: Mapping[str, CheckedArgument], sizes: Sizes) -> Choice:
    """The first launch that suits these arguments, or else the last."""
    values = {name: size.value for name, size in sizes.items()}
    for launch in launches:
        tiles = math.prod(-(-values.get(size, size) // step) for size, step in launch["grid"])
        if tiles < launch["least_blocks"] or any(values[name] < n for name, n in launch["least_sizes"].items()):
            continue
        mapped = [MappedArray.of(arguments[each["argument"]], sizes) for each in launch.get("tensor_maps", ())]
        if all(array.is_possible for array in mapped):
            return Choice(launch, tiles, mapped)
    return Choice(launch, tiles, [])


def starter(device: Device, function: int, choice: Choice, block: Array) -> Callable[[int], None]:
    """Make a function that launches the kernel on a given stream. It keeps no argument alive."""
    launch = choice.launch
    blocks = choice.tiles
    if not blocks:
        return lambda stream: None
    if cluster := launch.get("resident_cluster"):  # each cluster takes one tile after another
        blocks = min(blocks, max(device.multiprocessors // cluster, 1)) * cluster

    # The driver takes the address of each parameter. One buffer holds those addresses, the slots and the maps.
    count = len(choice.mapped) + len(block)
    buffer = (c_void_p * (count + len(block) + (_MAP_ALIGNMENT + _MAP_BYTES * len(choice.mapped)) // 8))()
    slots = ctypes.addressof(buffer) + 8 * count
    ctypes.memmove(slots, address_of(block), block.nbytes)
    first_map = -(-(slots + block.nbytes) // _MAP_ALIGNMENT) * _MAP_ALIGNMENT
    maps = [first_map + index * _MAP_BYTES for index in range(len(choice.mapped))]
    buffer[:count] = [*maps, *range(slots, slots + block.nbytes, 8)]
    if maps:
        with device.current():
            for array, described, address in zip(choice.mapped, launch["tensor_maps"], maps, strict=True):
                array.encode(device, described["box"], address)

    shape = blocks, 1, 1, launch["threads"], 1, 1, launch["shared_bytes"]
    if not launch.get("starts_early"):
        return lambda stream: device.call("cuLaunchKernel", function, *shape, stream, buffer, None)
    early = ctypes.pointer(LaunchAttribute(_PROGRAMMATIC_SERIALIZATION, value=1))

    @lru_cache(maxsize=4)
    def config(stream: int) -> Any:
        return ctypes.byref(LaunchConfig(*shape, stream, early, 1))

    return lambda stream: device.call("cuLaunchKernelEx", config(stream), function, buffer, None)
