"""Linear layers with their float weights compressed. The rounding is code that runs at load, a tensor at a time."""

from typing import Any

from kernelgen.config.graph import Compression
from kernelgen.graph.halves import unrounded
from kernelgen.graph.products import PRODUCT_TYPES, Coding, matmul
from kernelgen.graph.rounding import rounded
from kernelgen.graph.tensors import Tensor, fingerprint
from kernelgen.graph.views import fixed, move_axis
from kernelgen.hardware.dtypes import DTYPES

SMALLEST = 32  # of either side. A smaller matrix is rather a table, such as rotary frequencies, than a layer
SPAN = 64  # of the activations that share a scale, if the weights have no groups


def linear(a: Tensor, b: Tensor) -> Tensor:
    """`matmul`, with constant weights as the graph's `compress` asks."""
    graph, y = a.graph, matmul(a, b)
    y = unrounded(y) or y
    if b.constant and not a.constant and y.count != 0:
        if y.op == "matmul" and y.operands[1].rank == 2 and y.operands[1].dtype in PRODUCT_TYPES:
            y = _compressed(y, graph.compress) if graph.compress else y
            graph.layers.setdefault(fingerprint(move_axis(b, -1, -2)), y)
        elif graph.compress:
            graph.remarks[graph.node] = "left as it is: it is quantised already, or has no one matrix of floats"
    return y.to(a.dtype)


def _compressed(product: Tensor, how: Compression) -> Tensor:
    graph, (a, b) = product.graph, product.operands
    k, n = fixed(b.shape) or ()
    if min(k, n) < SMALLEST:
        graph.remarks[graph.node] = f"left as it is: {k} by {n} is too small for a layer"
        return product
    if how.dtype in PRODUCT_TYPES:
        return graph.make("matmul", [a, b.to(how.dtype)], Coding(), product.shape, a.dtype)
    dtype, group = DTYPES[how.dtype], how.group_size
    if dtype.bits == 4 and how.mixed and (reason := _needs_8_bits(k, n)):
        graph.remarks[graph.node], dtype, group = f"kept at 8 bits: {reason}", DTYPES["s8"], None
    span = how.quantize if how.quantize != "auto" else group or SPAN
    group = group or k + -k % (span or 16)
    codes, tables = rounded(move_axis(b, 0, 1).to("f32"), dtype, group)
    fields: dict[str, Any] = {"dtype": dtype.name, "transposed": True, "scale_dtype": "bf16", "group": group}
    fields |= dict.fromkeys(tables, "group")
    src = (("quantize", span),) if span and dtype.is_integer else ()
    coding = Coding(tuple(f"weights_{name}" for name in tables), src, tuple(fields.items()))
    return graph.make("matmul", [a, move_axis(codes, 0, 1), *tables.values()], coding, product.shape, a.dtype)


def _needs_8_bits(k: int, n: int) -> str | None:
    if n >= 16 * k:
        return "its errors go straight into the choice among its many outputs"
    return "it narrows its input, so each of its errors counts for more" if 2 * n <= k else None
