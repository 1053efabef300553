"""Generators of attention and rotary nodes, over all their attributes and optional inputs. See `draws.py`."""

import numpy as np

from support.draws import Node, Weight

QUERIES, VALUES = (1, 1, 1, 10, 1e-20), (1, 1, 1, 1e25, 1e-25)  # the scales of their elements
LENGTHS = 1, 1, 2, 3, 7, 20, 150


def _bias(d, batch, heads, queries, keys):
    return d.data.floats(d.choice(1, batch), d.choice(1, heads), queries, keys, scales=(1, 50))


def _masking(d):
    """A filter value of -10000 rounds the scores of a row that is all padding, so that gets a small one."""
    return {
        "unidirectional": d.choice(None, 0, 1, 1),
        "scale": d.choice(None, None, 0.0, 0.3),
        "mask_filter_value": d.choice(None, -3.0, -3.0),
    }


def _padding(d, forms, attributes, batch, queries, keys):
    form, keeps_first = d.choice(*forms), attributes["mask_filter_value"] is None
    ends = d.data.integers(int(keeps_first), keys, batch)
    if form == "ends":
        return ends
    if form == "starts":
        return np.concatenate([ends, d.data.integers(0, 0 if keeps_first else keys, batch)])
    if form == "offsets":
        offsets = [np.arange(batch + 1) * length for length in (queries, keys)]
        return np.concatenate([ends, *offsets]).astype(np.int32)
    if form == "placeholder":
        return d.data.integers(0, 1, d.choice(1, batch), 1)
    if form is None:
        return None
    raw = d.data.integers(-1, 2, batch, *([queries] if form == "rows" else []), keys)
    raw[..., 0] |= keeps_first
    return np.abs(raw) if keeps_first else raw


def attention(d):
    batch, length, heads, size = d.size(1, 2, 3), d.size(*LENGTHS), d.choice(1, 2), d.choice(3, 16)
    has_past, before, attributes = d.chance(0.4), d.size(0, 1, 5), _masking(d)
    sizes = [heads * size, heads * size, heads * (size if has_past else d.choice(size, 5))]
    keys = length + before * has_past
    forms = None, "ends", "starts", "offsets", "keys", "rows", "placeholder"
    inputs = [
        d.data.floats(batch, length, 8),
        Weight(d.weights.floats(8, sum(sizes)) / 2),
        d.maybe(Weight(d.weights.floats(sum(sizes))), 0.8),
        _padding(d, forms, attributes, batch, length, keys),
        d.data.floats(2, batch, heads, before, size) if has_past else None,
        d.maybe(_bias(d, batch, heads, length, keys), 0 if has_past else 0.5),
    ]
    attributes |= {"num_heads": heads, "qkv_hidden_sizes": d.maybe(sizes, 0.5 if len(set(sizes)) == 1 else 1)}
    return Node("Attention", inputs, attributes, 2 if has_past else 1)


def quantised_attention(d):
    batch, length, heads, size = d.size(1, 2), d.size(*LENGTHS), d.choice(1, 2), d.choice(4, 16)
    has_past, before, attributes = d.chance(), d.size(0, 1, 5), _masking(d)
    columns, dtype = d.choice((), (3 * heads * size,)), d.choice(np.int8, np.uint8)
    inputs = [
        d.data.codes(np.uint8, batch, length, 8),
        Weight(d.weights.codes(dtype, 8, 3 * heads * size) // 2),
        Weight(d.weights.floats(3 * heads * size)),
        d.data.scales() / 4,
        Weight(d.weights.scales(*columns) / 8),
        _padding(d, (None, "ends", "starts", "keys", "rows"), attributes, batch, length, length + before * has_past),
        d.maybe(d.data.codes(np.uint8)),
        d.maybe(Weight(d.weights.codes(dtype, *columns) // 2)),
        d.data.floats(2, batch, heads, before, size) if has_past else None,
    ]
    return Node("QAttention", inputs, attributes | {"num_heads": heads}, 2 if has_past else 1)


def multi_head_attention(d):
    batch, queries, heads, size = d.size(1, 2, 3), d.size(*LENGTHS), d.choice(1, 2), d.size(1, 8, 24, 200, free=0.4)
    form = d.choice("plain", "plain", "heads", "packed", "packed keys", "past", "buffer", "beams")
    queries = 1 if form == "beams" else queries
    other_length, other_size = d.size(*LENGTHS), d.size(5, 8, 70, free=0.4)
    new = other_length if form in ("plain", "heads", "packed keys", "past") and d.chance(0.7) else queries
    width = other_size if form == "plain" and d.chance() else size
    before = d.size(1, 5, 9) * (form in ("past", "buffer", "beams"))
    attributes, keys = _masking(d) | {"num_heads": heads}, before + new
    if form == "beams":
        batch, attributes["mask_filter_value"] = 2 * batch, None
    q = d.data.floats(batch, queries, heads * size, scales=QUERIES)
    k, v = d.data.floats(batch, new, heads * size), d.data.floats(batch, new, heads * width, scales=VALUES)
    forms = (None, "keys") if form == "beams" else (None, None, "ends", "offsets", "keys", "rows")
    inputs = [
        *(q, k, v),
        d.maybe(d.data.floats(heads * (2 * size + width))),
        _padding(d, forms, attributes, batch, queries, keys),
        d.maybe(_bias(d, batch, heads, queries, keys), 0.3),
    ]
    split = [x.reshape(batch, -1, heads, size) for x in (q, k, v)] if width == size else []
    if form == "heads":
        inputs[1:3] = (x.swapaxes(1, 2) for x in split[1:])
    if form in ("past", "buffer", "beams"):
        capacity = before if form == "past" else keys + d.size(0, 4)
        inputs += [d.data.floats(batch, heads, capacity, size) for _ in range(2)]
        inputs[-2][:, :, before:] = inputs[-1][:, :, before:] = np.nan
        inputs += [] if form == "past" else [np.int32([before])]
        inputs += [d.data.integers(0, 1, batch // 2, 2, capacity)] if form == "beams" else []
    node = Node("MultiHeadAttention", inputs, attributes, d.choice(3, 4) if before else d.choice(1, 1, 3, 4))
    if form == "packed":
        return node._replace(inputs=[np.stack(split, 3), None, None, *inputs[3:]], peer=node)
    if form == "packed keys":
        return node._replace(inputs=[q, np.stack(split[1:], 3), None, *inputs[3:]], peer=node)
    return node


def _tables(d, rows, half):
    angles = d.weights.floats(rows, half)
    return Weight(np.cos(angles)), Weight(np.sin(angles))


def group_query_attention(d):
    form = d.choice("prompt", "prompt", "growing", "growing", "buffer", "buffer", "chunks", "sliding", "shared")
    bits = d.choice(0, 0, 0, 0, 8, 4) * (form not in ("prompt", "shared"))
    rotates, is_causal = d.chance(), form in ("chunks", "sliding") or d.chance(0.85)
    shared, size = d.choice(1, 2), d.size(16, 32, 80, free=0 if bits else 0.3)
    heads, length, entries = shared * d.choice(1, 3), d.size(*LENGTHS), d.size(1, 2, 3)
    window = d.choice(1, 3, 50) if is_causal and (form == "sliding" or d.chance(0.3)) else None
    longest = d.size(0, 1, 6, 40) * (form != "prompt")
    batch = entries if form == "chunks" or length == 1 or longest == 0 else 1  # all that ONNX Runtime takes
    new, total = (0 if form == "shared" else length), longest + length
    is_padded = form == "chunks" or (longest == 0 and form != "sliding")
    counts = d.data.integers(1, length, batch) if is_padded else np.full(batch, length)
    before = d.data.integers(0, longest, batch)
    ends = before + counts
    capacity = {"growing": longest, "sliding": (window or 0) + d.size(0, 3)}.get(form, total + d.size(0, 5))

    q = d.data.floats(batch, length, heads * size, scales=QUERIES)
    k = d.data.floats(batch, new, shared * size)
    v = d.data.floats(batch, new, shared * size, scales=(1,) if bits else VALUES)
    inputs = [np.concatenate([q, k, v], 2), None, None] if form != "shared" and d.chance(0.3) else [q, k, v]
    for _ in range(2):
        if bits:
            past = d.data.codes(np.int8 if bits == 8 else np.uint8, batch, shared, capacity, size * bits // 8)
        else:
            past = d.data.floats(batch, shared, capacity, size)
            for entry, used in enumerate(ends if form == "shared" else before):
                past[entry, :, used:] = d.data.choice(np.nan, np.inf)
        inputs.append(None if form == "prompt" else past)
    inputs += [(ends - 1).astype(np.int32), np.int32(total).reshape(d.choice((), (1,)))]
    cos, sin = _tables(d, 400, 8)
    inputs += [cos, sin, d.maybe(d.data.integers(0, 200, batch, length, dtype=np.int64))] if rotates else [None] * 3
    inputs += [d.maybe(_bias(d, batch, heads, length, total), 0.3), d.maybe(d.data.floats(heads, scales=(1, 99)), 0.3)]
    kind = d.choice("PER_TENSOR", "PER_CHANNEL") if bits else None
    for _ in range(2):
        shape = (1,) if kind == "PER_TENSOR" else (1, shared, 1, size)
        inputs.append(
            np.float32(2) ** -d.data.integers(1, 4, *shape).astype(np.float32) / (bits or 1) if bits else None
        )
    inputs += [None, None, counts.astype(np.int32) if form == "chunks" else None]

    stage = d.choice(None, None, None, 1, 2) if form != "sliding" else None
    attributes = {
        "num_heads": heads, "kv_num_heads": shared, "scale": d.choice(None, 0.0, 0.2), "softcap": d.maybe(3.0, 0.3),
        "causal": None if is_causal else 0, "local_window_size": window, "do_rotary": int(rotates),
        "rotary_interleaved": d.choice(0, 1), "smooth_softmax": d.choice(None, -1, 0, 1), "qk_output": stage,
        "sliding_window_cache": int(form == "sliding"), "k_quant_type": kind, "v_quant_type": kind,
        "kv_cache_bit_width": bits or None,
    }  # fmt: skip

    def defined(outputs):
        """Not a chunk's rows of padding. After chunks and in a sliding cache, not the slots beyond the tokens."""
        y, *presents = (x.copy() for x in outputs[:3])
        scores = [x.copy() for x in outputs[3:]]
        for entry, (count, end) in enumerate(zip(counts, ends, strict=True)):
            for x in (y, *scores) if form == "chunks" else ():
                x[entry, ..., count:, :] = 0
            if form == "sliding" and end > capacity:
                end = capacity - (capacity - end) % (capacity - window + 1)
            for x in presents if form in ("chunks", "sliding") else ():
                x[entry, :, end:] = 0
        return [y, *presents, *scores]

    return Node("GroupQueryAttention", inputs, attributes, 4 if stage else 3, defined=defined)


def rotary_embedding(d):
    batch, length, heads, size = d.size(1, 2), d.size(*LENGTHS), d.choice(1, 3), d.choice(2, 8, 64)
    turning = d.choice(None, size, 2)
    x = d.data.floats(*d.choice((batch, length, heads * size), (batch, heads, length, size)), scales=VALUES)
    shape = d.choice((), (1,), (batch, length))
    positions = d.data.integers(0, 199 if len(shape) == 2 else 200 - length, *shape, dtype=np.int64)
    attributes = {
        "rotary_embedding_dim": turning, "num_heads": d.maybe(heads, 1 if turning else 0.5),
        "interleaved": d.choice(None, 1), "scale": d.maybe(2.0), "is_packed_batching": d.choice(None, 0, 1),
    }  # fmt: skip
    return Node("RotaryEmbedding", [x, positions, *_tables(d, 200, (turning or size) // 2)], attributes)


def standard_rotary_embedding(d):
    batch, length, heads, size = d.size(1, 2), d.size(*LENGTHS), d.choice(1, 3), d.size(2, 8, 64, free=0.3)
    turning, is_split, dtype = d.choice(None, 0, 2), d.chance(), d.choice(np.float32, np.float32, np.float16)
    x = d.data.floats(*((batch, heads, length, size) if is_split else (batch, length, heads * size)))
    positions = d.maybe(d.data.integers(0, 199, batch, length, dtype=np.int64))
    angles = d.data.floats(*((batch, length) if positions is None else (200,)), (turning or size) // 2)
    inputs = [*(each.astype(dtype) for each in (x, np.cos(angles), np.sin(angles))), positions]
    attributes = {
        "rotary_embedding_dim": turning,
        "num_heads": None if is_split else heads,
        "interleaved": d.choice(None, 1),
    }
    return Node("RotaryEmbedding", inputs, attributes, 1, "", 23, 1e-4 if dtype == np.float32 else 4e-3)


def standard_attention(d):
    opset, form = d.choice(23, 24, 24, 25), d.choice("plain", "past", "lengths")
    batch, queries, new = d.size(1, 2, 3), d.size(*LENGTHS), d.size(*LENGTHS)
    shared, group = d.size(1, 2, free=0.2), d.size(1, 3, free=0.2)
    is_split, heads = d.chance(), shared * group
    if not is_split:
        shared = d.choice(1, 2)
        heads = shared * d.choice(1, 3)
    size, width = d.size(1, 8, 24, 200, free=0.4), d.size(5, 8, 70, free=0.4)
    before, is_half = d.size(0, 1, 9) * (form == "past"), d.chance(0.15)
    q = d.data.floats(batch, heads, queries, size, scales=(1,) if is_half else QUERIES)
    k = d.data.floats(batch, shared, new, size)
    v = d.data.floats(batch, shared, new, width, scales=(1,) if is_half else VALUES)
    inputs = [x if is_split else x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in (q, k, v)]

    covered = d.size(before + new, before + new, max(before + new - 2, 1)) if opset == 25 else before + new
    shape = (d.choice(1, batch), d.choice(1, heads), queries, covered)[d.choice(0, 1, 2) :]
    seen = d.data.rng.random(shape) < d.data.choice(0.2, 0.8)
    inputs.append(d.choice(None, seen, np.where(seen, d.data.floats(*shape), np.float32(-np.inf))))
    if form == "past":
        inputs += [d.data.floats(batch, shared, before, size), d.data.floats(batch, shared, before, width)]
    elif form == "lengths" and opset > 23:
        inputs += [None, None, d.data.integers(0, new, batch, dtype=np.int64)]
    if is_half:
        inputs = [x.astype(np.float16) if x is not None and x.dtype == np.float32 else x for x in inputs]

    stage = d.choice(None, None, None, None, 0, 1, 2, 3)
    attributes = {
        "is_causal": d.choice(None, 1), "scale": d.maybe(0.2), "softcap": d.maybe(3.0, 0.3),
        "q_num_heads": None if is_split else heads, "kv_num_heads": None if is_split else shared,
        "qk_matmul_output_mode": stage, "softmax_precision": d.choice(None, None, 1, 11),
    }  # fmt: skip
    if opset == 25:
        if stage == 0:  # ONNX's reference code caps these scores, against the specification
            attributes["softcap"] = None
        attributes["left_window_size"] = d.choice(None, -1, 0, 2)
        attributes["right_window_size"] = None if attributes["is_causal"] else d.choice(None, 0, 3)
    outputs = ["y", *(("key", "value") if form == "past" else ("", "")), "" if stage is None else "scores"]
    while not outputs[-1]:
        outputs.pop()

    def defined(results):
        """ONNX Runtime gives the lowest finite score for a hidden key, and ONNX minus infinity."""
        return [np.maximum(x, np.finfo(x.dtype).min) for x in results]

    return Node("Attention", inputs, attributes, outputs, "", opset, 1e-2 if is_half else 1e-4, defined)


GENERATORS = [
    attention,
    quantised_attention,
    multi_head_attention,
    group_query_attention,
    rotary_embedding,
    standard_rotary_embedding,
    standard_attention,
]
