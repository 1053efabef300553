"""Between a KV cache as the option `cache` stores it, and the model's own type, in which callers give and get it."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.contract.caches import LARGEST_CODE, code_count, hadamard_block, row_bytes
from kernelgen_client.contract.frames import Described
from kernelgen_client.errors import ArgumentError
from kernelgen_client.models.tensors import as_feed, dtype_of


def retyped_caches(model: Mapping[str, Any]) -> dict[int, Described]:
    """For each output that is a cache of another type than the model's own, its input."""
    pasts = {x["output"]: model["inputs"][x["input"]] for x in model["caches"]}
    return {output: past for output, past in pasts.items() if "own" in past}


def own_outputs(model: Mapping[str, Any]) -> list[Described]:
    """The manifest's outputs, as a caller gets them."""
    outputs = list(model["outputs"])
    for place, past in retyped_caches(model).items():
        *outer, last = outputs[place]["shape"]
        outputs[place] = outputs[place] | {
            "dtype": past["own"]["dtype"],
            "shape": [*outer, past["own"]["size"] or last],
        }
    return outputs


def stored_shape(shape: tuple[int, ...], past: Described) -> tuple[int, ...]:
    size = past.get("own", {}).get("size")
    return (*shape[:-1], row_bytes(size)) if size and shape[-1:] == (size,) else shape


@cache
def _hadamard(size: int) -> Array:
    """H, without the rows of a head's padding."""
    block = np.ones((1, 1), np.float32)
    while len(block) < hadamard_block(size):
        block = np.block([[block, block], [block, -block]])
    return np.kron(np.eye(code_count(size) // len(block), dtype=np.float32), block)[:size]


def as_stored(feed: Any, past: Described) -> Array:
    """Reads what a caller feeds as this input of the manifest."""
    own = past.get("own", past)
    array = as_feed(past["name"], feed, dtype_of(own["dtype"]))
    size = own.get("size")
    with np.errstate(all="ignore"):  # unused slots may hold anything
        if size is None:
            return array.astype(dtype_of(past["dtype"]), copy=False)
        if array.shape[-1:] != (size,):
            raise ArgumentError(f"{past['name']}: expected heads of {size} elements, got the shape {list(array.shape)}")
        rotated = array.astype(np.float32, copy=False) @ _hadamard(size)
        steps = np.abs(rotated).max(-1, keepdims=True) / np.float32(LARGEST_CODE)
        rows = np.empty(stored_shape(array.shape, past), np.int8)
        rows[..., : code_count(size)] = np.nan_to_num(np.rint(rotated / steps), posinf=0, neginf=0)
        rows[..., code_count(size) :] = (steps / np.float32(hadamard_block(size))).view(np.int8)
    return rows


def as_own(stored: Array, past: Described) -> Array:
    """The cache that this input of the manifest takes, as the model declares it."""
    own = past.get("own", past)
    size = own.get("size")
    with np.errstate(all="ignore"):
        if size is not None:
            codes, scales = np.split(stored, [code_count(size)], -1)
            stored = codes.astype(np.float32) @ _hadamard(size).T * np.ascontiguousarray(scales).view(np.float32)
        return stored.astype(dtype_of(own["dtype"]), copy=False)
