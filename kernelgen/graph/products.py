"""The primitives that run on the product: matrix multiplication, convolution and recurrence.

- matmul: of `[…, m, k]`, and `[k, n]` or `[…, k, n]` with the same leading axes. Its `data` is a `Coding`.
- conv: see `convolution.py`.
- rnn: of the `rnn` kernel's inputs, in order. `data` is the cell and whether it runs backwards. The result has the
  output of each step, and then the last states.

Further operands are the zero points and scales that the coding names. A product of two integer factors is s32.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernelgen.graph.codes import Coded, coded, viewed
from kernelgen.graph.halves import as_factor, unrounded
from kernelgen.graph.primitives import concat, full, is_zero, reduce, resized
from kernelgen.graph.tensors import VIEWS, Tensor, in_order
from kernelgen.graph.views import (
    broadcast_shape,
    expand,
    move_axis,
    narrow,
    pick,
    reshape_unchecked,
    squeeze,
    unsqueeze,
)
from kernelgen.hardware.dtypes import S32
from kernelgen.ir import algebra
from kernelgen.ir.errors import Refused

PRODUCT_TYPES = ("f32", "f16", "bf16")
MOVABLE_SCALE = 256  # a factor between this and its reciprocal may be applied after a product instead of before it

_GATES = {"vanilla": (0,), "lstm": (0, 2, 3, 1), "gru": (1, 0, 2)}  # ONNX's number for each of the kernel's
Fields = tuple[tuple[str, Any], ...]


class Coding(NamedTuple):
    arguments: tuple[str, ...] = ()  # of the kernel, one for each further operand
    src: Fields = ()  # of the kernel's config
    weights: Fields = ()


class Factors(NamedTuple):
    """A product's operands as its kernel reads them. Its sums are then of this type, and lack this factor."""

    operands: list[Tensor]
    coding: Coding
    dtype: str
    scale: Tensor | None = None  # a number, or a vector along the result's columns
    most_terms: int | None = None  # if the model defines the sums in floats: how many terms are sure to fit in s32


def _before_widening(x: Tensor) -> Tensor | None:
    """The narrower tensor that this one is a cast of, with the same views."""
    if x.op in VIEWS:
        narrower = _before_widening(x.operands[0])
        return narrower and viewed(x, narrower)
    return x.operands[0] if x.op == "map" and x.data[0] == "cast" and x.operands[0].dtype in PRODUCT_TYPES else None


def _as_bytes(x: Tensor) -> Coded | None:
    """Like `coded`. It also recognises equal bytes, whose cast and zero point were folded into one s32 number."""
    if x.dtype != "s32" or x.number is None or abs(x.number) > 255:
        return coded(x)
    parts = (max(x.number, 0), "u8"), (max(-x.number, 0), "s32"), (1, "s32")
    return Coded(*(full(x.graph, x.shape, number, dtype) for number, dtype in parts))


def factors_of(a: Tensor, b: Tensor, columns: int) -> Factors:
    """Bytes stay bytes, if only the weights' zero point and scale vary, and only along their axis `columns`."""
    src, weights = _as_bytes(a), _as_bytes(b)
    if b.constant and b.dtype == "f32" and (narrower := _before_widening(b)):
        return Factors([a, narrower], Coding(), a.dtype)
    if not (weights and weights.varies_only_along(columns) and (b.constant or a.dtype == "s32")):
        return Factors([a, b], Coding(), a.dtype)
    src = src if src and src.is_uniform else None
    if not src and a.dtype == "s32":
        return Factors([a, b], Coding(), a.dtype)
    zeros, fields = dict[str, Tensor](), dict[str, Fields]()
    for name, side in (("src", src), ("weights", weights)):
        if side and not is_zero(side.zero):
            zero = side.zero.core.to("s32")
            zeros[f"{name}_zero_point"] = reshape_unchecked(zero, () if zero.count == 1 else (zero.count,))
            fields[name] = (("zero_point", "tensor" if zero.count == 1 else "channel"),)
    scale = reshape_unchecked(weights.scale.core, (weights.scale.core.count,))
    scale = scale * reshape_unchecked(src.scale.core, ()) if src else scale
    operands = [src.codes if src else a, weights.codes, *zeros.values()]
    most_terms = int(S32.high) // (src.reach * weights.reach) if src and a.is_float else None
    return Factors(operands, Coding(tuple(zeros), **fields), "s32" if src else a.dtype, scale, most_terms)


def sum_of_parts(length: int, most: int, part: Callable[[int, int], Tensor]) -> Tensor:
    """Cuts a range into equal parts of at most that size, and adds up `part(start, size)` for each."""
    size = -(-length // -(-length // most))
    parts = (part(start, min(size, length - start)) for start in range(0, length, size))
    return functools.reduce(Tensor.__add__, parts)


def _is_movable(scale: Tensor) -> bool:
    """True for a moderate number, and for a function of sizes such as 1 / sqrt(head size).

    Any other factor may be what keeps the product's sums from overflowing or underflowing.
    """
    if scale.number is not None:
        return bool(1 / MOVABLE_SCALE <= abs(scale.number) <= MOVABLE_SCALE)
    return all(x.op == "literal" for x in in_order([scale]) if not x.operands)


def _scaled_slice(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """Of a slice times one number, as queries and keys are after a joint projection: the slice, and that number.

    No product's epilogue can apply such a factor, so it would take a pass of its own.
    """
    if x.op in VIEWS:
        scaled = _scaled_slice(x.operands[0])
        return scaled and (viewed(x, scaled[0]), scaled[1])
    if x.op != "map" or x.data[0] != "mul" or x.dtype != "f32" or x.operands[1].core.count != 1:
        return None
    view = x.operands[0]
    while view.op in VIEWS and view.op != "slice":
        view = view.operands[0]
    scale = reshape_unchecked(x.operands[1].core, ())
    return (x.operands[0], scale) if view.op == "slice" and _is_movable(scale) else None


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's."""
    if not a.rank or not b.rank or a.dtype != b.dtype:
        raise Refused(f"{a!r} and {b!r} are not matrices of one type")
    if a.dtype != "f16":
        return _multiply(a, b)
    is_stored = not b.constant and not unrounded(b)  # such as a cache, which is then read as it lies
    return _multiply(as_factor(a), b if is_stored else as_factor(b)).to(a.dtype)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """`b` has the type of `a`, or is f16 where that is f32."""
    if a.rank == 1:
        return squeeze(_multiply(unsqueeze(a, 0), b), -2 if b.rank > 1 else -1)
    if b.rank == 1:
        return squeeze(_multiply(a, unsqueeze(b, 1)), -1)
    if not b.constant and (scaled := _scaled_slice(a)):
        return _multiply(scaled[0], b) * scaled[1]
    if not b.constant and (scaled := _scaled_slice(b)):
        return _multiply(a, scaled[0]) * scaled[1]
    graph, k = a.graph, b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    graph.require_equal(a.shape[-1], b.shape[-2], "the inner sizes of a matrix product differ")
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]], a)
    shape = (*batch, a.shape[-2], b.shape[-1])
    if k == 0 or 0 in shape:
        return full(graph, shape, 0, a.dtype)
    a, b = resized(a, (*a.shape[:-1], k)), resized(b, (*b.shape[:-2], k, b.shape[-1]))
    a = expand(a, (*batch, *a.shape[-2:]))
    shared = set(b.shape[:-2]) <= {1} and (b.constant or b.rank == 2)
    b = reshape_unchecked(b, b.shape[-2:]) if shared else expand(b, (*batch, *b.shape[-2:]))
    factors = factors_of(a, b, -1)
    if factors.most_terms and not algebra.at_least(factors.most_terms, k):
        assert isinstance(k, int)  # the weights are constant
        return sum_of_parts(k, factors.most_terms, lambda *part: matmul(narrow(a, -1, *part), narrow(b, -2, *part)))
    if not factors.scale and a.dtype not in PRODUCT_TYPES:
        return squeeze(reduce("add", unsqueeze(a, -1) * unsqueeze(b, -3), [-2]), -2)
    halves = _before_widening(a)
    if b.constant and halves and halves.dtype == factors.operands[1].dtype == "f16":  # the kernel widens it
        factors = factors._replace(operands=[halves, *factors.operands[1:]])
    sums = graph.make("matmul", factors.operands, factors.coding, shape, factors.dtype)
    return sums.to(a.dtype) * factors.scale if factors.scale else sums


def grouped_matmul(
    a: Tensor, codes: Tensor, scales: Tensor, zero: Tensor, bits: int, group: int, quantise: bool
) -> Tensor:
    """By unsigned weights with a row of `codes` for each column, and a scale for each `group` of k: `[groups, n]`.

    `zero` is like the scales, or one number. With `quantise`, each group of a row of `a` is rounded to 8 bits.
    """
    fields = {"dtype": f"u{bits}", "transposed": True, "group": group, "scale": "group", "scale_dtype": scales.dtype}
    weights = (*fields.items(), ("zero_point", "group" if zero.rank else "tensor"))
    coding = Coding(("weights_scale", "weights_zero_point"), (("quantize", group),) if quantise else (), weights)
    operands = [a, move_axis(codes, 0, 1), scales, zero.to("s32")]
    return a.graph.make("matmul", operands, coding, (*a.shape[:-1], codes.shape[0]), a.dtype)


def recur(cell: str, x: Tensor, parameters: Sequence[Tensor], states: Sequence[Tensor], reverse: bool) -> list[Tensor]:
    """The last states, and then all outputs. `parameters` are ONNX's W, R and their two biases, for one direction."""
    (steps, batch, _), hidden, order = x.shape, states[0].shape[1], _GATES[cell]
    x.graph.require_equal(x.shape[2], parameters[0].shape[1], "the input's size does not fit the weights")
    x = resized(x, (steps, batch, parameters[0].shape[1]))
    parameters = [concat([narrow(each, 0, gate * hidden, hidden) for gate in order], 0) for each in parameters]
    y = x.graph.make("rnn", [x, *parameters, *states], (cell, reverse), (steps + len(states), batch, hidden), x.dtype)
    return [*(pick(y, 0, steps + i) for i in range(len(states))), narrow(y, 0, 0, steps)]
