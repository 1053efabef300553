"""`GroupQueryAttention`, whose cache has a length of its own for each entry of the batch."""

import math
from typing import NamedTuple

from kernelgen.graph.operators import quantised
from kernelgen.graph.operators.call import Call
from kernelgen.graph.operators.heads import (
    Mask,
    as_heads,
    attend,
    cleared,
    per_entry,
    rotated_at,
    side_by_side,
    written,
)
from kernelgen.graph.operators.microsoft.attention import one_size
from kernelgen.graph.operators.microsoft.blocks import unpacked
from kernelgen.graph.operators.microsoft.counted_masks import require_honoured_mask
from kernelgen.graph.operators.reductions import affine, inverse_root, precise
from kernelgen.graph.operators.shapes import of_shape, split
from kernelgen.graph.primitives import clip, iota, pad, take, where
from kernelgen.graph.values import require_within
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import expand_to, narrow, pick, replaced, reshape, strided


class Inputs(NamedTuple):
    query: Tensor
    key: Tensor | None
    value: Tensor | None
    past_key: Tensor | None
    past_value: Tensor | None
    seqlens_k: Tensor
    total_sequence_length: Tensor
    cos_cache: Tensor | None
    sin_cache: Tensor | None
    position_ids: Tensor | None
    attention_bias: Tensor | None
    head_sink: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    q_norm_weight: Tensor | None
    k_norm_weight: Tensor | None
    query_seqlens: Tensor | None


class Lengths(NamedTuple):
    """Where a call's tokens lie in their sequences. The tensors are s64, `[batch, 1, 1, 1]`."""

    total: Size  # a bound on `end`
    is_later: Size  # 0 for a first prompt, in which every entry begins at 0 and shorter ones are padded; otherwise 1
    end: Tensor  # the number of tokens after this call
    first_query: Tensor
    first_key: Tensor  # the position of the first new one, and so the number of tokens before this call


class Codec(NamedTuple):
    """How a cache holds keys or values: as they are, as s8, or as pairs of 4-bit codes with an offset of 8."""

    scale: Tensor | None = None
    bits: int = 0

    def encode(self, x: Tensor) -> Tensor:
        if not self.scale:
            return x
        steps = x.to("f32") * (1 / self.scale)
        if self.bits == 8:
            return quantised.rounded(steps, None, "s8")
        codes = quantised.rounded(clip(steps, -8, 7).apply("round") + 8, None, "u8")
        pairs = reshape(codes, (*x.shape[:3], x.shape[3] // 2, 2))
        return pick(pairs, 4, 0) + pick(pairs, 4, 1) * 16

    def decode(self, x: Tensor) -> Tensor:
        if not self.scale:
            return x
        steps = x.to("f32") if self.bits == 8 else unpacked(x, 4, 2 * x.shape[3]).to("f32") - 8
        return steps * self.scale


def _codec(n: Call, side: str, scale: Tensor | None, heads: Tensor) -> Codec:
    kind = n.choice(f"{side}_quant_type", ("NONE", "PER_TENSOR", "PER_CHANNEL"), "NONE")
    if kind == "NONE":
        return Codec()
    if not scale:
        raise Refused(f"its {side}_quant_type is {kind}, and it lacks {side}_scale")
    shape = () if kind == "PER_TENSOR" else (heads.shape[1], 1, heads.shape[3])
    return Codec(reshape(scale, shape).to("f32"), n.choice("kv_cache_bit_width", (4, 8)))


def _projections(n: Call, given: Inputs) -> tuple[Tensor, ...]:
    heads, shared = n["num_heads"], n["kv_num_heads"]
    if given.key and given.value:
        q, k, v = as_heads(given.query, heads), as_heads(given.key, shared), as_heads(given.value, shared)
        k = of_shape(k, (q.shape[0], shared, k.shape[2], q.shape[3]), "the keys")
        return q, k, of_shape(v, replaced(k.shape, 3, v.shape[3]), "the values")
    return split(as_heads(given.query, heads + 2 * shared), 1, [heads, shared, shared])


def _normalised(n: Call, side: str, x: Tensor, weight: Tensor | None) -> Tensor:
    if not weight:
        return x
    epsilon = n.get(f"{side}_norm_epsilon", n.get("qk_norm_epsilon", 1e-6))
    return affine(precise(x) * inverse_root(precise(x), [3], epsilon), weight, None, x.dtype)


def _lengths(n: Call, given: Inputs, q: Tensor, new: Size) -> Lengths:
    """Checks that every length lies within the cache and the rotary tables, before anything is written."""
    builder = n.builder
    batch, _, queries, _ = q.shape
    total = one_size(given.total_sequence_length, "total_sequence_length")
    past = given.past_key.shape[2] if given.past_key else 0
    builder.require_natural(total - new, "total_sequence_length is ", total, ", and there are ", new, " new tokens")
    most = total
    if given.past_key:
        misfit = algebra.differs(new, queries) * algebra.differs(new, 0)
        builder.require_natural(-misfit, "it has ", queries, " queries and ", new, " new keys")
    if not n["sliding_window_cache"]:
        message = "total_sequence_length is ", total, ", past the end of ", past, " cached and ", new, " new tokens"
        builder.require_natural(past + new - total, *message)
        if not (given.attention_bias or given.query_seqlens or n["qk_output"]):
            most = algebra.larger(total, past)
    if n["do_rotary"] and given.cos_cache and not given.position_ids:
        rows = given.cos_cache.shape[0]
        builder.require_natural(rows - total, "a context of ", total, " tokens passes the limit of ", rows)
        most = algebra.smaller(most, rows)

    end = per_entry(given.seqlens_k, batch, "seqlens_k") + 1
    if given.query_seqlens:
        require_within(given.seqlens_k, 0, most - 1, "seqlens_k")
        require_within(given.query_seqlens, 0, queries, "query_seqlens")
        before = end - per_entry(given.query_seqlens, batch, "query_seqlens")
        room = total if n["sliding_window_cache"] else algebra.smaller(past, algebra.larger(total, past) - new)
        require_within(before, 0, room, "the number of cached tokens")
        return Lengths(total, 1, end, before, before)
    is_later = algebra.differs(total, queries)
    require_honoured_mask(given.seqlens_k, queries, past, is_later)
    require_within(given.seqlens_k, is_later * algebra.larger(queries - 1, 0), most - 1, "seqlens_k")
    end = end.apply("min", algebra.choose(is_later, most, total))
    first_key = (end - new).apply("max", 0)
    return Lengths(total, is_later, end, (end - queries).apply("max", 0) if given.past_key else first_key, first_key)


def _rotated(n: Call, given: Inputs, x: Tensor, first: Tensor, is_later: Size) -> Tensor:
    cos, sin, ids = given.cos_cache, given.sin_cache, given.position_ids
    if not cos or not sin:
        raise Refused("with do_rotary it needs cos_cache and sin_cache")
    batch, _, length, _ = x.shape
    steps = iota(n.builder, length, 1, 2)
    positions = reshape(first, (batch, 1)) + steps
    if ids and length != 0:
        n.builder.require_natural(ids.shape[1] - length, "position_ids has fewer than ", length, " positions")
        ids = expand_to(narrow(ids, 1, 0, length).to("s64"), (batch, length))
        very_first = strided(ids, [0, 0], [0, 0], ids.shape)  # of which a first prompt uses no other
        positions = where(n.builder.scalar(is_later, "s64").eq(1), ids, very_first + steps)
        require_within(positions, 0, cos.shape[0] - 1, "the position")
    return rotated_at(x, positions, cos, sin, n["rotary_interleaved"])


def _appended(past: Tensor, new: Tensor, start: Tensor, room: Size) -> Tensor:
    """Adds `room` slots to the cache, and writes each entry's new rows from its `start` on."""
    past = of_shape(past, replaced(new.shape, 2, past.shape[2]), "the cache")
    return written(pad(cleared(past, start), [0] * 4, [0, 0, room, 0]), new, start)


def _evicted(count: Tensor, capacity: Size, window: int) -> Tensor:
    """How many of `count` tokens have left a sliding cache. When it is full, all but the last window leave at once."""
    step = algebra.larger(capacity - window + 1, 1)
    return ((count - capacity).apply("max", 0) + (step - 1)) / step * step


class Cached(NamedTuple):
    present: Tensor
    attended: Tensor  # every key or value that this call may need
    origin: Tensor | None = None  # the position of slot 0 of that, unless it is 0


def _cached(n: Call, past: Tensor | None, new: Tensor, lengths: Lengths) -> Cached:
    if not past:
        return Cached(new, new)
    capacity = past.shape[2]
    if not n["sliding_window_cache"]:
        present = _appended(past, new, lengths.first_key, algebra.larger(lengths.total - capacity, 0))
        return Cached(present, present)
    window = n["local_window_size"]
    n.builder.require_natural(capacity - window, "a cache of ", capacity, " slots cannot hold a window of ", window)
    origin = _evicted(lengths.first_key, capacity, window)
    staged = _appended(past, new, lengths.first_key - origin, new.shape[2])
    next_origin = _evicted(lengths.end, capacity, window)
    slots = iota(n.builder, capacity, 2, 4) + (next_origin - origin)
    present = take(staged, [0, 1, slots, 3], replaced(staged.shape, 2, capacity))
    return Cached(cleared(present, lengths.end - next_origin), staged, origin)


def _mask(n: Call, q: Tensor, keys: Size, lengths: Lengths, origin: Tensor | None, bias: Tensor | None) -> Mask:
    positions = lengths.first_query + iota(n.builder, q.shape[2], 2, 4)
    end = lengths.end
    if bias:
        n.builder.require_equal(bias.shape[3], lengths.total, "attention_bias does not fit total_sequence_length")
    if origin:
        positions, end = positions - origin, end - origin
    if bias and origin:  # its columns are positions, and not slots
        bias = expand_to(bias, replaced(bias.shape, 0, q.shape[0]))
        bias = take(bias, [0, 1, 2, origin + iota(n.builder, keys, 3, 4)], replaced(bias.shape, 3, keys))
    window = n.get("local_window_size", -1)
    first = positions - (window - 1) if window >= 0 else None
    return Mask([bias] if bias else [], first=first, last=positions if n.get("causal", 1) else None, end=end)


def _check_form(n: Call, given: Inputs) -> None:
    for first, second in (("key", "value"), ("past_key", "past_value"), ("q_norm_weight", "k_norm_weight")):
        if bool(getattr(given, first)) != bool(getattr(given, second)):
            raise Refused(f"it takes both {first} and {second}, or neither")
    window = n.get("local_window_size", -1)
    if not n.choice("causal", (0, 1), 1) and (window != -1 or given.query_seqlens):
        raise Refused("local_window_size and query_seqlens need causal attention")
    if n["sliding_window_cache"] and (window < 1 or not given.past_key or n["qk_output"]):
        raise Refused("sliding_window_cache needs a local_window_size and a past, and allows no qk_output")
    if given.query_seqlens and not given.past_key:
        raise Refused("query_seqlens needs a past")


def group_query_attention(n: Call, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    given = Inputs._make(inputs)
    _check_form(n, given)
    q, k, v = _projections(n, given)
    q, k = _normalised(n, "q", q, given.q_norm_weight), _normalised(n, "k", k, given.k_norm_weight)
    lengths = _lengths(n, given, q, k.shape[2])
    if n["do_rotary"]:
        q = _rotated(n, given, q, lengths.first_query, lengths.is_later)
        k = _rotated(n, given, k, lengths.first_key, lengths.is_later)

    key_codec, value_codec = _codec(n, "k", given.k_scale, k), _codec(n, "v", given.v_scale, v)
    keys = _cached(n, given.past_key, key_codec.encode(k), lengths)
    values = _cached(n, given.past_value, value_codec.encode(v), lengths)
    k, v = key_codec.decode(keys.attended), value_codec.decode(values.attended)
    if (given.attention_bias or n["qk_output"]) and not keys.origin:  # these have a column for each of `total` keys
        k, v = narrow(k, 2, 0, lengths.total), narrow(v, 2, 0, lengths.total)

    mask = _mask(n, q, k.shape[2], lengths, keys.origin, given.attention_bias)
    sink = given.head_sink or (n.builder.scalar(0, "f32") if n["smooth_softmax"] == 1 else None)
    attended = attend(q, k, v, mask, scale=n["scale"] or None, softcap=n.get("softcap", 0), sink=sink)
    scores = where(attended.masked.eq(-math.inf), 0, attended.masked)
    stages = n.choice("qk_output", {0: (), -1: (), 1: (scores,), 2: (attended.weights,)}, 0)
    return side_by_side(attended.result), keys.present, values.present, *stages
