"""The step for an `Attention`: a product, a row program and a product."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelgen.config.precision import PRECISIONS
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.formulas import Term
from kernelgen.ir.nodes import Dense, Permute
from kernelgen.ir.products import Attention, Scores, Stretches
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import permute, reshape_unchecked
from kernelgen.planning.drafting import Draft
from kernelgen.planning.indexing import Index
from kernelgen.planning.nests import Arrangement
from kernelgen.planning.steps import Address, RunKernel
from kernelgen.planning.storage import Layout, buffer_of, bytes_of, item_bytes
from kernelgen.planning.writer import StepWriter


class DraftedAttention(NamedTuple):
    weight: Term
    limits: dict[str, Term]  # by their fields in the config
    rows: dict[str, dict[str, Term]]  # likewise, for packed operands: an entry's first row, and how many it has
    entries: frozenset[int]  # the loops along the batch's first axis
    operands: dict[str, Layout]  # with a stride for each loop of the batch, for the rows and for the columns


def draft_attention(draft: Draft, x: Attention, scores: Scores, permutes: Sequence[Permute]) -> DraftedAttention:
    """The result's loops are those of the batch, then one for the queries and one for the keys.

    `permutes` are those that reorder the batch on the way from the scores to the weights.
    """
    loops = draft.loops
    *batch_shape, query_count, key_count = x.weights.shape
    batch = loops.over(tuple(batch_shape))
    query = loops.whole(query_count)
    key = loops.whole(key_count)
    draft.begin()
    draft.product = scores
    *outer, queries, keys = sorted(draft.outer)
    draft.row = frozenset([keys])
    if query_count == 1:
        query = 0
    first_query, query_rows = _packed_rows(draft, x.query_stretches, batch, query_count)
    first_key, key_rows = _packed_rows(draft, x.key_stretches, batch, key_count)
    row = (*batch, first_query + query)
    limits = {}
    if x.last_key:
        limits["last_key"] = draft.value(x.last_key, (*row, 0))
        if x.key_stretches:
            limits["last_key"] = draft.apply("sub", "s64", limits["last_key"], draft.integer(first_key))
    if x.first_key:
        limits["first_key"] = draft.value(x.first_key, (*row, 0))
    if x.live_values:
        limits["live_values"] = draft.value(x.live_values, (0 if x.live_values.shape[0] == 1 else batch[0], 0, 0, 0))
    draft.key = first_key + key
    weight = draft.value(x.weights, (*row, draft.key))
    depth = len(loops.extents)
    along_depth = loops.whole(scores.queries.shape[-1])
    width = len(loops.extents)
    along_width = loops.whole(x.shape[-1])

    def matrix(operand: Tensor, index: Index, rows: int, columns: int, is_packed: bool) -> Layout:
        if is_packed:
            index = (0, batch[1], *index)
        elif operand.rank > 2:  # reshapes between the two products may have regrouped the batch
            operand = _regrouped(operand, batch_shape)
            index = (*batch, *index)
        return _layout(draft, operand, index, [*outer, rows, columns])

    def reordered(operand: Tensor) -> Tensor:
        if operand.rank == 2:
            return operand
        for each in permutes:
            operand = permute(_regrouped(operand, each.source.shape[:-2]), each.axes)
        return operand

    operands = {
        "queries": matrix(reordered(scores.queries), (query, along_depth), queries, depth, bool(query_rows)),
        "keys": matrix(reordered(scores.keys), (along_depth, key), depth, keys, bool(key_rows)),
        "values": matrix(x.values, (key, along_width), keys, width, bool(key_rows)),
    }
    rows = {name: terms for name, terms in (("query_rows", query_rows), ("key_rows", key_rows)) if terms}
    return DraftedAttention(weight, limits, rows, draft.loops_of(batch[:1]), operands)


def _packed_rows(draft: Draft, stretches: Stretches | None, batch: Index, length: Size) -> tuple[Size, dict[str, Term]]:
    """The position of an entry's first row, and where the kernel finds its rows."""
    if not stretches:
        return 0, {}
    first, count, row = (draft.value(x, (batch[0], 0, 0, 0)) for x in stretches)
    return draft.as_index(first, length), {"first": row, "count": count}


def _regrouped(matrices: Tensor, batch_shape: Sequence[Size]) -> Tensor:
    return reshape_unchecked(matrices, (*batch_shape, *matrices.shape[-2:]))


def _layout(draft: Draft, x: Tensor, index: Index, loops: Sequence[int]) -> Layout:
    """What no strides describe must be copied first. That still takes less memory than the scores would."""
    copy = x.builder.add(Dense(x, shape=x.shape, dtype=x.dtype))
    (buffer, start), place, _ = draft.storage.element(copy if copy in draft.storage else x, index, draft.loops)
    draft.loops.suggest_cut(place)
    offset, strides, rest = draft.loops.strides(place)
    if rest != 0 and x.dtype == "s8" and not draft.loops.finer_cuts:  # a copy would lack the scales
        raise Refused("attention cannot read an s8 cache through such a view; f16 has no such limit", [x.node])
    if rest != 0:
        draft.missing = draft.missing or copy
    return Layout(Address(buffer, start + offset * item_bytes(x.dtype)), tuple(strides[loop] for loop in loops))


def write_attention(
    writer: StepWriter, draft: Draft, drafted: DraftedAttention, x: Attention, scores: Scores
) -> Tensor:
    """Adds the step, and gives the result's place."""
    *outer, _, keys = sorted(draft.outer)
    depth, width = scores.queries.shape[-1], x.shape[-1]
    # The result lies as the queries do, so that putting the heads side by side again moves nothing.
    shared = drafted.entries if x.query_stretches else ()  # packed entries lie in the same rows
    sizes = (*(1 if loop in shared else draft.loops.extents[loop] for loop in outer), x.shape[-2], width)
    distances = [abs(algebra.typical(stride)) or 2**62 for stride in drafted.operands["queries"].strides[:-1]]
    order = [*sorted(range(len(distances)), key=lambda axis: -distances[axis]), len(distances)]
    place = writer.allocate(x, sizes, order)
    dst = buffer_of(place)
    strides = [algebra.product(sizes[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(sizes))]
    for loop in shared:
        strides[loop] = 0
    operands = drafted.operands | {"dst": Layout(Address(dst), tuple(strides))}

    arrangement = Arrangement(draft)
    arrangement.vector = keys
    config: dict[str, Any] = {name: arrangement.arranged(term) for name, term in drafted.limits.items()}
    for name, terms in drafted.rows.items():
        config[name] = {part: arrangement.arranged(term) for part, term in terms.items()}
    config |= {"depth": arrangement.extent(depth), "width": arrangement.extent(width)}
    for name, layout in operands.items():
        arrangement.arrays[name] = layout.address
        *batch, rows, columns = map(arrangement.extent, layout.strides)
        config[name] = {"batch": batch, "rows": rows, "columns": columns}
    config["keys"]["dtype"] = scores.keys.dtype
    config["values"]["dtype"] = x.values.dtype
    if (precision := min(x.precision, scores.precision, key=PRECISIONS.index)) != "highest":
        config["precision"] = precision
    kernel = writer.kernel(arrangement.config("attention", drafted.weight) | config)
    nodes = sorted({x.node, scores.node, *draft.nodes})
    flops = None if x.key_stretches else 2 * x.weights.count * (depth + width)
    traffic = arrangement.traffic + sum(map(bytes_of, (scores.queries, scores.keys, x.values, x)))
    writer.add(RunKernel(kernel, arrangement.arguments, dst, "attention", nodes, flops, traffic))
    return place
