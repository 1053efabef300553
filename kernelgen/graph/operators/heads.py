"""Scaled dot-product attention and rotary embeddings, for the operators of every domain.

Heads are `[batch, heads, length, size]`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kernelgen.graph.halves import converted
from kernelgen.graph.operators.reductions import precise, softmax
from kernelgen.graph.operators.shapes import of_shape, split
from kernelgen.graph.primitives import concat, iota, scatter, take_along, where
from kernelgen.graph.products import matmul
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.nodes import Cleared, Map
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import along, expand_to, flip, move_axis, replaced, reshape, transposed, unsqueeze


class Mask(NamedTuple):
    """Which keys a query sees. Each tensor broadcasts to `[batch, heads, queries, keys]`.

    The limits are compared inside the attention step, so no array of queries by keys is ever stored for them.
    """

    biases: Sequence[Tensor] = ()  # added to the scores
    allowed: Tensor | None = None  # bool; or floats, which hide a key where they are minus infinity
    first: Tensor | None = None  # each query's first key
    last: Tensor | None = None  # each query's last key
    end: Tensor | None = None  # each entry's number of keys. Later slots may hold anything


class Attended(NamedTuple):
    """The result, and its stages as `[batch, heads, queries, keys]`. Only those that a model uses are computed."""

    result: Tensor
    scaled: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor


def as_heads(x: Tensor, heads: Size | None) -> Tensor:
    """Splits `[batch, length, heads * size]`. A tensor of four axes is heads already."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads is None or (isinstance(heads, int) and heads < 1):
        raise Refused(f"{x!r} must have four axes, or three and a positive number of heads")
    x.builder.require_natural(
        -(x.shape[2] % heads), "a width of ", x.shape[2], " is not divisible by ", heads, " heads"
    )
    return move_axis(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def side_by_side(x: Tensor) -> Tensor:
    """The inverse of `as_heads`."""
    return reshape(move_axis(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def per_entry(x: Tensor, batch: Size, what: str) -> Tensor:
    """Reshapes one integer for each entry of the batch to s64 `[batch, 1, 1, 1]`."""
    x.builder.require_equal(x.count, batch, f"{what} needs a number for each entry of the batch")
    return reshape(x.to("s64"), (batch, 1, 1, 1))


def extended(past: Tensor, new: Tensor) -> Tensor:
    """Appends new keys or values to a cache."""
    if past.rank != 4:
        raise Refused(f"a cache must have four axes, and is {past!r}")
    return concat([past, new], 2)


def cleared(cache: Tensor, end: Tensor) -> Tensor:
    """The cache with zeros from slot `end` on. That is s64, `[batch or 1, 1, 1, 1]`."""
    return cache if 0 in cache.shape else cache.builder.add(Cleared(cache, end, shape=cache.shape, dtype=cache.dtype))


def written(cache: Tensor, new: Tensor, start: Tensor | Size) -> Tensor:
    """Writes new keys or values into a cache's slots from `start` on. The caller checks that they fit."""
    slots = iota(new.builder, new.shape[2], 2, 4) + start
    return scatter(cache, [0, 1, slots, 3], converted(new, new.dtype))


def _default_scale(scores: Tensor, depth: Size) -> Tensor | float:
    """1 / sqrt(head size)."""
    if isinstance(depth, int):
        return 1 / math.sqrt(max(depth, 1))
    return 1 / scores.builder.scalar(algebra.larger(depth, 1), scores.dtype).apply("sqrt")


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies in f32 or f64. Keys or values of f16 are read where they lie."""
    if b.dtype == "f16":
        return precise(matmul(a.to("f16"), b))
    return matmul(a.to(precise(b).dtype), precise(b))


class _Rows(NamedTuple):
    """The heads of queries that share one head of keys become its rows, so that keys are never repeated."""

    queries: Tensor
    shared: Size  # the heads of keys

    def of(self, x: Tensor, columns: Size) -> Tensor:
        batch, heads, length, _ = self.queries.shape
        whole = expand_to(x, (batch, heads, length, columns))
        return reshape(whole, (batch, self.shared, heads // self.shared * length, columns))

    def as_heads(self, x: Tensor) -> Tensor:
        return reshape(x, replaced(self.queries.shape, 3, x.shape[3]))


def _masked(scores: Tensor, mask: Mask, rows: _Rows) -> Tensor:
    builder = scores.builder
    keys = scores.shape[3]
    for bias in mask.biases:
        scores += rows.of(bias.to(scores.dtype), keys)
    if mask.allowed and mask.allowed.dtype == "bool":
        scores = where(rows.of(mask.allowed, keys), scores, -math.inf)
    elif mask.allowed:
        # Made at the scores' own shape, since a comparison that is then broadcast would be stored.
        operands = [rows.of(x, keys) for x in (mask.allowed.to(scores.dtype), builder.like(-math.inf, scores))]
        scores = where(builder.add(Map("equal", tuple(operands), shape=scores.shape, dtype="bool")), -math.inf, scores)
    key = iota(builder, keys, 3, 4)
    last = mask.last
    if mask.end:
        last = last.apply("min", mask.end - 1) if last else mask.end - 1
    if mask.first:
        scores = where(rows.of(key >= mask.first, keys), scores, -math.inf)
    if last:  # outermost, where the pass `find_attention` looks for the keys that it can skip
        scores = where(rows.of(key <= last, keys), scores, -math.inf)
    return scores


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    *,
    scale: float | None = None,
    softcap: float = 0,
    sink: Tensor | None = None,
    precision: str | None = None,
    empty_rows_are_nan: bool = False,
) -> Attended:
    """softmax(mask(cap(Q·Kᵀ × scale)))·V. A `sink` has a score for each head, and `precision` is the softmax's type.

    The result has the queries' type.
    """
    if not all(x.is_float for x in (q, k, v)):
        raise Refused(f"its queries, keys and values must be floats, and are {q.dtype}, {k.dtype} and {v.dtype}")
    batch, heads, _, depth = q.shape
    shared, keys = k.shape[1:3]
    q.builder.require_natural(shared - 1, "the keys have no heads")
    q.builder.require_natural(-(heads % shared), heads, " heads of queries cannot share ", shared, " heads of keys")
    k = of_shape(k, (k.shape[0], shared, keys, depth), "the keys")
    v = of_shape(v, (v.shape[0], shared, keys, v.shape[3]), "the values")
    k, v = (expand_to(x, replaced(x.shape, 0, batch)) for x in (k, v))
    rows = _Rows(q, shared)

    scaled = _product(rows.of(precise(q), depth), transposed(k))
    scaled *= _default_scale(scaled, depth) if scale is None else scale
    capped = (scaled * (1 / softcap)).apply("tanh") * softcap if softcap > 0 else scaled
    masked = _masked(capped, mask, rows)
    logits = precise(masked.to(precision or masked.dtype))
    sinks = rows.of(along(sink.to(logits.dtype), 1, 4), 1) if sink else None
    weights = softmax(logits, [3], empty_rows_are_zero=not empty_rows_are_nan, sink=sinks)
    result = _product(weights.to(precision or weights.dtype), cleared(v, mask.end) if mask.end else v)
    return Attended(*(rows.as_heads(x).to(q.dtype) for x in (result, scaled, capped, masked, weights)))


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: object) -> Tensor:
    """Applies a rotary embedding. `cos` and `sin` have an angle for each pair; any further elements are kept."""
    half = cos.shape[-1]
    axis = x.rank if interleaved else x.rank - 1  # of `pairs`: the one that has the two members of a pair
    x.builder.require_natural(x.shape[-1] - 2 * half, "the rotated part is longer than a head")
    turning, rest = split(x, x.rank - 1, [2 * half, x.shape[-1] - 2 * half])
    pairs = reshape(precise(turning), (*x.shape[:-1], *((half, 2) if interleaved else (2, half))))
    cos, sin = (expand_to(unsqueeze(precise(table), axis - x.rank - 1), pairs.shape) for table in (cos, sin))
    signs = along(x.builder.literal([-1, 1], pairs.dtype), axis, pairs.rank)
    turned = pairs * cos + flip(pairs, axis) * signs * sin
    return concat([reshape(turned.to(x.dtype), turning.shape), rest], -1)


def rotated_at(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: object) -> Tensor:
    """Rotates heads by the tables' rows at `positions`, which is `[batch or 1, length]`. The caller checks those."""
    if cos.rank != 2 or positions.rank != 2:
        raise Refused(f"the table {cos!r} and the positions {positions!r} must have two axes")
    tables = cos, of_shape(sin, cos.shape, "sin_cache")
    cos, sin = (take_along(table, 0, unsqueeze(positions, 1)) for table in tables)
    return rotated(x, cos, sin, interleaved)
