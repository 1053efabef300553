"""Weights of a few bits that are packed into bytes, with a scale for each block."""

from kernelgen.graph.operators.call import Call
from kernelgen.graph.operators.indexing import wrapped
from kernelgen.graph.operators.linear import transposed_if
from kernelgen.graph.operators.quantised import spread
from kernelgen.graph.primitives import full, take_along, where
from kernelgen.graph.products import matmul
from kernelgen.graph.values import require_within
from kernelgen.hardware.dtypes import CODE_VALUES, DTYPES
from kernelgen.ir import algebra
from kernelgen.ir.errors import Refused
from kernelgen.ir.products import CodedRows, Coding, MatMul
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import flip, narrow, normal_axis, reshape, resized, transposed, unsqueeze

_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)  # the magnitudes of bitsandbytes' 4-bit floats


def unpacked(x: Tensor, bits: int, count: algebra.Size) -> Tensor:
    """Unpacks `count` codes from the bytes of the last axis, the low bits first."""
    shifts = x.builder.literal(range(0, 8, bits), "u8")
    codes = unsqueeze(x, -1).apply("shift_right", shifts) & (2**bits - 1) if bits < 8 else x
    codes = reshape(codes, (*x.shape[:-1], x.shape[-1] * (8 // bits)))
    x.builder.require_natural(codes.shape[-1] - count, "there are too few packed codes")
    return narrow(codes, -1, 0, count)


def _block_size(n: Call) -> int:
    size = int(n.get("block_size", 128))
    if size < 16 or size.bit_count() != 1:
        raise Refused(f"its block_size is {size}, and must be a power of two from 16 on")
    return size


def _matrix_size(n: Call, a: Tensor, codes: Tensor) -> tuple[int, int]:
    """Checks the operands, and gives K and N."""
    if min(n["K"], n["N"], a.rank) < 1 or codes.dtype != "u8" or not a.is_float:
        raise Refused("K and N must be positive, the input an array of floats, and the weights u8")
    return n["K"], n["N"]


def _as_weights(
    codes: Tensor, scales: Tensor, zero: Tensor, bits: int, block: int, k: int
) -> tuple[Tensor, Coding] | None:
    """A row of codes and of scales for each column, as a product's kernel reads them. None if it cannot."""
    if bits == 2 or codes.dtype != "u8" or zero.dtype != "u8" or not all(x.constant for x in (codes, scales, zero)):
        return None
    zero_point = transposed_if(zero.rank, zero).to("s32")
    coding = Coding(weights_zero_point=zero_point, weights_scale=transposed(scales), code_type=f"u{bits}", group=block)
    return transposed(narrow(codes, 1, 0, algebra.ceil_div(k * bits, 8))), coding


def _decoded(codes: Tensor, scales: Tensor, zero: Tensor, axis: int, block: int) -> Tensor:
    return (codes.to("f32") - spread(zero, codes, axis, block).to("f32")) * spread(scales, codes, axis, block).to("f32")


def _n_bits_product(
    n: Call, a: Tensor, b: Tensor, scales: Tensor, given: Tensor | None, order: Tensor | None
) -> Tensor:
    """`given` has the zero points, and `order` names the block of each row of k."""
    k, columns = _matrix_size(n, a, b)
    bits = n.choice("bits", (2, 4, 8), 4)
    block = _block_size(n)
    blocks = algebra.ceil_div(k, block)
    n.builder.require_equal(a.shape[-1], k, "the input's last axis must be K")
    if b.count == 0:  # an adapter that is switched off
        return full(n.builder, (*a.shape[:-1], columns), 0, a.dtype)
    a = resized(a, (*a.shape[:-1], k))
    codes = reshape(b, (columns, blocks * block * bits // 8))
    scales = reshape(scales, (columns, blocks))
    zero = n.builder.scalar(2 ** (bits - 1), "u8")
    if given:
        zero = reshape(given, (columns, given.count // columns))
        zero = unpacked(zero, bits, blocks) if zero.dtype == "u8" else reshape(zero, scales.shape)
    weights = None if order or a.dtype == "f64" else _as_weights(codes, scales, zero, bits, block, k)
    if weights:
        matrix, coding = weights
        coding = coding._replace(quantize=block if n["accuracy_level"] == 4 else None)
        return n.builder.add(MatMul(a, matrix, coding, shape=(*a.shape[:-1], columns), dtype=a.dtype))
    if order:  # each row is then a block of its own
        n.builder.require_natural(order.shape[0] - k, "g_idx is shorter than K")
        order = narrow(order, 0, 0, k)
        block = 1
        require_within(order, 0, blocks - 1, "g_idx")
        scales = take_along(scales, 1, order)
        if given:
            zero = take_along(zero, 1, order)
    return matmul(a, transposed(_decoded(unpacked(codes, bits, k), scales, zero, 1, block).to(a.dtype)))


def matmul_n_bits(
    n: Call, a: Tensor, b: Tensor, scales: Tensor, zero: Tensor | None, order: Tensor | None, bias: Tensor | None
) -> Tensor:
    if n["weight_prepacked"]:
        raise Refused("its weights are packed for a GPU")
    y = _n_bits_product(n, a, b, scales, zero, order)
    return y + bias if bias else y


def matmul_bnb4(n: Call, a: Tensor, b: Tensor, scales: Tensor) -> Tensor:
    """Blocks run on from row to row, and each byte has its first code in the high bits.

    `training_mode` only keeps ONNX Runtime from using a kernel that has no gradient.
    """
    values = n.choice("quant_type", {0: (*_FP4, *(-x for x in _FP4)), 1: CODE_VALUES[DTYPES["nf4"]]})
    k, columns = _matrix_size(n, a, b)
    pairs = unpacked(reshape(b, (b.count, 1)), 4, 2)
    n.builder.require_equal(b.count, algebra.ceil_div(k * columns, 2), "the codes do not fit K and N")
    codes = narrow(reshape(flip(pairs, 1), (pairs.count,)), 0, 0, k * columns)
    factors = spread(reshape(scales, (scales.count,)), codes, 0, _block_size(n)).to("f32")
    real = take_along(n.builder.literal(values, "f32"), 0, codes) * factors
    return matmul(a, transposed_if(n.get("transB", 1), reshape(real, (columns, k)).to(a.dtype)))


def gather_block_quantized(n: Call, data: Tensor, index: Tensor, scales: Tensor, zero: Tensor | None) -> Tensor:
    """u8 holds codes that are packed along the last axis, and s8 those of ONNX's 4-bit types.

    The operator defines the result for an index out of range, which is zeros.
    """
    if data.dtype not in ("u8", "s8") or {scales.rank, (zero or scales).rank} != {data.rank}:
        raise Refused("its data must have 2, 4 or 8 bits, and as many axes as its scales and zero points")
    bits = n.choice("bits", (2, 4, 8), 4) if data.dtype == "u8" else 8
    block = _block_size(n)
    gathered = normal_axis(n.get("gather_axis", 0), data.rank)
    blocked = normal_axis(n.get("quantize_axis", 1), data.rank)
    if bits < 8 and (gathered == blocked or blocked != data.rank - 1):
        raise Refused("packed bytes must be quantised along their last axis, and gathered along another")
    size = data.shape[gathered]
    width = data.shape[-1] * (8 // bits)
    index = wrapped(index, size)
    place = index / block if gathered == blocked else index
    codes = take_along(data, gathered, index)
    own_scales = take_along(scales, gathered, place)
    middle = n.builder.scalar(2 ** (bits - 1) if data.dtype == "u8" else 0, "u8")
    own_zero = take_along(zero, gathered, place) if zero else middle
    if bits < 8:
        codes = unpacked(codes, bits, width)
        own_zero = unpacked(own_zero, bits, scales.shape[-1]) if zero else middle
    if gathered == blocked:
        n.builder.require_equal(scales.shape[blocked], algebra.ceil_div(size, block), "the blocks do not fit")
        rows = (codes.to("f32") - own_zero.to("f32")) * own_scales.to("f32")
    else:
        rows = _decoded(codes, own_scales, own_zero, blocked if blocked < gathered else blocked - data.rank, block)
    if (data.rank, gathered, blocked) == (2, 0, 1) and isinstance(width, int):
        zeros = unpacked(zero, bits, scales.shape[-1]) if zero and zero.dtype == "u8" else zero
        if weights := _as_weights(data, scales, zeros or middle, bits, block, width):
            rows = n.builder.add(CodedRows(rows, index, *weights, shape=rows.shape, dtype=rows.dtype))
    is_inside = (index >= 0) & (index < size)
    return where(reshape(is_inside, index.shape + (1,) * (data.rank - 1 - gathered)), rows, 0).to(scales.dtype)
