"""The short way into a program, for the calls after the first whose feeds are arrays of the right types.

A small model runs in a microsecond, and checking its feeds in Python would take ten. The runtime's `bind` does that.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kernelgen_client.calling import native_entry
from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.contract.frames import Described
from kernelgen_client.loading.runtime import Runtime
from kernelgen_client.models.tensors import dtype_of

Bind = Callable[[dict[str, Any]], list[Array] | bool | None]  # `kernelgen/runtime/repeating.py` says what each means


def can_repeat(model: Mapping[str, Any], runtime: Runtime) -> bool:
    """Stored code may be too old. An output that must be copied afterwards takes the long way."""
    is_recent = "bind" in runtime.entries and "unwanted" in model["host"]
    return is_recent and all(x["given"] for x in model["outputs"]) and native_entry.is_usable()


def binder(model: Mapping[str, Any], runtime: Runtime, frame: int) -> Bind:
    """The function for the frame at that address, whose registers hold the free sizes."""
    keeps: list[object] = [model]

    def kept(words: Any) -> int:
        array = np.array(words, np.int64)
        keeps.append(array)
        return address_of(array)

    def record(tensor: Described) -> list[int]:
        shape = [size if isinstance(size, int) else ~size["register"] for size in tensor["shape"]]
        bounds = [[size, size] if isinstance(size, int) else size.get("bounds", [0, 0]) for size in tensor["shape"]]
        fields = {"name": id(tensor["name"]), "dtype": id(dtype_of(tensor["dtype"])), "register": tensor["address"]}
        return runtime.record(
            "FrameTensor", fields | {"ndim": len(shape), "shape": kept(shape), "bounds": kept(bounds)}
        )

    call = {
        "state": runtime.state,
        "frame": frame,
        "tensors": kept([record(x) for x in (*model["inputs"], *model["outputs"])]),
        "inputs": len(model["inputs"]),
        "outputs": len(model["outputs"]),
        "none": id(None),
        "array_type": id(np.ndarray),
        "PyArray_Empty": native_entry.pyarray_empty(),
    }
    return native_entry.native_function(runtime, "bind", runtime.record("RepeatedCall", call), keeps)


def made_dense(feeds: Mapping[str, Any]) -> dict[str, Any]:
    """With a copy of each array that is not contiguous, as the rows of a data frame are not."""
    return {name: x.copy() if type(x) is np.ndarray and not x.flags.c_contiguous else x for name, x in feeds.items()}
