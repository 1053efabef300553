"""ONNX's `Attention` and `RotaryEmbedding`. Their function bodies would store whole masks, and check no length."""

import math

from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.heads import (
    Mask,
    as_heads,
    attend,
    extended,
    per_entry,
    rotated,
    rotated_at,
    side_by_side,
)
from kernelgen.graph.operators.shapes import of_shape
from kernelgen.graph.primitives import iota, pad
from kernelgen.graph.values import require_within
from kernelgen.ir import algebra
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import FLOATS, Tensor
from kernelgen.ir.views import narrow, unsqueeze

LONGEST_WINDOW = 2**60  # a longer one hides no more keys, and would overflow


def _window(n: Call, side: str) -> int | None:
    """How many keys a query sees to one side of its own position, if there is a limit."""
    size = n.get(f"{side}_window_size", -1)
    if size < -1:
        raise Refused(f"its {side}_window_size is {size}, and must be -1 or more")
    return None if size == -1 else min(int(size), LONGEST_WINDOW)


def _band(n: Call, positions: Tensor) -> Mask:
    """The causal mask and the sliding window, for queries at these positions."""
    before = _window(n, "left")
    after = 0 if n["is_causal"] else _window(n, "right")
    return Mask(first=None if before is None else positions - before, last=None if after is None else positions + after)


@operator("Attention")
def _attention(
    n: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    given: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if bool(past_key) != bool(past_value) or (past_key and lengths):
        raise Refused("it takes past_key with past_value, or nonpad_kv_seqlen, or none of them")
    q = as_heads(query, n["q_num_heads"])
    k, v = (as_heads(x, n["kv_num_heads"]) for x in (key, value))
    batch, _, queries, _ = q.shape
    positions = iota(n.builder, queries, 2, 4)
    end = None
    if past_key and past_value:
        k, v = extended(past_key, k), extended(past_value, v)
        positions += past_key.shape[2]
    elif lengths:
        require_within(lengths, 0, k.shape[2], "nonpad_kv_seqlen")
        end = per_entry(lengths, batch, "nonpad_kv_seqlen")
        positions += end - queries
    presents = k, v
    keys = k.shape[2]

    if given and given.rank:  # the keys beyond a short mask are hidden
        covered = given.shape[-1]
        n.builder.meet_if_alike(keys, covered)
        n.builder.require_natural(keys - covered, "a mask of ", covered, " keys is longer than the ", keys, " keys")
        if n.wants(3):
            given = given if given.dtype == "bool" or given.is_float else given.to(q.dtype)
            after = [0] * (given.rank - 1) + [algebra.larger(keys - covered, 0)]
            given = pad(given, [0] * given.rank, after, -math.inf if given.is_float else 0)
        else:
            n.builder.require_equal(v.shape[2], keys, "the values do not fit the keys")
            k, v = narrow(k, 2, 0, covered), narrow(v, 2, 0, covered)
    biases = [given] if given and given.dtype != "bool" else []
    mask = _band(n, positions)._replace(biases=biases, allowed=given, end=end)

    precision = n.dtype("softmax_precision") if n["softmax_precision"] else None
    if precision not in (None, *FLOATS):
        raise Refused(f"its softmax_precision is {precision}, and must be a float")
    y, *stages = attend(q, k, v, mask, scale=n["scale"], softcap=n["softcap"], precision=precision)
    stage = n.choice("qk_matmul_output_mode", dict(enumerate(stages)))
    return y if query.rank == 4 else side_by_side(y), *presents, stage


@operator("RotaryEmbedding")
def _rotary_embedding(n: Call, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> Tensor:
    heads = as_heads(x, n["num_heads"])
    if cos.rank != (2 if positions else 3):
        raise Refused(f"its tables must have two axes with position_ids and three without, and one is {cos!r}")
    turning = n["rotary_embedding_dim"] or heads.shape[3]
    n.builder.require_equal(cos.shape[-1], turning // 2, "the tables must be half as wide as the rotated part")
    if positions:
        require_within(positions, 0, cos.shape[0] - 1, "the position")
        y = rotated_at(heads, positions, cos, sin, n["interleaved"])
    else:
        y = rotated(heads, unsqueeze(cos, 1), unsqueeze(of_shape(sin, cos.shape, "sin_cache"), 1), n["interleaved"])
    return y if x.rank == 4 else side_by_side(y)
