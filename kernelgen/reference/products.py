"""matmul and brgemm."""

from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from kernelgen.config import Brgemm, Matmul
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.reference import epilogue
from kernelgen.reference.bounds import EPS, Expected
from kernelgen.reference.factors import Factor, rounding_error, rounds, sums_are_exact
from kernelgen.reference.formats import Arguments, Array, load, oriented
from kernelgen.reference.precision import precision_error


def product(config: Matmul | Brgemm, arguments: Arguments, dtype: DTypeLike) -> dict[str, Expected]:
    def read(name: str, granularity: str) -> Array:
        array = np.asarray(arguments[name], dtype)
        if granularity == "group":
            return array[np.arange(config.k or 0) // (config.weights.group or 1)]
        if granularity == "row":
            return array[..., None]
        return oriented(array, config.dst) if granularity == "full" else array

    factor = partial(Factor.of, read=read)
    if isinstance(config, Matmul):
        src = factor("src", config.src, load(arguments["src"], config.src, (config.m, config.k), dtype))
        stored = load(arguments["weights"], config.weights, (config.k, config.n), dtype)
        weights = factor("weights", config.weights, stored)
        value = src.real() @ weights.real()
        error = partial(_error, config, src, weights)
    else:
        src = factor("src", config.src, _blocks(config, arguments, "src", dtype))
        weights = factor("weights", config.weights, _blocks(config, arguments, "weights", dtype))
        kept = weights.scaled(src.scaled(config.beta * read("acc", "full"))) if config.beta else np.zeros((), dtype)
        live = _live_rows(config, arguments, len(src.stored))
        value = config.alpha * _without_padding(src.real() @ weights.real(), live).sum(0) + kept
        error = partial(_reduction_error, config, src, weights, live, kept)

    steps = epilogue.steps(read, config.bias, config.post_ops, config.dst)
    arrange = partial(oriented, operand=config.dst)
    return {"dst": Expected(value, error, steps, config.dst.dtype, arrange, loses_infinities=rounds(config))}


def _is_exact(config: Matmul | Brgemm) -> bool:
    plain = isinstance(config, Matmul) or (config.alpha == 1 and config.beta in (0, 1))
    return plain and sums_are_exact(config)


def _error(config: Matmul | Brgemm, src: Factor, weights: Factor) -> Array | float:
    if _is_exact(config):
        return 0
    error = rounding_error(np.matmul, src, weights)
    narrow_src = DTYPES[config.src.dtype].is_float and config.src.dtype != "f32"
    if narrow_src and (config.weights.dtype != config.src.dtype or config.weights.scale):
        error += 2.0**-6 * np.sqrt(src.real() ** 2 @ weights.real() ** 2)  # the weights may be rounded to 16 bits
    if rounds(config):
        error += precision_error(config.precision, src.real(), weights.real(), const=config.weights.const)
    if config.src.quantize and config.k:
        block = np.arange(config.k) // config.src.quantize
        largest = np.maximum.reduceat(abs(src.real()), range(0, config.k, config.src.quantize), -1)[..., block]
        error += 7 * np.sqrt((largest / 127) ** 2 / 12 @ weights.real() ** 2)  # standard deviations of rounding noise
    return error


def _reduction_error(config: Brgemm, src: Factor, weights: Factor, live: Array | None, kept: Array) -> Array | float:
    if _is_exact(config):
        return 0
    blocks = _without_padding(np.asarray(_error(config, src, weights)), live)
    return np.asarray(abs(config.alpha) * blocks.sum(0) + 8 * EPS * abs(kept))


def _live_rows(config: Brgemm, arguments: Arguments, count: int) -> Array | None:
    if not config.virtual_padding:
        return None
    top, bottom = (np.reshape(arguments[name], (count, 1, 1)) for name in ("pad_top", "pad_bottom"))
    rows = np.arange(config.m)[:, None]
    return np.asarray((rows >= top) & (rows < config.m - bottom))


def _without_padding(products: Array, live: Array | None) -> Array:
    return products if live is None else np.where(live, products, 0)


def _blocks(config: Brgemm, arguments: Arguments, name: str, dtype: DTypeLike) -> Array:
    """The blocks of src or weights, stacked and in logical order, whatever the addressing."""
    operand, shape = (config.src, (config.m, config.k)) if name == "src" else (config.weights, (config.k, config.n))
    rows, columns = shape[::-1] if operand.transposed else shape
    blocks = np.asarray(arguments[name], dtype)
    if config.addressing == "offset":
        index = np.asarray(arguments[f"{name}_offsets"])[:, None] + np.arange(rows * columns)
        # Padded rows may lie outside the array. They are dropped later, so any value will do.
        blocks = blocks.take(index, mode="clip") if blocks.size else np.zeros(index.shape, dtype)
    return oriented(blocks.reshape(len(blocks), rows, columns), operand)
