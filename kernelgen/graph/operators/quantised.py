"""Quantisation, and products of quantised tensors."""

from collections.abc import Callable

from kernelgen.graph.control import branch
from kernelgen.graph.halves import converted
from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.images import biased, convolution
from kernelgen.graph.operators.shapes import tiled
from kernelgen.graph.primitives import is_zero, reduce, where
from kernelgen.graph.products import matmul
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import along, expand_to, narrow, normal_axis, replaced, reshape

EXACT_TERMS = (2**31 - 1) // 255**2  # so many products of any two bytes, less their zero points, fit in s32


def spread(values: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """Broadcasts to x a scale or a zero point that is per tensor, per index of an axis, or per block along one."""
    if values.count == 1:
        return reshape(values, ())
    axis = normal_axis(axis, x.rank)
    if block:
        x.builder.require_equal(values.shape[axis], algebra.ceil_div(x.shape[axis], block), "the blocks do not fit")
        values = narrow(tiled(values, replaced((1,) * x.rank, axis, block), each=True), axis, 0, x.shape[axis])
    return expand_to(along(values, axis, x.rank) if values.rank == 1 else values, x.shape)


def centred(x: Tensor, zero: Tensor | None, axis: int, block: int = 0, dtype: str = "s32") -> Tensor:
    """Codes less their zero point, in the form that `passes/codes.py` recognises."""
    exact = dtype if x.dtype in ("u8", "s8", "u16", "s16") else "s32"
    codes = x.to(exact)
    if zero:
        codes -= spread(zero, x, axis, block).to(exact)
    return codes.to(dtype)


def rounded(x: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    if dtype not in ("u8", "s8", "u16", "s16", "s32"):
        raise Refused(f"quantising to {dtype} is not supported")
    if zero and not is_zero(zero):
        x = x.apply("round") + zero.to(x.dtype)
    return x.apply("saturate", dtype=dtype)


def requantised(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, like: Tensor) -> Tensor:
    steps = x * (1 / reshape(scale, ()).to(x.dtype))
    return rounded(steps, reshape(zero, ()), zero.dtype) if zero else rounded(steps, None, like.dtype)


@operator("QuantizeLinear")
def quantize(n: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    place = n.get("axis", 1), n.get("block_size", 0)
    precision = n.dtype("precision", scale.dtype)
    x = x.to("f32")
    step = spread(scale, x, *place).to("f32")
    steps = x / step if precision == "f32" else converted(x / step, precision).to("f32")
    if zero:
        return rounded(steps, spread(zero, x, *place), zero.dtype)
    return rounded(steps, None, n.dtype("output_dtype", "u8"))


@operator("DequantizeLinear")
def dequantize(n: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    place = n.get("axis", 1), n.get("block_size", 0)
    real = centred(x, zero, *place, "f32") * spread(scale, x, *place).to("f32")
    return real.to(n.dtype("output_dtype", scale.dtype))


@operator("DynamicQuantizeLinear")
def _dynamic_quantize(n: Call, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return dynamically_quantised(x)


def dynamically_quantised(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the codes, the scale and the zero point for the range of the whole tensor."""
    low = reshape(reduce("smaller", x, range(x.rank)), ()).apply("min", 0)
    high = reshape(reduce("larger", x, range(x.rank)), ()).apply("max", 0)
    scale = where(high.eq(low), 1, (high - low) / 255)
    zero = rounded(-(low / scale), None, "u8")
    return rounded(x / scale, zero, "u8"), scale, zero


@operator("MatMulInteger")
def matmul_integer(n: Call, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return matmul(centred(a, a_zero, -2), centred(b, b_zero, -1))


def _without_wrapping(sums: Callable[[str], Tensor], terms: Size, weights: Tensor) -> Tensor:
    """Gives sums of `terms` products of bytes as f32. `sums` computes them in a type that they cannot overflow."""
    fits = algebra.less(terms, EXACT_TERMS + 1)
    if fits == 1:
        return sums("s32").to("f32")
    if fits == 0:  # a product in f32 with constant weights runs on the bytes too, in parts that each fit
        return sums("f32" if weights.constant else "f64").to("f32")
    return branch(weights.builder, fits, lambda is_short: [sums("s32" if is_short else "f64").to("f32")])[0]


def matmul_real(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """The sums of `MatMulInteger` as f32. They never wrap."""

    def sums(dtype: str) -> Tensor:
        return matmul(centred(a, a_zero, -2, dtype=dtype), centred(b, b_zero, -1, dtype=dtype))

    if not a.rank or not b.rank:
        raise Refused(f"{a!r} and {b!r} are not matrices")
    k = b.shape[max(b.rank - 2, 0)]
    return _without_wrapping(sums, k if isinstance(k, int) else a.shape[-1], b)


@operator("QLinearMatMul")
def _qlinear_matmul(n: Call, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    y = matmul_real(a, b, a_zero, b_zero)
    factor = spread(a_scale, y, -2).core.to("f32") * spread(b_scale, y, -1).core.to("f32")
    return rounded(y * (factor / reshape(scale, ()).to("f32")), reshape(zero, ()), zero.dtype)


@operator("ConvInteger")
def _conv_integer(
    n: Call, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, *, dtype: str = "s32"
) -> Tensor:
    x = centred(x, reshape(x_zero, ()) if x_zero else None, 0, dtype=dtype)
    return convolution(n, x, centred(w, w_zero, 0, dtype=dtype))


@operator("QLinearConv")
def _qlinear_conv(n: Call, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    terms = algebra.product(w.shape[1:])
    y = _without_wrapping(lambda dtype: _conv_integer(n, x, w, x_zero, w_zero, dtype=dtype), terms, w)
    y = biased(y, bias[0].to("f32") if any(bias) else None)
    factor = reshape(x_scale, ()) * spread(w_scale, y, 1).core / reshape(scale, ())
    return rounded(y * factor, reshape(zero, ()), zero.dtype)
