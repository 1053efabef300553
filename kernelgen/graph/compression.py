"""Linear layers with their float weights compressed. The rounding is code that runs at load, a tensor at a time."""

import itertools
from typing import Any, NamedTuple

from kernelgen.config.graph import Compression
from kernelgen.graph.halves import unrounded
from kernelgen.graph.primitives import clip, pad, reduce, take_along, where
from kernelgen.graph.products import PRODUCT_TYPES, Coding, matmul
from kernelgen.graph.tensors import Tensor, fingerprint
from kernelgen.graph.views import fixed, move_axis, narrow, pick, reshape, unsqueeze
from kernelgen.hardware.dtypes import CODE_VALUES, DTYPES, DType

SMALLEST = 32  # of either side. A smaller matrix is rather a table, such as rotary frequencies, than a layer
SPAN = 64  # of the activations that share a scale, if the weights have no groups
RANGES = (1.12, 1.09, 1.06, 1.04, 1.02, 1, 0.98, 0.96, 0.94, 0.92, 0.9, 0.87)  # tried for a 4-bit group, over its own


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
    codes, tables = _rounded(move_axis(b, 0, 1).to("f32"), dtype, group)
    fields: dict[str, Any] = {"dtype": dtype.name, "transposed": True, "scale_dtype": "bf16", "group": group}
    fields |= dict.fromkeys(tables, "group")
    src = (("quantize", span),) if span and dtype.is_integer else ()
    coding = Coding(tuple(f"weights_{name}" for name in tables), src, tuple(fields.items()))
    return graph.make("matmul", [a, move_axis(codes, 0, 1), *tables.values()], coding, product.shape, a.dtype)


def _needs_8_bits(k: int, n: int) -> str | None:
    if n >= 16 * k:
        return "its errors go straight into the choice among its many outputs"
    return "it narrows its input, so each of its errors counts for more" if 2 * n <= k else None


class _Grid(NamedTuple):
    """The values that a group's codes can have."""

    dtype: DType
    scale: Tensor  # bf16, in which no weight is too small to have one
    zero: Tensor | None

    @classmethod
    def over(cls, dtype: DType, least: Tensor, most: Tensor) -> "_Grid":
        low, high = (min(values), max(values)) if (values := CODE_VALUES.get(dtype)) else (dtype.low, dtype.high)
        scale = (most * (1 / high)).apply("max", least * (1 / low)) if low else most * (1 / high) - least * (1 / high)
        grid = cls(dtype, scale.to("bf16"), None)
        return grid if low else grid._replace(zero=clip(grid.in_steps(-least).apply("round"), 0, high))

    def in_steps(self, x: Tensor) -> Tensor:
        scale = self.scale.to("f32")
        return x / where(scale > 0, scale, 1)

    def nearest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, and their values in steps."""
        graph, steps, zero = x.graph, self.in_steps(x), self.zero or 0
        if self.dtype.is_integer:
            codes = clip(steps.apply("round") + zero, self.dtype.low, self.dtype.high)
            return codes, codes - zero
        values = CODE_VALUES[self.dtype]
        codes = graph.scalar(values.index(min(values)), "f32")
        for lower, upper in itertools.pairwise(sorted(set(values))):
            codes = where(steps > (lower + upper) / 2, graph.scalar(values.index(upper), "f32"), codes)
        return codes, take_along(graph.literal(values, "f32"), 0, codes.to("s64"))


def _rounded(rows: Tensor, dtype: DType, group: int) -> tuple[Tensor, dict[str, Tensor]]:
    """The codes of `[n, k]` weights, with their scales and zero points, as the kernel takes them."""
    n, k = fixed(rows.shape) or ()
    length = min(group, k + k % 2)
    groups = reshape(pad(rows, [0, 0], [0, -k % length]), (n, -(-k // length), 1, length))
    least, most = reduce("min", groups, [3]).apply("min", 0), reduce("max", groups, [3]).apply("max", 0)
    share: Any = 1
    if dtype.bits == 4:
        shares = unsqueeze(rows.graph.literal(RANGES, "f32"), 1)
        grid = _Grid.over(dtype, least * shares, most * shares)
        errors = grid.nearest(groups)[1] - grid.in_steps(groups)
        importance = abs(groups) + (most * 0.25 - least * 0.25)  # large weights count for more in a model's results
        totals = reduce("add", errors * errors * importance, [3]) * (shares * shares)
        share = reduce("max", where(totals <= reduce("min", totals, [2]), shares, 0), [2])
    grid = _Grid.over(dtype, least * share, most * share)
    codes = reshape(grid.nearest(groups)[0], (n, groups.count // n))
    if dtype.bits == 4:
        nibbles = where(codes < 0, codes + 16, codes) if dtype.kind == "signed" else codes
        pairs = reshape(nibbles, (n, codes.shape[1] // 2, 2))
        codes = narrow((pick(pairs, 2, 0) + pick(pairs, 2, 1) * 16).to("u8"), 1, 0, -(-k // 2))
    else:
        codes = narrow(codes.to(dtype.name), 1, 0, k)
    tables = {"scale": grid.scale} | ({"zero_point": grid.zero.to("s32")} if grid.zero else {})
    return codes, {name: move_axis(reshape(x, groups.shape[:2]), 0, 1) for name, x in tables.items()}
