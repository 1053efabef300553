"""The primitives that run on the product: matrix multiplication and convolution.

| `op` | operands | `data` |
|---|---|---|
| matmul | `[…, m, k]`, and `[k, n]` or `[…, k, n]` with the same leading axes | none |
| conv | `[n, c, h, w]` and `[out, c / groups, kh, kw]` | a `Window` |
"""

from collections.abc import Sequence
from typing import NamedTuple

from kernelgen.config.conv2d import MAX_WINDOW
from kernelgen.graph import algebra
from kernelgen.graph.algebra import Size
from kernelgen.graph.errors import Refused
from kernelgen.graph.primitives import full, is_zero, pad, reduce, resized
from kernelgen.graph.tensors import Tensor
from kernelgen.graph.views import (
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


class Window(NamedTuple):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    groups: int


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's."""
    if not a.rank or not b.rank or a.dtype != b.dtype:
        raise Refused(f"{a!r} and {b!r} are not matrices of one type")
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2 if b.rank > 1 else -1)
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    graph, k = a.graph, b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    graph.require_equal(a.shape[-1], b.shape[-2], "the inner sizes of a matrix product differ")
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]], a)
    shape = (*batch, a.shape[-2], b.shape[-1])
    if k == 0 or 0 in shape:
        return full(graph, shape, 0, a.dtype)
    a, b = resized(a, (*a.shape[:-1], k)), resized(b, (*b.shape[:-2], k, b.shape[-1]))
    a = expand(a, (*batch, *a.shape[-2:]))
    if a.dtype not in PRODUCT_TYPES:
        return squeeze(reduce("add", unsqueeze(a, -1) * unsqueeze(b, -3), [-2]), -2)
    shared = set(b.shape[:-2]) <= {1} and (b.constant or b.rank == 2)
    b = reshape_unchecked(b, b.shape[-2:]) if shared else expand(b, (*batch, *b.shape[-2:]))
    return graph.make("matmul", [a, b], None, shape, a.dtype)


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """Of bytes less their zero points, in s32."""
    return matmul(*(x.to("s32") - zero.to("s32") if zero else x.to("s32") for x, zero in ((a, a_zero), (b, b_zero))))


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
    if x.dtype != weights.dtype or x.dtype not in PRODUCT_TYPES:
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
    window = Window(tuple(strides), tuple(dilations), margins[:2], margins[2:], groups)
    return graph.make("conv", [x, weights], window, (x.shape[0], kernel[0], *outputs), x.dtype)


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
