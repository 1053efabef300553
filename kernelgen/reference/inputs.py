"""Random arguments that are valid for a config, sized so that results stay in every type's useful range."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelgen.config import Binary, Brgemm, Config, Conv2d, Matmul, Operand, Rnn, RnnPostgemm, Shuffle
from kernelgen.config.signature import Argument
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.reference.formats import NUMPY_TYPES, Array, from_layout, oriented, store, to_layout

# They differ from one another, so that a mix-up shows.
DEFAULT_SIZES = {"m": 5, "n": 7, "k": 26, "batch": 2, "steps": 4, "hidden": 37, "count": 3, "d": 3, "h": 11, "w": 13}


def example(config: Config, seed: int = 0, **sizes: int) -> dict[str, Any]:
    """Every input of a call, and dst if it is read. `sizes` gives runtime sizes; others get small defaults."""
    signature = config.signature()
    rng = np.random.default_rng(seed)
    sizes = signature.with_derived(_free_sizes(config, sizes))
    if isinstance(config, Brgemm):
        sizes["src_size"] = sizes["count"] * config.m * config.k
        sizes["weights_size"] = sizes["count"] * config.k * config.n

    spreads = _spreads(config, sizes)
    arguments = {}
    for argument in signature.arguments:
        if argument.role != "output":
            shape = tuple(sizes[size] if isinstance(size, str) else size for size in argument.shape)
            arguments[argument.name] = _draw(rng, config, argument, shape, spreads.get(argument.name, 1))

    if isinstance(config, Brgemm):
        return arguments | _addressed(rng, config, arguments, sizes["count"])
    if isinstance(config, Conv2d | Shuffle):  # lanes past c are ignored, so they get a value that would show
        logical = from_layout(arguments["src"], config.layout, config.channels)
        arguments["src"] = np.ascontiguousarray(to_layout(logical, config.layout, _poison(logical)))
    return arguments


def _free_sizes(config: Config, given: Mapping[str, int]) -> dict[str, int]:
    free = config.free_sizes
    if unknown := given.keys() - free:
        raise ValueError(f"{min(unknown)} is not a runtime size of this config, which has: {', '.join(free) or 'none'}")
    sizes = {name: given.get(name, DEFAULT_SIZES[name]) for name in free}
    for name, (low, high) in config.signature().bounds.items():
        if name in given and not low <= given[name] <= high:
            raise ValueError(f"{name} is {given[name]}, and this config needs it to be from {low} to {high}")
        sizes[name] = min(max(sizes[name], low), high)
    return sizes


def _spreads(config: Config, sizes: Mapping[str, int]) -> dict[str, float]:
    """The typical magnitude of those float arguments for which it is not 1."""
    if isinstance(config, Matmul | Brgemm | Conv2d):
        unit = max(_depth(config, sizes), 1) ** -0.5
        return {
            "weights": 1 if config.weights.scale else unit,
            "src_scale": _step(config.src),
            "weights_scale": _step(config.weights) * unit,
            "dst_scale": 1 / 32,
        }
    if isinstance(config, RnnPostgemm):
        return {"src": 3, "src_scale": 1e-3 if config.src.dtype == "s32" else 1, "dst_scale": 1 / 32}
    if isinstance(config, Rnn):
        ih, hh = max(config.input, 1) ** -0.5, max(config.hidden, 1) ** -0.5 / 2
        return {"weights_ih": ih, "weights_hh": hh, "bias_ih": 0.3, "bias_hh": 0.3}
    return {}


def _depth(config: Matmul | Brgemm | Conv2d, sizes: Mapping[str, int]) -> int:
    """The number of products in each sum."""
    if isinstance(config, Conv2d):
        return config.channels // config.groups * math.prod(config.kernel)
    return sizes["k"] if config.k is None else config.k


def _step(operand: Operand) -> float:
    """The scale that brings an operand's stored values to about 1."""
    dtype = DTYPES[operand.dtype]
    return 4 / 2.0**dtype.bits if dtype.is_integer else 1


def _draw(rng: np.random.Generator, config: Config, argument: Argument, shape: tuple[int, ...], spread: float) -> Array:
    dtype = DTYPES[argument.dtype]
    users_own = any(isinstance(step, Binary) and step.arg == argument.name for step in getattr(config, "post_ops", ()))
    owner, _, part = ("", "", "") if users_own else argument.name.partition("_")
    if part == "scale":
        return store(rng.uniform(0.5, 1.5, shape) * spread, dtype.name)
    if dtype.is_float:
        return store(rng.standard_normal(shape, np.float32) * spread, dtype.name)
    values = DTYPES[getattr(config, owner).dtype] if part == "zero_point" else dtype
    low, high = (values.low, values.high) if values.bits < 32 else (-3000, 3000)
    margin = (high - low) // 4 if part == "zero_point" else 0
    return np.asarray(rng.integers(low + margin, high - margin, shape, NUMPY_TYPES[dtype.name], endpoint=True))


def _poison(like: Array) -> float:
    return 99 if like.dtype.kind in "iu" else np.nan


def _addressed(rng: np.random.Generator, config: Brgemm, arguments: Mapping[str, Array], count: int) -> dict[str, Any]:
    """The arguments that say where the blocks are and which of their rows count."""
    changed: dict[str, Any] = {}
    order = {name: rng.permutation(count) for name in ("src", "weights")}
    if config.virtual_padding:
        top, bottom = rng.integers(0, config.m // 2 + 1, (2, count), "i4")
        changed |= {"pad_top": top, "pad_bottom": bottom}
        blocks = oriented(arguments["src"].reshape(count, *config.src.stored((config.m, config.k))), config.src)
        for index, place in enumerate(order["src"] if config.addressing == "offset" else range(count)):
            blocks[place, : top[index]] = blocks[place, config.m - bottom[index] :] = _poison(blocks)
    for name, side in (("src", config.m), ("weights", config.n)):
        if config.addressing == "offset":
            changed[f"{name}_offsets"] = order[name] * side * config.k
        elif config.addressing == "address":
            changed[name] = list(arguments[name])
    return changed
