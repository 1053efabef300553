"""Weights of a few bits that are packed into bytes, with a scale for each block."""

from collections.abc import Hashable

from kernelgen.graph.codes import BYTES
from kernelgen.graph.operators.call import Call
from kernelgen.graph.operators.indexing import wrapped
from kernelgen.graph.operators.linear import transposed
from kernelgen.graph.operators.quantised import spread
from kernelgen.graph.primitives import full, require_within, resized, take_along, where
from kernelgen.graph.products import grouped_matmul, matmul
from kernelgen.graph.tables import tied_rows
from kernelgen.graph.tensors import Tensor, fingerprint
from kernelgen.graph.views import flip, narrow, normal_axis, reshape, unsqueeze
from kernelgen.hardware.dtypes import CODE_VALUES, DTYPES
from kernelgen.ir import algebra
from kernelgen.ir.errors import Refused

_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)  # the magnitudes of bitsandbytes' 4-bit floats


def unpacked(x: Tensor, bits: int, count: algebra.Size) -> Tensor:
    """So many codes from the bytes of the last axis, the low bits first."""
    shifts = x.graph.literal(range(0, 8, bits), "u8")
    codes = unsqueeze(x, -1).apply("shift_right", shifts) & (1 << bits) - 1 if bits < 8 else x
    codes = reshape(codes, (*x.shape[:-1], x.shape[-1] * (8 // bits)))
    x.graph.require_natural(codes.shape[-1] - count, "there are too few packed codes")
    return narrow(codes, -1, 0, count)


def _block_size(n: Call) -> int:
    size = int(n.get("block_size", 128))
    if size < 16 or size & size - 1:
        raise Refused(f"its block_size is {size}, and must be a power of two from 16 on")
    return size


def _matrix_size(n: Call, a: Tensor, codes: Tensor) -> tuple[int, int]:
    """K and N."""
    if min(n["K"], n["N"], a.rank) < 1 or codes.dtype != "u8" or not a.is_float:
        raise Refused("K and N must be positive, the input an array of floats, and the weights u8")
    return n["K"], n["N"]


def _table_key(codes: Tensor, scales: Tensor, zero: Tensor | None, *sizes: algebra.Size) -> Hashable:
    return fingerprint(*(reshape(x, (x.count,)) for x in (codes, scales, zero) if x)), *sizes


def _decoded(codes: Tensor, scales: Tensor, zero: Tensor, axis: int, block: int) -> Tensor:
    return (codes.to("f32") - spread(zero, codes, axis, block).to("f32")) * spread(scales, codes, axis, block).to("f32")


def _n_bits_product(
    n: Call, a: Tensor, b: Tensor, scales: Tensor, given: Tensor | None, order: Tensor | None
) -> Tensor:
    """`given` has the zero points, and `order` names the block of each row of k."""
    k, columns = _matrix_size(n, a, b)
    bits, block = n.choice("bits", (2, 4, 8), 4), _block_size(n)
    blocks = -(-k // block)
    n.graph.require_equal(a.shape[-1], k, "the input's last axis must be K")
    if b.count == 0:  # an adapter that is switched off
        return full(n.graph, (*a.shape[:-1], columns), 0, a.dtype)
    a, codes = resized(a, (*a.shape[:-1], k)), reshape(b, (columns, blocks * block * bits // 8))
    scales, zero = reshape(scales, (columns, blocks)), n.graph.scalar(1 << bits - 1, "u8")
    if given:
        zero = reshape(given, (columns, given.count // columns))
        zero = unpacked(zero, bits, blocks) if zero.dtype == "u8" else reshape(zero, scales.shape)
    is_constant = all(x.constant for x in (codes, scales, zero))
    if bits > 2 and zero.dtype == "u8" and a.dtype != "f64" and is_constant and not order:
        tables = transposed(scales), transposed(zero, zero.rank)
        y = grouped_matmul(a, narrow(codes, 1, 0, -(-k * bits // 8)), *tables, bits, block, n["accuracy_level"] == 4)
        n.graph.layers.setdefault(_table_key(b, scales, given, bits, block, k), y)
        return y
    if order:  # each row is then a block of its own
        n.graph.require_natural(order.shape[0] - k, "g_idx is shorter than K")
        order, block = narrow(order, 0, 0, k), 1
        require_within(order, 0, blocks - 1, "g_idx")
        scales, zero = take_along(scales, 1, order), take_along(zero, 1, order) if given else zero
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
    n.graph.require_equal(b.count, algebra.ceil_div(k * columns, 2), "the codes do not fit K and N")
    codes = narrow(reshape(flip(pairs, 1), (pairs.count,)), 0, 0, k * columns)
    factors = spread(reshape(scales, (scales.count,)), codes, 0, _block_size(n)).to("f32")
    real = take_along(n.graph.literal(values, "f32"), 0, codes) * factors
    return matmul(a, transposed(reshape(real, (columns, k)).to(a.dtype), n.get("transB", 1)))


def gather_block_quantized(n: Call, data: Tensor, index: Tensor, scales: Tensor, zero: Tensor | None) -> Tensor:
    """u8 holds codes that are packed along the last axis, and s8 those of ONNX's 4-bit types.

    The operator defines the result for an index out of range, which is zeros.
    """
    if data.dtype not in BYTES or {scales.rank, (zero or scales).rank} != {data.rank}:
        raise Refused("its data must have 2, 4 or 8 bits, and as many axes as its scales and zero points")
    bits, block = n.choice("bits", (2, 4, 8), 4) if data.dtype == "u8" else 8, _block_size(n)
    gathered = normal_axis(n.get("gather_axis", 0), data.rank)
    blocked = normal_axis(n.get("quantize_axis", 1), data.rank)
    if bits < 8 and (gathered == blocked or blocked != data.rank - 1):
        raise Refused("packed bytes must be quantised along their last axis, and gathered along another")
    size, width = data.shape[gathered], data.shape[-1] * (8 // bits)
    index = wrapped(index, size)
    is_table = (data.rank, gathered, blocked) == (2, 0, 1)
    rows = tied_rows(_table_key(data, scales, zero, bits, block, width), index) if is_table else None
    if not rows:
        place = index / block if gathered == blocked else index
        codes, own = take_along(data, gathered, index), take_along(scales, gathered, place)
        middle = n.graph.scalar(1 << bits - 1 if data.dtype == "u8" else 0, "u8")
        if zero:
            middle = take_along(zero, gathered, place)
        if bits < 8:
            codes = unpacked(codes, bits, width)
            middle = unpacked(middle, bits, scales.shape[-1]) if zero else middle
        if gathered == blocked:
            n.graph.require_equal(scales.shape[blocked], algebra.ceil_div(size, block), "the blocks do not fit")
            rows = (codes.to("f32") - middle.to("f32")) * own.to("f32")
        else:
            rows = _decoded(codes, own, middle, blocked if blocked < gathered else blocked - data.rank, block)
    is_inside = (index >= 0) & (index < size)
    return where(reshape(is_inside, index.shape + (1,) * (data.rank - 1 - gathered)), rows, 0).to(scales.dtype)
