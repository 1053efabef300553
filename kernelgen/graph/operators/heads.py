"""Attention and rotary embeddings as `com.microsoft` has them. Heads are `[batch, heads, length, size]`."""

import math
from collections.abc import Sequence

from kernelgen.graph import algebra
from kernelgen.graph.algebra import Size
from kernelgen.graph.compression import linear
from kernelgen.graph.errors import Refused
from kernelgen.graph.operators.call import Call
from kernelgen.graph.operators.linear import transposed
from kernelgen.graph.operators.reductions import precise, softmax
from kernelgen.graph.operators.shapes import shape_from, split
from kernelgen.graph.primitives import concat, iota, pad, resized, scatter, take_along, where
from kernelgen.graph.products import matmul
from kernelgen.graph.tensors import Tensor
from kernelgen.graph.views import along, expand_to, flip, move_axis, narrow, pick, replaced, reshape, unsqueeze


def _as_heads(x: Tensor, heads: Size) -> Tensor:
    return x if x.rank == 4 else move_axis(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def _side_by_side(x: Tensor) -> Tensor:
    return reshape(move_axis(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def _default_scale(scores: Tensor, depth: Size) -> Tensor | float:
    """1 / sqrt(head size)."""
    if isinstance(depth, int):
        return 1 / math.sqrt(max(depth, 1))
    return 1 / scores.graph.scalar(algebra.larger(depth, 1), scores.dtype).apply("sqrt")


def _attend(n: Call, q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor | None], seen: Tensor | None) -> Tensor:
    """A key that is not `seen` gets no weight at all. The heads of queries that share one of keys become its rows."""
    batch, heads, length, depth = q.shape

    def by_keys(x: Tensor, last: Size) -> Tensor:
        rows = heads // k.shape[1] * length
        return reshape(expand_to(x, (batch, heads, length, last)), (batch, k.shape[1], rows, last))

    scores = matmul(by_keys(precise(q), depth), transposed(precise(k)))
    scores = scores * (n["scale"] or _default_scale(scores, depth))
    scores = (scores / n["softcap"]).apply("tanh") * n["softcap"] if n["softcap"] else scores
    for bias in filter(None, biases):
        scores = scores + by_keys(bias.to(scores.dtype), k.shape[2])
    y = matmul(softmax(where(by_keys(seen, k.shape[2]), scores, -math.inf) if seen else scores, [3]), precise(v))
    return _side_by_side(reshape(y, (batch, heads, length, y.shape[3]))).to(q.dtype)


def _masked_attention(n: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor:
    """A mask has 0 for each key that is padding or, with one axis, the ends and perhaps the starts of the keys."""
    batch, _, queries, _ = q.shape
    key, padding = iota(n.graph, k.shape[2], 3, 4), None
    if mask and mask.rank == 1:
        ends = (
            along(narrow(mask, 0, 0, batch), 0, 4).to("s64") if mask.count == 2 * batch else along(mask, 0, 4).to("s64")
        )
        starts = along(narrow(mask, 0, batch, batch), 0, 4).to("s64") if mask.count == 2 * batch else 0
        padding = (key >= ends) | (key < starts)
    elif mask and mask.rank < 4:
        padding = unsqueeze(mask, *range(1, 5 - mask.rank)).eq(0)
    elif mask:
        raise Refused("a mask with four axes is not supported")
    filtered = padding and where(padding, n.graph.scalar(n.get("mask_filter_value", -10000.0), "f32"), 0)
    seen = key <= iota(n.graph, queries, 2, 4) + (k.shape[2] - queries) if n["unidirectional"] else None
    return _attend(n, q, k, v, [bias, filtered], seen)


def attention(n: Call, x: Tensor, weights: Tensor, *more: Tensor | None) -> tuple[Tensor, ...]:
    bias, mask, past, added = (*more, None, None, None, None)[:4]
    sizes = n["qkv_hidden_sizes"] or [weights.shape[1] // 3] * 3
    parts = zip(split(weights, 1, sizes), split(bias, 0, sizes) if bias else [0] * 3, strict=True)
    return projected_attention(n, [linear(x, part) + shift for part, shift in parts], mask, past, added)


def projected_attention(n: Call, projections: Sequence[Tensor], *more: Tensor | None) -> tuple[Tensor, ...]:
    (q, k, v), (mask, past, added) = (_as_heads(x, n["num_heads"]) for x in projections), more
    if past:
        k, v = concat([pick(past, 0, 0), k], 2), concat([pick(past, 0, 1), v], 2)
    present = [concat([unsqueeze(k, 0), unsqueeze(v, 0)], 0)] if n.wants(1) else []
    return _masked_attention(n, q, k, v, mask, added), *present


def multi_head_attention(n: Call, query: Tensor, *more: Tensor | None) -> tuple[Tensor, ...]:
    key, value, bias, mask, added, past_key, past_value = (*more, *[None] * 7)[:7]
    if not key or not value:
        raise Refused("packed queries, keys and values are not supported")
    q, k, v = (_as_heads(x, n["num_heads"]) for x in (query, key, value))
    if bias:
        shifts = split(bias, 0, [x.shape[1] * x.shape[3] for x in (q, k, v)])
        shifted = [x + reshape(shift, (x.shape[1], 1, x.shape[3])) for x, shift in zip((q, k, v), shifts, strict=True)]
        q, k, v = (shifted[0], k, v) if key.rank == 4 else shifted
    if past_key and past_value:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
    return _masked_attention(n, q, k, v, mask, added), k, v


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: object) -> Tensor:
    """`cos` and `sin` broadcast over the pairs of the last axis that turn. Any further elements stay."""
    half, axis = cos.shape[-1], x.rank if interleaved else x.rank - 1
    x.graph.require_natural(x.shape[-1] - 2 * half, "the rotated part is longer than a head")
    turning, rest = split(x, x.rank - 1, [2 * half, x.shape[-1] - 2 * half])
    pairs = reshape(turning, (*x.shape[:-1], *((half, 2) if interleaved else (2, half))))
    cos, sin = (unsqueeze(table, axis - x.rank - 1) for table in (cos, sin))
    signs = along(x.graph.literal([-1, 1], x.dtype), axis, pairs.rank)
    return concat([reshape(pairs * cos + flip(pairs, axis) * signs * sin, turning.shape), rest], -1)


def _turned(x: Tensor, positions: Tensor, tables: Sequence[Tensor], interleaved: object) -> Tensor:
    """Heads, by the positions of each entry of the batch."""
    cos, sin = (take_along(table, 0, unsqueeze(positions, 1), checked=True) for table in tables)
    return rotated(x, cos, sin, interleaved)


def rotary_embedding(n: Call, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads = _as_heads(x, n["num_heads"] or x.shape[-1] // (2 * cos.shape[1]))
    if positions.rank < 2:  # the first one
        positions = iota(n.graph, heads.shape[2], 1, 2) + reshape(positions, ())
    half = (n["rotary_embedding_dim"] or 2 * cos.shape[1]) // 2
    y = _turned(
        heads, positions, [split(table, 1, [half, table.shape[1] - half])[0] for table in (cos, sin)], n["interleaved"]
    )
    return y if x.rank == 4 else _side_by_side(y)


def _like(past: Tensor, new: Tensor) -> Tensor:
    for axis in (0, 1, 3):
        past.graph.require_equal(past.shape[axis], new.shape[axis], "the cache does not fit the keys and values")
    return resized(past, replaced(new.shape, 2, past.shape[2]))


def group_query_attention(n: Call, query: Tensor, *more: Tensor | None) -> tuple[Tensor, ...]:
    key, value, past_key, past_value, last, total, cos, sin, given, bias = (*more, *[None] * 10)[:10]
    if not last or not total:
        raise Refused("it lacks seqlens_k or total_sequence_length")
    counts, length = (n["num_heads"], n["kv_num_heads"], n["kv_num_heads"]), query.shape[1]
    q, k, v = (
        map(_as_heads, (query, key, value), counts)
        if key and value
        else split(_as_heads(query, sum(counts)), 1, counts)
    )
    (keys,) = shape_from(total.to("s64"), "total_sequence_length")
    # In a first prompt every entry begins at 0, and shorter ones are padded at their end.
    is_first = n.graph.scalar(keys, "s64").eq(length)
    positions = where(is_first, 0, along(last.to("s64"), 0, 2) + 1 - length) + iota(n.graph, length, 1, 2)
    if n["do_rotary"] and cos and sin:
        if not given:
            n.graph.require_natural(
                cos.shape[0] - keys, "a context of ", keys, " tokens passes the limit of ", cos.shape[0]
            )
        q, k = (_turned(x, given or positions, (cos, sin), n["rotary_interleaved"]) for x in (q, k))
    places = unsqueeze(positions, 1, 3)
    if past_key and past_value:
        room = [0, 0, algebra.larger(keys - past_key.shape[2], 0), 0]
        k, v = (
            scatter(pad(_like(past, new), [0] * 4, room), [0, 1, places, 3], new)
            for past, new in ((past_key, k), (past_value, v))
        )
    place = iota(n.graph, k.shape[2], 3, 4)
    seen = (
        (place <= places) & (place > places - n["local_window_size"])
        if n.get("local_window_size", -1) > 0
        else place <= places
    )
    return _attend(n, q, k, v, [bias], seen), k, v
