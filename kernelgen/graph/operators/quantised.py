"""Quantisation, and products of quantised tensors."""

from kernelgen.dtypes import DTYPES
from kernelgen.graph import algebra
from kernelgen.graph.errors import Refused
from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.images import biased, convolution
from kernelgen.graph.operators.reductions import precise
from kernelgen.graph.operators.shapes import tiled
from kernelgen.graph.primitives import clip, reduce, where
from kernelgen.graph.products import integer_matmul
from kernelgen.graph.tensors import Tensor
from kernelgen.graph.views import along, expand_to, narrow, normal_axis, replaced, reshape


def spread(values: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or a zero point for the tensor, for each index of an axis, or for each block along one."""
    if values.count == 1:
        return reshape(values, ())
    axis = normal_axis(axis, x.rank)
    if block:
        x.graph.require_equal(values.shape[axis], algebra.ceil_div(x.shape[axis], block), "the blocks do not fit")
        values = narrow(tiled(values, replaced((1,) * x.rank, axis, block), each=True), axis, 0, x.shape[axis])
    return expand_to(along(values, axis, x.rank) if values.rank == 1 else values, x.shape)


def centred(x: Tensor, zero: Tensor | None, axis: int, block: int = 0) -> Tensor:
    return x.to("s32") - spread(zero, x, axis, block).to("s32") if zero else x.to("s32")


def rounded(x: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    if not DTYPES[dtype].is_integer:
        raise Refused(f"quantising to {dtype} is not supported")
    whole = x.apply("round")
    return clip(whole + zero.to(x.dtype) if zero else whole, DTYPES[dtype].low, DTYPES[dtype].high).to(dtype)


def quotient(x: Tensor, scale: Tensor) -> Tensor:
    """Never by way of a reciprocal, which would round some halves the other way."""
    return x.graph.make("map", [x, expand_to(scale.to(x.dtype), x.shape)], ("div", 0, 0), x.shape, x.dtype)


def requantised(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, like: Tensor) -> Tensor:
    return rounded(x * (1 / reshape(scale, ())), zero and reshape(zero, ()), (zero or like).dtype)


@operator("QuantizeLinear")
def quantize(n: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    place = n.get("axis", 1), n.get("block_size", 0)
    exact = quotient(x.to("f32"), spread(scale, x, *place))
    exact = precise(exact.to(n.dtype("precision", scale.dtype)))
    return rounded(exact, zero and spread(zero, x, *place), zero.dtype if zero else n.dtype("output_dtype", "u8"))


@operator("DequantizeLinear")
def dequantize(n: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    place = n.get("axis", 1), n.get("block_size", 0)
    return (centred(x, zero, *place).to("f32") * spread(scale, x, *place).to("f32")).to(
        n.dtype("output_dtype", scale.dtype)
    )


@operator("DynamicQuantizeLinear")
def dynamic_quantize(n: Call, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = (reshape(reduce(function, x, range(x.rank)), ()).apply(function, 0) for function in ("min", "max"))
    scale = where(high.eq(low), 1, quotient(high - low, n.graph.scalar(255, x.dtype)))
    zero = rounded(-quotient(low, scale), None, "u8")
    return rounded(quotient(x, scale), zero, "u8"), scale, zero


@operator("MatMulInteger")
def matmul_integer(n: Call, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return integer_matmul(a, b, a_zero and spread(a_zero, a, -2), b_zero and spread(b_zero, b, -1))


@operator("QLinearMatMul")
def _qlinear_matmul(n: Call, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    y = matmul_integer(n, a, b, a_zero, b_zero).to("f32")
    factor = (
        spread(a_scale, y, -2).core.to("f32") * spread(b_scale, y, -1).core.to("f32") / reshape(scale, ()).to("f32")
    )
    return rounded(y * factor, reshape(zero, ()), zero.dtype)


@operator("ConvInteger")
def conv_integer(n: Call, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None) -> Tensor:
    return convolution(n, x, w, (x_zero and reshape(x_zero, ()), w_zero))


@operator("QLinearConv")
def _qlinear_conv(n: Call, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    y = biased(conv_integer(n, x, w, x_zero, w_zero), bias[0] if bias else None).to("f32")
    return rounded(
        y * (reshape(x_scale, ()) * spread(w_scale, y, 1).core / reshape(scale, ())), reshape(zero, ()), zero.dtype
    )
