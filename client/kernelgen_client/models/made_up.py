"""Inputs and weights for timing a model, where the user gives none. They are the same each time."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError
from kernelgen_client.models.tensors import dtype_of

Declared = Mapping[str, Any]  # an input or a weight of a graph config

BATCH = 1
LENGTH = 128
SIDE = 224  # of an image


def feeds(
    inputs: Mapping[str, Declared],
    given: Mapping[str, Array],
    sizes: Mapping[str, int],
    config: Mapping[str, Any],
    tables: Mapping[str, Sequence[int]],
) -> dict[str, Array]:
    """Complete the `given` inputs with made-up ones. `tables` has the shape of each weight."""
    shapes = _shapes(inputs, given, sizes, config.get("sizes", {}))
    longest = max((size for shape in shapes.values() for size in shape[1:2]), default=1)
    rows = {
        node["inputs"][1]: min(tables[node["inputs"][0]][:1], default=1)
        for node in config["nodes"]
        if node["op"] == "Gather" and len(node.get("inputs", ())) == 2 and node["inputs"][0] in tables
        if not node.get("attributes", {}).get("axis")
    }
    made = {name: _input(x, shapes[name], rows.get(name), longest) for name, x in inputs.items() if name not in given}
    return {**given, **made}


def free_sizes(inputs: Mapping[str, Declared]) -> dict[tuple[str, int], list[str]]:
    """The names of each free size, by its input and axis: its own if it has one, and then one such as `x[0]`."""
    return {
        (name, axis): [size, f"{name}[{axis}]"] if size else [f"{name}[{axis}]"]
        for name, x in inputs.items()
        for axis, size in enumerate(x["shape"] or ())
        if not isinstance(size, int)
    }


def _shapes(
    inputs: Mapping[str, Declared], given: Mapping[str, Array], sizes: Mapping[str, int], hints: Mapping[str, Any]
) -> dict[str, list[int]]:
    for name, x in inputs.items():
        if x["shape"] is None and name not in given:
            raise ArgumentError(f"the model does not declare the rank of {name!r}: give that input")
    free = free_sizes(inputs)
    if unknown := sizes.keys() - {alias for aliases in free.values() for alias in aliases}:
        known = ", ".join(dict.fromkeys(aliases[0] for aliases in free.values())) or "none"
        raise ArgumentError(f"{min(unknown)}: no such size; the model's free sizes are {known}")
    chosen = dict(sizes)
    for (name, axis), aliases in free.items():
        if name in given and axis < given[name].ndim:
            actual = given[name].shape[axis]
            for alias in aliases:
                if sizes.get(alias, actual) != actual:
                    raise ArgumentError(f"{alias} is to be {sizes[alias]}, but it is {actual} in the given {name!r}")
            chosen.setdefault(aliases[0], actual)

    def size(name: str, axis: int) -> int:
        shape = inputs[name]["shape"]
        aliases = free.get((name, axis))
        if not aliases:
            return int(shape[axis])
        hint = hints.get(aliases[0], {})
        usual = hint.get("typical") or _usual_size(aliases[0], shape, axis)
        chosen.setdefault(aliases[0], max(hint.get("min", 0), min(usual, hint.get("max", usual))))
        return chosen.get(aliases[-1], chosen[aliases[0]])

    return {
        name: list(given[name].shape) if name in given else [size(name, axis) for axis in range(len(x["shape"]))]
        for name, x in inputs.items()
    }


def _usual_size(name: str, shape: Sequence[Any], axis: int) -> int:
    is_state = len(shape) == 3 and axis == 1 and isinstance(shape[0], int) and shape[0] > 1  # an RNN's, by layer
    if axis == 0 or is_state or "batch" in name.lower():
        return BATCH
    return LENGTH if len(shape) < 4 else SIDE


def _random(declared: Declared) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(ascii(declared["name"]).encode()))


def _input(declared: Declared, shape: list[int], rows: int | None, longest: int) -> Array:
    """An integer is safe only where its meaning shows: in its name, or in the table whose `rows` it picks."""
    name = declared["name"].lower()
    random = _random(declared)
    array = _empty(declared, shape)
    if "mask" in name or declared["dtype"] == "bool":
        array[...] = 1
    elif "f" in declared["dtype"]:
        array[...] = random.random(shape, np.float32)
    elif "position" in name and shape:
        array[...] = np.arange(shape[-1])
    elif "len" in name:
        array[...] = min(longest, np.iinfo(array.dtype).max)
    elif rows or array.itemsize == 1:
        array[...] = random.integers(min(rows or 256, np.iinfo(array.dtype).max + 1), size=shape)
    else:
        array[...] = 1
    return array


def weight(declared: Declared) -> Array:
    """Vectors are positive, as a variance must be, and larger weights keep a product near its input's size."""
    shape = declared["shape"]
    random = _random(declared)
    array = _empty(declared, shape)
    if "f" not in declared["dtype"]:
        array[...] = random.integers(2, size=shape)
    elif len(shape) < 2:
        array[...] = random.uniform(0.5, 1.5, shape)
    else:
        array[...] = random.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]) or 1)
    return array


def _empty(declared: Declared, shape: Sequence[int]) -> Array:
    try:
        return np.empty(shape, dtype_of(declared["dtype"]))
    except (ValueError, MemoryError):
        raise ArgumentError(f"no memory can hold {declared['name']!r} with the shape {list(shape)}") from None
