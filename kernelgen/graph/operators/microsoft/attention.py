"""`Attention`, `MultiHeadAttention` and `RotaryEmbedding`."""

from collections.abc import Sequence

import numpy as np

from kernelgen.graph.operators.call import Call
from kernelgen.graph.operators.heads import (
    Attended,
    Mask,
    as_heads,
    attend,
    extended,
    per_entry,
    rotated_at,
    side_by_side,
    written,
)
from kernelgen.graph.operators.shapes import of_shape, shape_from, split
from kernelgen.graph.primitives import concat, iota, take, take_along, where
from kernelgen.graph.products import linear
from kernelgen.graph.values import require_within
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import move_axis, narrow, pick, replaced, reshape, unsqueeze


def one_size(x: Tensor, what: str) -> Size:
    """Reads the one element of an integer tensor as a size, which must not be negative."""
    x.builder.require_equal(x.count, 1, f"{what} must have one element")
    (size,) = shape_from(reshape(x, (1,)).to("s64"), what)
    return size


def _outside_of_spans(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """A mask of one axis has each entry's end. Then come the starts, or 2 * batch + 2 offsets that only repeat it."""
    builder = mask.builder
    builder.meet_if_alike(mask.shape[0], batch)
    count, batch = builder.joined(mask.shape[0]), builder.joined(batch)
    has_no_starts = algebra.differs(count, 2 * batch)
    misfit = algebra.differs(count, batch) * has_no_starts * algebra.differs(count, 3 * batch + 2)
    builder.require_natural(-misfit, "a mask of ", count, " numbers does not fit a batch of ", batch)
    key = iota(builder, keys, 3, 4)
    ends = narrow(mask, 0, 0, batch)
    require_within(ends, 0, keys, "the mask's end")
    is_outside = key >= per_entry(ends, batch, "the mask")
    if count == batch or has_no_starts == 1:
        return is_outside
    starts = take_along(mask, 0, iota(builder, batch) + batch).to("s64") * (1 - has_no_starts)
    require_within(starts, 0, keys, "the mask's start")
    return is_outside | (key < per_entry(starts, batch, "the mask"))


def _padding(mask: Tensor, q: Tensor, keys: Size, past: Size) -> Tensor:
    """True for the keys that a mask filters out."""
    batch, _, queries, _ = q.shape
    if mask.rank == 1:
        return _outside_of_spans(mask, batch, keys)
    is_padding = mask.to("s64") <= 0 if mask.dtype == "bool" else mask <= 0
    if mask.rank == 2:  # one column is a placeholder, which hides nothing
        is_real = mask.builder.scalar(algebra.differs(mask.shape[1], 1) + algebra.less(keys, 2), "s64") > 0
        return unsqueeze(is_padding & is_real, 1, 2)
    if mask.rank == 3:
        return unsqueeze(is_padding, 1)
    for room in (mask.shape[2] - past - queries, mask.shape[3] - keys):  # it is made for the longest sequence
        mask.builder.require_natural(room, "a sequence of ", keys, " keys passes the end of the mask")
    return narrow(narrow(is_padding, 2, past, queries), 3, 0, keys)


def _masked_attention(
    n: Call, q: Tensor, k: Tensor, v: Tensor, past: Size, mask: Tensor | None, bias: Tensor | None
) -> Attended:
    """The first `past` keys come from a cache."""
    queries, keys = q.shape[2], k.shape[2]
    biases = [bias] if bias else []
    last = None
    if mask:
        filtered = n.builder.scalar(n.get("mask_filter_value", -10000.0), "f32")
        biases.append(where(_padding(mask, q, keys, past), filtered, 0))
    if n["unidirectional"]:
        last = iota(n.builder, queries, 2, 4) + past
        if past + queries != keys:  # as in ONNX Runtime, the last query sees every key
            last = where(last.eq(past + queries - 1), n.builder.scalar(keys - 1, "s64"), last)
    return attend(q, k, v, Mask(biases, last=last), scale=n["scale"] or None, empty_rows_are_nan=True)


def _cached(cache: Tensor | None, new: Tensor, past: Size | None) -> tuple[Tensor, Tensor]:
    """The next cache, and its slots that are in use. With `past`, only so many of the given cache's are."""
    if not cache:
        return new, new
    if past is None:
        present = extended(cache, new)
        return present, present
    capacity = cache.shape[2]
    total = past + new.shape[2]
    new.builder.require_natural(capacity - total, total, " tokens pass the end of a cache of ", capacity)
    present = written(of_shape(cache, replaced(new.shape, 2, capacity), "the cache"), new, past)
    return present, narrow(present, 2, 0, total)


def attention(
    n: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    past: Tensor | None,
    added: Tensor | None,
    past_length: Tensor | None,
) -> tuple[Tensor, ...]:
    sizes = n["qkv_hidden_sizes"] or [weights.shape[1] // 3] * 3
    if len(sizes) != 3 or not all(map(n.builder.is_natural, sizes)):
        raise Refused(f"its qkv_hidden_sizes must be three sizes, and is {list(sizes)}")
    projections = [linear(x, part) for part in split(weights, 1, sizes)]
    if bias:
        projections = [part + shift for part, shift in zip(projections, split(bias, 0, sizes), strict=True)]
    return projected_attention(n, projections, mask, past, added, past_length)


def projected_attention(
    n: Call,
    projections: Sequence[Tensor],
    mask: Tensor | None,
    past: Tensor | None,
    added: Tensor | None = None,
    past_length: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`Attention` after its projection. Its cache has the keys and the values along its first axis."""
    if n["do_rotary"]:  # `rotary_embedding_dim` has no meaning without it
        raise Refused("do_rotary is not supported, as in ONNX Runtime on a CPU; use RotaryEmbedding nodes")
    q, k, v = (as_heads(x, n["num_heads"]) for x in projections)
    used = None
    if past:
        n.builder.require_equal(past.shape[0], 2, "the past must hold keys and values")
    if past and n["past_present_share_buffer"]:
        if not past_length:
            raise Refused("with past_present_share_buffer it needs past_sequence_length")
        used = one_size(past_length, "past_sequence_length")
    present_key, k = _cached(pick(past, 0, 0) if past else None, k, used)
    present_value, v = _cached(pick(past, 0, 1) if past else None, v, used)
    y = side_by_side(_masked_attention(n, q, k, v, k.shape[2] - q.shape[2], mask, added).result)
    if not n.wants(1):
        return (y,)
    return y, concat([unsqueeze(present_key, 0), unsqueeze(present_value, 0)], 0)


def _unpacked(n: Call, x: Tensor, count: int) -> list[Tensor]:
    """Splits `[batch, length, heads, count, size]` into `count` tensors of heads."""
    x = of_shape(x, (*x.shape[:2], n["num_heads"], count, x.shape[4]), "the packed input")
    return [move_axis(pick(x, 3, part), 2, 1) for part in range(count)]


def _projections(n: Call, query: Tensor, key: Tensor | None, value: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    """The heads of `MultiHeadAttention`'s queries, keys and values. Those that come as heads have their bias."""
    ranks = tuple(x.rank if x else None for x in (query, key, value))
    if ranks == (5, None, None):
        parts = _unpacked(n, query, 3)
    elif key and ranks == (3, 5, None):
        parts = [as_heads(query, n["num_heads"]), *_unpacked(n, key, 2)]
    elif key and value and ranks in ((3, 3, 3), (3, 4, 4)):
        parts = [as_heads(x, n["num_heads"]) for x in (query, key, value)]
    else:
        raise Refused("it takes a packed query alone, a query and a packed key, or a query, a key and a value")
    if bias:
        shifts = split(bias, 0, [x.shape[1] * x.shape[3] for x in parts])
        for i in range(1 if ranks[1] == 4 else 3):
            parts[i] += reshape(shifts[i], (parts[i].shape[1], 1, parts[i].shape[3]))
    return parts


def _by_beam(x: Tensor, sources: Tensor, past: Size) -> Tensor:
    """`sources` is `[batch, beams, slots]`: the beam in whose cache each past token of each beam lies."""
    builder = x.builder
    beams = sources.shape[1]
    builder.require_equal(sources.shape[0] * beams, x.shape[0], "cache_indirection does not fit the batch")
    builder.require_natural(sources.shape[2] - past, past, " past tokens pass the end of cache_indirection")
    require_within(narrow(sources, 2, 0, past), 0, beams - 1, "the beam")
    slot, entry = iota(builder, x.shape[2], 2, 4), iota(builder, x.shape[0], 0, 4)
    beam = take(reshape(sources, (x.shape[0], sources.shape[2])), [0, slot], (x.shape[0], 1, x.shape[2], 1))
    return take(x, [where(slot < past, entry - entry % beams + beam.to("s64"), entry), 1, 2, 3], x.shape)


def multi_head_attention(
    n: Call,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    added: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    past_length: Tensor | None,
    beams: Tensor | None,
) -> tuple[Tensor, ...]:
    if bool(past_key) != bool(past_value):
        raise Refused("it takes both past_key and past_value, or neither")
    q, new_key, new_value = _projections(n, query, key, value, bias)
    used = one_size(past_length, "past_sequence_length") if past_key and past_length else None
    present_key, k = _cached(past_key, new_key, used)
    present_value, v = _cached(past_value, new_value, used)
    past = k.shape[2] - new_key.shape[2]
    if beams and past_key:
        k, v = _by_beam(k, beams, past), _by_beam(v, beams, past)
    attended = _masked_attention(n, q, k, v, past, mask, added)
    scores = attended.masked
    if n["unidirectional"]:  # the hidden keys' scores are the lowest finite number
        scores = scores.apply("max", float(np.finfo(np.float32).min))
    return side_by_side(attended.result), present_key, present_value, scores


def rotary_embedding(n: Call, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As in ONNX Runtime, `scale` does not change the result, and `is_packed_batching` only allows a longer input."""
    half = cos.shape[1]
    if n["rotary_embedding_dim"]:
        half = n["rotary_embedding_dim"] // 2
        room = algebra.smaller(half, cos.shape[1] - half)
        n.builder.require_natural(room, "the tables do not fit rotary_embedding_dim")
        sin = narrow(of_shape(sin, cos.shape, "sin_cache"), 1, 0, half)
        cos = narrow(cos, 1, 0, half)
    n.builder.require_natural(half - 1, "its tables are empty")
    heads = as_heads(x, n["num_heads"] or x.shape[-1] // (2 * half))
    length, rows = heads.shape[2], cos.shape[0]
    if positions.rank == 2:
        require_within(positions, 0, rows - 1, "the position")
    else:
        require_within(positions, 0, rows - length, "the first position")
        positions = iota(n.builder, length, 1, 2) + reshape(positions, ()).to("s64")
    y = rotated_at(heads, positions, cos, sin, n["interleaved"])
    return y if x.rank == 4 else side_by_side(y)
