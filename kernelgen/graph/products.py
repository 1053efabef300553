"""The primitives that run on the product: matrix multiplication, convolution and recurrence.

- matmul: of `[…, m, k]`, and `[k, n]` or `[…, k, n]` with the same leading axes. Its `data` is a `Coding`.
- conv: of `[n, c, h, w]` and `[out, c / groups, kh, kw]`. Its `data` is a `Window`, which has a `Coding`.
- rnn: of the `rnn` kernel's inputs, in order. `data` is the cell and whether it runs backwards. The result has the
  output of each step, and then the last states.

Further operands are the zero points and scales that the coding names. A product of two integer factors is s32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelgen.config.conv2d import MAX_WINDOW
from kernelgen.graph import algebra
from kernelgen.graph.algebra import Size
from kernelgen.graph.codes import coded, viewed
from kernelgen.graph.errors import Refused
from kernelgen.graph.primitives import concat, full, is_zero, pad, reduce, resized
from kernelgen.graph.tensors import VIEWS, Tensor
from kernelgen.graph.views import (
    along,
    broadcast_shape,
    expand,
    fixed,
    move_axis,
    narrow,
    pick,
    replaced,
    reshape,
    reshape_unchecked,
    squeeze,
    unsqueeze,
)

PRODUCT_TYPES = ("f32", "f16", "bf16")


_GATES = {"vanilla": (0,), "lstm": (0, 2, 3, 1), "gru": (1, 0, 2)}  # ONNX's number for each of the kernel's
Fields = tuple[tuple[str, Any], ...]


class Coding(NamedTuple):
    arguments: tuple[str, ...] = ()  # of the kernel, one for each further operand
    src: Fields = ()  # of the kernel's config
    weights: Fields = ()


class Window(NamedTuple):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    groups: int
    coding: Coding


class _Factors(NamedTuple):
    """A product's operands as its kernel reads them. Its sums are then of this type, and lack this factor."""

    operands: list[Tensor]
    coding: Coding
    dtype: str
    scale: Tensor | None = None  # a number, or a vector along the result's columns


def _before_widening(x: Tensor) -> Tensor | None:
    """Weights that a model widens stay as it keeps them."""
    if x.op in VIEWS:
        narrower = _before_widening(x.operands[0])
        return narrower and viewed(x, narrower)
    return x.operands[0] if x.op == "map" and x.data[0] == "cast" and x.operands[0].dtype in PRODUCT_TYPES else None


def _factors(a: Tensor, b: Tensor, columns: int) -> _Factors:
    """Bytes stay bytes, if only the weights' zero point and scale vary, and only along their axis `columns`."""
    src, weights = coded(a), coded(b)
    if b.constant and b.dtype == "f32" and (narrower := _before_widening(b)):
        return _Factors([a, narrower], Coding(), a.dtype)
    if not (weights and weights.varies_only_along(columns) and (b.constant or a.dtype == "s32")):
        return _Factors([a, b], Coding(), a.dtype)
    src = src if src and src.is_uniform else None
    if not src and a.dtype == "s32":
        return _Factors([a, b], Coding(), a.dtype)
    zeros, fields = dict[str, Tensor](), dict[str, Fields]()
    for name, side in (("src", src), ("weights", weights)):
        if side and not is_zero(side.zero):
            zero = side.zero.core.to("s32")
            zeros[f"{name}_zero_point"] = reshape_unchecked(zero, () if zero.count == 1 else (zero.count,))
            fields[name] = (("zero_point", "tensor" if zero.count == 1 else "channel"),)
    scale = reshape_unchecked(weights.scale.core, (weights.scale.core.count,))
    scale = scale * reshape_unchecked(src.scale.core, ()) if src else scale
    operands = [src.codes if src else a, weights.codes, *zeros.values()]
    return _Factors(operands, Coding(tuple(zeros), **fields), "s32" if src else a.dtype, scale)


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
    return (x.operands[0], reshape_unchecked(x.operands[1].core, ())) if view.op == "slice" else None


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's."""
    if not a.rank or not b.rank or a.dtype != b.dtype:
        raise Refused(f"{a!r} and {b!r} are not matrices of one type")
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2 if b.rank > 1 else -1)
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if not b.constant and (scaled := _scaled_slice(a)):
        return matmul(scaled[0], b) * scaled[1]
    if not b.constant and (scaled := _scaled_slice(b)):
        return matmul(a, scaled[0]) * scaled[1]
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
    factors = _factors(a, b, -1)
    if not factors.scale and a.dtype not in PRODUCT_TYPES:
        return squeeze(reduce("add", unsqueeze(a, -1) * unsqueeze(b, -3), [-2]), -2)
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


def output_size(x: Tensor, size: Size, reach: Size, stride: int, *, ceil: bool = False) -> Size:
    """How many places a window has along an axis that is so long with its padding."""
    room = size - reach + (stride - 1 if ceil else 0)
    x.graph.require_natural(room, "a window of ", reach, " does not fit into ", size, " elements with their padding")
    count = room // stride + 1
    x.graph.natural[count] = None
    return count


def _without_padding(x: Tensor, before: list[Size], after: list[Size]) -> Tensor:
    """Zeros that were joined to the image become the convolution's own padding."""
    while x.op == "concat" and x.data >= 2:
        inner = [part for part in x.operands if not is_zero(part)]
        if len(inner) != 1:
            break
        place = x.operands.index(inner[0])
        margins = [sum(part.shape[x.data] for part in side) for side in (x.operands[:place], x.operands[place + 1 :])]
        if fixed(margins) is None or not algebra.at_least(MAX_WINDOW // 2, sum(margins)):
            break
        before[x.data - 2] += margins[0]
        after[x.data - 2] += margins[1]
        x = inner[0]
    return x


def convolve(
    x: Tensor, weights: Tensor, strides: Sequence[int], dilations: Sequence[int], pads: Sequence[Size], groups: int
) -> Tensor:
    """Over any number of axes. `pads` has the margins before each, then those after."""
    graph, rank, kernel = x.graph, x.rank - 2, fixed(weights.shape)
    if kernel is None or min(kernel, default=0) < 1:
        raise Refused(f"the weights' shape must be known when the model is built, and not empty; it is {weights!r}")
    if rank < 1 or weights.rank != x.rank or groups < 1 or kernel[0] % groups:
        raise Refused(f"the weights {weights!r} in {groups} groups do not fit the input {x!r}")
    if x.dtype != weights.dtype or x.dtype not in (*PRODUCT_TYPES, "s32"):
        raise Refused(f"a convolution of {x.dtype} with {weights.dtype} is not supported")
    graph.require_equal(x.shape[1], kernel[1] * groups, "the input's channels do not fit the weights")
    before, after = list(pads[:rank]), list(pads[rank:])
    x = _without_padding(resized(x, replaced(x.shape, 1, kernel[1] * groups)), before, after)
    if fixed(before + after) is None or rank > 2:
        outer = slice(None if fixed(before + after) is None else rank - 2)
        zeros: list[Size] = [0] * rank
        x = pad(x, [0, 0, *before[outer], *zeros][: x.rank], [0, 0, *after[outer], *zeros][: x.rank])
        before[outer], after[outer] = zeros[outer], zeros[outer]
    outputs = [
        output_size(x, size + start + end, (taps - 1) * dilation + 1, stride)
        for size, start, end, taps, dilation, stride in zip(
            x.shape[2:], before, after, kernel[2:], dilations, strides, strict=True
        )
    ]
    if rank == 1:
        x, weights = unsqueeze(x, 2), unsqueeze(weights, 2)
        return squeeze(convolve(x, weights, [1, *strides], [1, *dilations], [0, *before, 0, *after], groups), 2)
    if rank > 2:
        return _by_planes(x, weights, outputs, strides, dilations, [*before[1:], *after[1:]], groups)
    margins = fixed(before + after) or ()
    if min(margins) < 0 or max(*margins, *strides, *dilations, *kernel[2:]) > MAX_WINDOW:
        raise Refused(f"padding must not be negative, and no part of a window may exceed {MAX_WINDOW}")
    factors = _factors(x, weights, 0)
    if not factors.scale and x.dtype == "s32":
        raise Refused("a convolution of integers needs bytes, with one zero point for the input")
    window = Window(tuple(strides), tuple(dilations), margins[:2], margins[2:], groups, factors.coding)
    sums = graph.make("conv", factors.operands, window, (x.shape[0], kernel[0], *outputs), factors.dtype)
    return sums.to(x.dtype) * along(factors.scale, 1, 4) if factors.scale else sums


def _by_planes(
    x: Tensor,
    weights: Tensor,
    outputs: list[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: list[Size],
    groups: int,
) -> Tensor:
    """The first axis joins the batch, and each of its taps is a convolution over the other axes."""
    total = None
    for tap in range(algebra.typical(weights.shape[2])):
        planes = move_axis(narrow(x, 2, tap * dilations[0], outputs[0], strides[0]), 2, 1)
        images = reshape(planes, (x.shape[0] * outputs[0], *planes.shape[2:]))
        part = convolve(images, pick(weights, 2, tap), strides[1:], dilations[1:], pads, groups)
        total = part if total is None else part + total
    assert total is not None
    return move_axis(reshape(total, (x.shape[0], outputs[0], *total.shape[1:])), 1, 2)
