"""Makes random arguments for a kernel from its manifest, and compares two kernels' results."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array, Parameter
from kernelgen_client.calling.sizes import KnownSize, SizeRules
from kernelgen_client.errors import ArgumentError

Sizes = Mapping[str, int | Sequence[int]]

# The relative difference allowed, by the bytes of an element: one rounding step or, for f32, Winograd's error.
_FLOAT_TOLERANCE = {8: 1e-6, 4: 1e-3, 2: 2**-6, 1: 2**-2}


def size_sets(manifest: Mapping[str, Any], sizes: Sizes) -> list[dict[str, int]]:
    """Return the sets of runtime sizes to tune at: those given, and usual values for the others."""
    config = manifest["config"]
    rules = SizeRules(manifest)
    free = [name for name in manifest["sizes"] if not name.endswith("_size") and name not in rules.derived]
    if unknown := sizes.keys() - free:
        known = ", ".join(free) or "none"
        raise ArgumentError(f"{unknown.pop()}: not a runtime size of this config, which has {known}")
    return in_step({name: sizes.get(name, _usual_values(config, rules, name)) for name in free})


def in_step(sizes: Sizes) -> list[dict[str, int]]:
    """Zip the lists of values. A shorter list repeats its last value."""
    values = {name: np.atleast_1d(each).tolist() for name, each in sizes.items()}
    for name, row in values.items():
        if not row or not all(type(value) is int and value > 0 for value in row):
            raise ArgumentError(f"{name}: expected a size of at least 1, or a list of them, not {sizes[name]!r}")
    count = max(map(len, values.values()), default=1)
    return [{name: row[min(index, len(row) - 1)] for name, row in values.items()} for index in range(count)]


def _usual_values(config: Mapping[str, Any], rules: SizeRules, name: str) -> list[int]:
    """Return the config's typical value, or else a guess that is moved inside the size's bounds."""
    if typical := config.get("sizes", {}).get(name, {}).get("typical"):
        return [typical]
    guesses = {"m": [1, 16, 128], "k": [256], "hidden": [256], "h": [56], "w": [56]}
    guesses["n"] = [256] if "k" in config else [1, 4]  # a product's columns, or a number of images
    low, high = rules.bounds.get(name, (0, sys.maxsize))
    return list(dict.fromkeys(min(max(value, low), high) for value in guesses.get(name, [1, 8])))


def random_arguments(manifest: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    """Make every argument of a call, outputs included. Const ones are the same for all sizes."""
    config = manifest["config"]
    blocks = {}  # the elements of one block, in the flat arrays that offsets point into
    if config.get("addressing") == "offset":
        blocks = {"src": config["m"] * config["k"], "weights": config["k"] * config["n"]}
        sizes = {**sizes, **{f"{name}_size": sizes["count"] * block for name, block in blocks.items()}}
    known = {name: KnownSize(value, "sizes") for name, value in sizes.items()}
    SizeRules(manifest).apply(known, "sizes")
    arguments: dict[str, Any] = {}
    for index, parameter in enumerate(map(Parameter, manifest["arguments"])):
        shape = parameter.concrete_shape(known)
        try:
            array = _draw(np.random.default_rng(index), parameter, shape)
        except ValueError:  # NumPy cannot even describe it
            raise parameter.error(f"the shape {shape} is too large for an array") from None
        arguments[parameter.name] = list(array) if parameter.is_list else array
    return arguments | {f"{name}_offsets": np.arange(sizes["count"]) * block for name, block in blocks.items()}


def _draw(rng: np.random.Generator, parameter: Parameter, shape: tuple[int, ...]) -> Array:
    name, dtype = parameter.name, parameter.dtype
    if name.endswith("_zero_point") or name in ("pad_top", "pad_bottom"):
        return np.zeros(shape, dtype)
    if name.endswith("_scale"):
        return np.asarray(rng.uniform(0.02, 0.04, shape), dtype)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(0, 256, shape, np.uint8)).astype(dtype)
    # Small weights keep sums in range, and a recurrence from amplifying rounding.
    spread = 0.5 / math.sqrt(max(shape, default=1) or 1) if name.startswith("weights") else 1
    return np.asarray(rng.standard_normal(shape, np.float32) * spread, dtype)


def agree(expected: Array, got: Array) -> bool:
    """True if the two differ only as two orders of summation may."""
    dtype = expected.dtype
    expected, got = expected.astype(np.float64), got.astype(np.float64)
    if dtype.kind in "iu":
        return bool(np.allclose(got, expected, rtol=1e-5, atol=1))
    finite = expected[np.isfinite(expected)]
    rms = math.sqrt(np.mean(finite**2)) if finite.size else 0
    relative = _FLOAT_TOLERANCE[dtype.itemsize]
    absolute = _FLOAT_TOLERANCE[4] * rms
    return bool(np.allclose(got, expected, relative, absolute, equal_nan=True))


def outputs_agree(expected: Sequence[Array], got: Sequence[Array]) -> bool:
    """Compare two builds of a model. Bytes may be rounded codes; other integers and booleans must be equal."""

    def alike(a: Array, b: Array) -> bool:
        is_exact = a.dtype.kind == "b" or (a.dtype.kind in "iu" and a.itemsize > 1)
        return a.shape == b.shape and (np.array_equal(a, b) if is_exact else agree(a, b))

    return all(map(alike, expected, got))
