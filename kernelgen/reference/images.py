"""conv2d and shuffle."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from kernelgen.config import Conv2d, Shuffle
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.reference import epilogue
from kernelgen.reference.bounds import Expected
from kernelgen.reference.factors import Factor, rounding_error, rounds, sums_are_exact
from kernelgen.reference.formats import Arguments, Array, from_layout, to_layout
from kernelgen.reference.precision import precision_error

NEAR_IN_2D, NEAR_IN_1D = 3, 8  # the outputs of a tile lie at most so far apart along an axis
WINOGRAD_GAIN = 2  # by which its transforms may amplify what the level allows a direct sum


def conv2d(config: Conv2d, arguments: Arguments, dtype: DTypeLike) -> dict[str, Expected]:
    def read(name: str, granularity: str) -> Array:
        array = np.asarray(arguments[name], dtype)
        if granularity == "full":
            return from_layout(array, config.layout, config.out_channels)
        return array[:, None, None] if granularity == "channel" else array

    def read_for_weights(name: str, _granularity: str) -> Array:
        return np.asarray(arguments[name], dtype).reshape(-1, 1, 1, 1)

    images = from_layout(np.asarray(arguments["src"], dtype), config.layout, config.channels)
    src = Factor.of("src", config.src, images, read)
    weights = Factor.of("weights", config.weights, np.asarray(arguments["weights"], dtype), read_for_weights)
    value = _convolve(config, src.real(), weights.real())

    def error() -> Array | float:
        if DTYPES[config.src.dtype].is_integer:
            return 0 if sums_are_exact(config) else rounding_error(partial(_convolve, config), src, weights)
        finite = value[np.isfinite(value)]
        rms = float(np.sqrt(np.mean(finite**2))) if finite.size else 0
        if finite.size < 16:  # too few to tell the data's size: they may all have cancelled
            row = np.sqrt(np.sum(weights.real() ** 2) / max(config.out_channels, 1))
            rms = max(rms, float(abs(src.scaled(row))) / 10)
        exact = rms * (3e-5 if config.algorithm in ("direct", "winograd_2x3") else 3e-4)
        return exact + _precision_error(config, src.real(), weights.real()) if rounds(config) else exact

    steps = epilogue.steps(read, config.bias, config.post_ops, config.dst)
    arrange = partial(to_layout, layout=config.layout)
    return {"dst": Expected(value, error, steps, config.dst.dtype, arrange, loses_infinities=rounds(config))}


def _precision_error(config: Conv2d, src: Array, weights: Array) -> Array:
    """Bounds each output as a product of its window. Winograd's error follows the largest of the windows nearby."""
    error = _convolve(config, src, weights, partial(precision_error, config.precision))
    if config.algorithm == "direct":
        return error
    steps = config.dilation if config.kernel[0] == 1 else (1, 1)
    reaches = (0 if config.kernel[0] == 1 else NEAR_IN_2D, NEAR_IN_1D if config.kernel[0] == 1 else NEAR_IN_2D)
    for axis, step, reach in zip((2, 3), steps, reaches, strict=True):
        margins = [(reach * step,) * 2 if each == axis else (0, 0) for each in range(4)]
        if error.size:
            error = sliding_window_view(np.pad(error, margins), 2 * reach * step + 1, axis)[..., ::step].max(-1)
    return WINOGRAD_GAIN * error


def _convolve(
    config: Conv2d, src: Array, weights: Array, multiply: Callable[[Array, Array], Array] = np.matmul
) -> Array:
    """Computes one matrix product for each group, over a copy of every window."""
    top, left, bottom, right = config.padding
    stride_h, stride_w = config.stride
    dilation_h, dilation_w = config.dilation
    kernel_h, kernel_w = config.kernel
    groups = config.groups
    padded = np.pad(src, [(0, 0), (0, 0), (top, bottom), (left, right)])
    reach = (dilation_h * (kernel_h - 1) + 1, dilation_w * (kernel_w - 1) + 1)
    windows = sliding_window_view(padded, reach, (2, 3))[:, :, ::stride_h, ::stride_w, ::dilation_h, ::dilation_w]
    height, width = windows.shape[2:4]
    depth = weights.shape[1] * kernel_h * kernel_w
    columns = windows.transpose(0, 1, 4, 5, 2, 3).reshape(len(src), groups, depth, height * width)
    matrices = weights.reshape(groups, config.out_channels // groups, depth)
    value = multiply(columns.swapaxes(-1, -2), matrices.swapaxes(-1, -2)).swapaxes(-1, -2)
    return value.reshape(len(src), config.out_channels, height, width)


def shuffle(config: Shuffle, arguments: Arguments) -> Array:
    channels = config.channels
    order = np.arange(channels).reshape(config.groups, channels // config.groups).T.ravel()
    src = from_layout(np.asarray(arguments["src"]), config.layout, channels)
    return np.ascontiguousarray(to_layout(src[:, np.argsort(order) if config.inverse else order], config.layout))
