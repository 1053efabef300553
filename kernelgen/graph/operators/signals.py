"""Fourier transforms: Cooley and Tukey's, whose small transforms are products, and Bluestein's for a large prime."""

import math

from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.reductions import precise
from kernelgen.graph.operators.shapes import natural, shape_from
from kernelgen.graph.primitives import concat, full, iota, is_zero, pad, take_along, where
from kernelgen.graph.products import matmul
from kernelgen.graph.values import known_integers
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import GraphBuilder, Tensor
from kernelgen.ir.views import expand_to, move_axis, narrow, normal_axis, pick, reshape, transposed, unsqueeze

LARGEST_RADIX = 64
Complex = tuple[Tensor, Tensor]


def _roots(turns: Tensor, period: Size, dtype: str) -> Complex:
    """exp(−2πi × turns / period)."""
    angle = (turns % period).to("f64") / period * (-2 * math.pi)
    return angle.apply("cos").to(dtype), angle.apply("sin").to(dtype)


def _table(builder: GraphBuilder, rows: Size, columns: Size, period: Size, dtype: str) -> Complex:
    return _roots(iota(builder, rows, 0, 2) * iota(builder, columns, 1, 2), period, dtype)


def _times(x: Complex, y: Complex) -> Complex:
    return x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]


def _resized(x: Tensor, length: Size) -> Tensor:
    """Truncates the last axis, or pads it with zeros."""
    zeros: list[Size] = [0] * x.rank
    return narrow(pad(x, zeros, [*zeros[1:], algebra.larger(length - x.shape[-1], 0)]), -1, 0, length)


def _direct(x: Complex) -> Complex:
    real, imaginary = x
    size = real.shape[-1]
    cos, sin = _table(real.builder, size, size, size, real.dtype)
    if is_zero(imaginary):
        return matmul(real, cos), matmul(real, sin)
    return matmul(real, cos) - matmul(imaginary, sin), matmul(real, sin) + matmul(imaginary, cos)


def _in_two(x: Complex, factors: list[Size]) -> Complex:
    """One step of Cooley and Tukey's: transforms of the first factor's length, and then of the rest's."""
    builder, shape = x[0].builder, x[0].shape
    first, second = factors[0], algebra.product(factors[1:])
    real, imaginary = (transposed(reshape(part, (algebra.product(shape[:-1]), first, second))) for part in x)
    real, imaginary = _times(_direct((real, imaginary)), _table(builder, second, first, first * second, real.dtype))
    real, imaginary = transform((transposed(real), transposed(imaginary)), factors[1:])
    return reshape(transposed(real), shape), reshape(transposed(imaginary), shape)


def _by_convolution(x: Complex) -> Complex:
    """Bluestein's, for any length. If the call decides that, the padded length is four equal factors."""
    builder, size, dtype = x[0].builder, x[0].shape[-1], x[0].dtype
    if isinstance(size, int):
        factors: list[Size] = [1 << (2 * size - 2).bit_length()]
    else:
        root = builder.scalar(2 * size, "f64").apply("sqrt").apply("sqrt").apply("ceil").apply("max", 1)
        factors = shape_from(root.to("s64")) * 4
    length = algebra.product(factors)
    step = iota(builder, length)
    distance = step.apply("min", length - step)
    cos, sin = _roots(distance * distance, 2 * size, dtype)
    chirp = _roots(iota(builder, size) * iota(builder, size), 2 * size, dtype)
    real, imaginary = (_resized(part, length) for part in _times(x, chirp))
    kernel = transform((where(distance < size, cos, 0), where(distance < size, -sin, 0)), factors)
    real, imaginary = _times(transform((real, imaginary), factors), kernel)
    imaginary, real = transform((imaginary, real), factors)  # with its parts swapped, the transform is the inverse
    return _times((_resized(real, size) / length, _resized(imaginary, size) / length), chirp)


def transform(x: Complex, factors: list[Size] | None = None) -> Complex:
    """Computes the DFT along the last axis. `factors` are those of a length that the call decides."""
    size = x[0].shape[-1]
    if not isinstance(size, int):
        if factors is None:
            return _by_convolution(x)
        return _direct(x) if len(factors) == 1 else _in_two(x, factors)
    if size <= LARGEST_RADIX:
        return _direct(x)
    radices = [radix for radix in range(2, LARGEST_RADIX + 1) if size % radix == 0]
    if not radices:
        return _by_convolution(x)
    radix = min(radices, key=lambda radix: abs(radix - math.sqrt(size)))
    return _in_two(x, [radix, size // radix])


def _parts(x: Tensor) -> Complex:
    """Splits the last axis into the real and the imaginary part."""
    if x.shape[-1] not in (1, 2):
        raise Refused(f"the last axis of {x!r} must have the size 1 for real numbers, or 2 for complex ones")
    real = precise(pick(x, -1, 0))
    return real, precise(pick(x, -1, 1)) if x.shape[-1] == 2 else full(x.builder, real.shape, 0, real.dtype)


def _joined(parts: tuple[Tensor, ...], onesided: bool, dtype: str) -> Tensor:
    size = parts[0].shape[-1]
    kept = algebra.smaller(size // 2 + 1, size) if onesided else size
    return concat([unsqueeze(narrow(x, -1, 0, kept), -1) for x in parts], -1).to(dtype)


@operator("DFT")
def _dft(n: Call, x: Tensor, length: Tensor | None = None, given: Tensor | None = None) -> Tensor:
    axis = normal_axis(known_integers(given, "the axis")[0] if given else n.get("axis", -2), x.rank)
    real, imaginary = _parts(move_axis(x, axis, -2))
    to_real = n["inverse"] and n["onesided"]
    size = x.shape[axis]
    if length:
        size = shape_from(length)[0]
    elif to_real:
        size = natural(n.builder, 2 * size - 2, "the length")
    if to_real:  # the upper half is the mirrored conjugate of the lower
        step = iota(n.builder, size)
        real, imaginary = (
            take_along(_resized(part, size // 2 + 1), part.rank - 1, step.apply("min", size - step))
            for part in (real, imaginary)
        )
        imaginary = where(step * 2 > size, -imaginary, imaginary)
    real = _resized(real, size)
    imaginary = full(n.builder, real.shape, 0, real.dtype) if is_zero(imaginary) else _resized(imaginary, size)
    if n["inverse"]:  # with its parts swapped, the transform is the inverse
        imaginary, real = transform((imaginary, real))
        real, imaginary = real / size, imaginary / size
    else:
        real, imaginary = transform((real, imaginary))
    y = _joined((real,), False, x.dtype) if to_real else _joined((real, imaginary), n["onesided"], x.dtype)
    return move_axis(y, -2, axis)


@operator("STFT")
def _stft(n: Call, x: Tensor, hop: Tensor, window: Tensor | None = None, length: Tensor | None = None) -> Tensor:
    (step,) = shape_from(hop)
    size = x.shape[1]
    if window:
        size = window.count
    elif length:
        size = shape_from(length)[0]
    n.builder.require_natural(
        algebra.smaller(x.shape[1] - size, step - 1), "frames of ", size, " do not fit the signal"
    )
    count = algebra.larger((x.shape[1] - size) // step + 1, 0)
    signal = x if x.rank == 3 else unsqueeze(x, 2)
    frames = take_along(signal, 1, iota(n.builder, count, 0, 2) * step + iota(n.builder, size, 1, 2))
    real, imaginary = (
        part * expand_to(window.to(part.dtype), part.shape) if window and not is_zero(part) else part
        for part in _parts(frames)
    )
    return _joined(transform((real, imaginary)), n["onesided"], x.dtype)
