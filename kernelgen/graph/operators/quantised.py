"""Quantisation, and products of quantised tensors."""

from collections.abc import Callable, Hashable

from kernelgen.dtypes import CODE_VALUES, DTYPES
from kernelgen.graph import algebra
from kernelgen.graph.algebra import Size
from kernelgen.graph.codes import BYTES
from kernelgen.graph.control import branch
from kernelgen.graph.errors import Refused
from kernelgen.graph.halves import converted
from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.images import biased, convolution
from kernelgen.graph.operators.linear import transposed
from kernelgen.graph.operators.shapes import tiled
from kernelgen.graph.primitives import is_zero, reduce, resized, take_along, where
from kernelgen.graph.products import grouped_matmul, matmul
from kernelgen.graph.rewrites import in_steps
from kernelgen.graph.tables import tied_rows
from kernelgen.graph.tensors import Tensor, fingerprint
from kernelgen.graph.views import along, expand_to, flip, narrow, normal_axis, replaced, reshape, unsqueeze

EXACT_TERMS = (2**31 - 1) // 255**2  # so many products of any two bytes, less their zero points, fit in s32
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)  # the magnitudes of bitsandbytes' 4-bit floats


def spread(values: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or a zero point for the tensor, for each index of an axis, or for each block along one."""
    if values.count == 1:
        return reshape(values, ())
    axis = normal_axis(axis, x.rank)
    if block:
        x.graph.require_equal(values.shape[axis], algebra.ceil_div(x.shape[axis], block), "the blocks do not fit")
        values = narrow(tiled(values, replaced((1,) * x.rank, axis, block), each=True), axis, 0, x.shape[axis])
    return expand_to(along(values, axis, x.rank) if values.rank == 1 else values, x.shape)


def centred(x: Tensor, zero: Tensor | None, axis: int, block: int = 0, dtype: str = "s32") -> Tensor:
    """In the form that `codes.py` knows."""
    exact = dtype if x.dtype in ("u8", "s8", "u16", "s16") else "s32"
    return (x.to(exact) - spread(zero, x, axis, block).to(exact) if zero else x.to(exact)).to(dtype)


def rounded(x: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    if dtype not in ("u8", "s8", "u16", "s16", "s32"):
        raise Refused(f"quantising to {dtype} is not supported")
    return (x.apply("round") + zero.to(x.dtype) if zero and not is_zero(zero) else x).apply("saturate", dtype=dtype)


def requantised(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, like: Tensor) -> Tensor:
    return rounded(x * (1 / reshape(scale, ()).to(x.dtype)), zero and reshape(zero, ()), (zero or like).dtype)


@operator("QuantizeLinear")
def quantize(n: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    place, precision = (n.get("axis", 1), n.get("block_size", 0)), n.dtype("precision", scale.dtype)
    x, step = x.to("f32"), spread(scale, x, *place).to("f32")
    steps = in_steps(x, step) if precision == "f32" else converted(x / step, precision).to("f32")
    return rounded(steps, zero and spread(zero, x, *place), zero.dtype if zero else n.dtype("output_dtype", "u8"))


@operator("DequantizeLinear")
def dequantize(n: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    place = n.get("axis", 1), n.get("block_size", 0)
    real = centred(x, zero, *place, "f32") * spread(scale, x, *place).to("f32")
    return real.to(n.dtype("output_dtype", scale.dtype))


@operator("DynamicQuantizeLinear")
def dynamic_quantize(n: Call, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low = reshape(reduce("smaller", x, range(x.rank)), ()).apply("min", 0)
    high = reshape(reduce("larger", x, range(x.rank)), ()).apply("max", 0)
    scale = where(high.eq(low), 1, (high - low) / 255)
    zero = rounded(-(low / scale), None, "u8")
    return rounded(x / scale, zero, "u8"), scale, zero


@operator("MatMulInteger")
def matmul_integer(n: Call, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return matmul(centred(a, a_zero, -2), centred(b, b_zero, -1))


def _without_wrapping(sums: Callable[[str], Tensor], terms: Size, weights: Tensor) -> Tensor:
    """As f32: sums of so many products of bytes, which `sums` computes in the type that it is given."""
    fits = algebra.less(terms, EXACT_TERMS + 1)
    if fits == 1:
        return sums("s32").to("f32")
    if fits == 0:  # a product in f32 with constant weights runs on the bytes too, in parts that each fit
        return sums("f32" if weights.constant else "f64").to("f32")
    return branch(weights.graph, fits, lambda is_short: [sums("s32" if is_short else "f64").to("f32")])[0]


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
    x = centred(x, x_zero and reshape(x_zero, ()), 0, dtype=dtype)
    return convolution(n, x, centred(w, w_zero, 0, dtype=dtype))


@operator("QLinearConv")
def _qlinear_conv(n: Call, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    terms = algebra.product(w.shape[1:])
    y = _without_wrapping(lambda dtype: _conv_integer(n, x, w, x_zero, w_zero, dtype=dtype), terms, w)
    y = biased(y, bias[0].to("f32") if any(bias) else None)
    factor = reshape(x_scale, ()) * spread(w_scale, y, 1).core / reshape(scale, ())
    return rounded(y * factor, reshape(zero, ()), zero.dtype)


def unpacked(x: Tensor, bits: int, count: algebra.Size) -> Tensor:
    """So many codes from the bytes of the last axis, the low bits first."""
    shifts = x.graph.literal(range(0, 8, bits), "u8")
    codes = unsqueeze(x, -1).apply("shift_right", shifts) & (1 << bits) - 1 if bits < 8 else x
    codes = reshape(codes, (*x.shape[:-1], x.shape[-1] * (8 // bits)))
    x.graph.require_natural(codes.shape[-1] - count, "there are too few packed codes")
    return narrow(codes, -1, 0, count)


def matmul_n_bits(n: Call, a: Tensor, b: Tensor, scales: Tensor, *more: Tensor | None) -> Tensor:
    (zero, order, bias), k, columns, group = (*more, None, None, None)[:3], n["K"], n["N"], n["block_size"]
    bits, groups = n.choice("bits", (2, 4, 8), 4), -(-k // group)
    if order or b.dtype != "u8" or min(k, columns) < 1 or group < 16 or group & group - 1:
        raise Refused("g_idx is not supported, the weights must be u8, and the block's size a power of two from 16 on")
    n.graph.require_equal(a.shape[-1], k, "the input's last axis must be K")
    a, codes = resized(a, (*a.shape[:-1], k)), reshape(b, (columns, groups * group * bits // 8))
    scales = reshape(scales, (columns, groups))
    if zero:
        zero = reshape(zero, (columns, zero.count // columns))
        zero = unpacked(zero, bits, groups) if zero.dtype == "u8" else reshape(zero, scales.shape)
    zero = zero or n.graph.scalar(1 << bits - 1, "u8")
    if bits > 2 and zero.dtype == "u8" and a.dtype != "f64" and all(x.constant for x in (codes, scales, zero)):
        tables = transposed(scales), transposed(zero, zero.rank)
        y = grouped_matmul(a, narrow(codes, 1, 0, -(-k * bits // 8)), *tables, bits, group, n["accuracy_level"] == 4)
        n.graph.layers.setdefault(_table_key(b, scales, more[0] if more else None, bits, group, k), y)
    else:
        y = matmul(a, transposed(_decoded(unpacked(codes, bits, k), scales, zero, 1, group).to(a.dtype)))
    return y + bias if bias else y


def matmul_bnb4(n: Call, a: Tensor, b: Tensor, scales: Tensor) -> Tensor:
    """Blocks run on from row to row, and each byte has its first code in the high bits."""
    values = n.choice("quant_type", {0: (*_FP4, *(-x for x in _FP4)), 1: CODE_VALUES[DTYPES["nf4"]]})
    count, pairs = n["N"] * n["K"], unpacked(reshape(b, (b.count, 1)), 4, 2)
    n.graph.require_equal(b.count, algebra.ceil_div(count, 2), "the codes do not fit K and N")
    codes = narrow(reshape(flip(pairs, 1), (pairs.count,)), 0, 0, count)
    real = take_along(n.graph.literal(values, "f32"), 0, codes) * spread(scales, codes, 0, n["block_size"]).to("f32")
    return matmul(a, transposed(reshape(real, (n["N"], n["K"])).to(a.dtype), n.get("transB", 1)))


def _table_key(codes: Tensor, scales: Tensor, zero: Tensor | None, *sizes: algebra.Size) -> Hashable:
    return fingerprint(*(reshape(x, (x.count,)) for x in (codes, scales, zero) if x)), *sizes


def _decoded(codes: Tensor, scales: Tensor, zero: Tensor, axis: int, block: int) -> Tensor:
    return (codes.to("f32") - spread(zero, codes, axis, block).to("f32")) * spread(scales, codes, axis, block).to("f32")


def gather_block_quantized(n: Call, data: Tensor, index: Tensor, scales: Tensor, zero: Tensor | None = None) -> Tensor:
    """Rows of a table: u8 holds packed codes, and s8 those of ONNX's 4-bit types. An index out of range gives zeros."""
    bits, block = n.choice("bits", (2, 4, 8), 4) if data.dtype == "u8" else 8, n.get("block_size", 128)
    axes = (
        normal_axis(n.get(name, default), data.rank) for name, default in (("gather_axis", 0), ("quantize_axis", 1))
    )
    if data.dtype not in BYTES or tuple(axes) != (0, data.rank - 1) or data.rank < 2:
        raise Refused("only 4- and 8-bit data is supported, gathered along its first axis and quantised along its last")
    index, width = where(index < 0, index + data.shape[0], index), data.shape[-1] * (8 // bits)
    rows = data.rank == 2 and tied_rows(_table_key(data, scales, zero, bits, block, width), index.to("s64"))
    if not rows:
        zero = zero and unpacked(take_along(zero, 0, index), bits, scales.shape[-1])
        codes, own = unpacked(take_along(data, 0, index), bits, width), take_along(scales, 0, index)
        rows = _decoded(codes, own, zero or n.graph.scalar(1 << bits - 1 if data.dtype == "u8" else 0, "u8"), -1, block)
    inside = reshape((index >= 0) & (index < data.shape[0]), index.shape + (1,) * (data.rank - 1))
    return where(inside, rows, 0).to(scales.dtype)
