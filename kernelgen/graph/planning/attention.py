"""A product, a row program and a product as one step, whose scores never reach memory."""

from typing import Any

from kernelgen.graph import algebra
from kernelgen.graph.planning.formula import Formula
from kernelgen.graph.planning.indexing import Index
from kernelgen.graph.planning.nests import Arrangement
from kernelgen.graph.planning.steps import Address, Run
from kernelgen.graph.planning.storage import Layout, item_bytes
from kernelgen.graph.tensors import Tensor

WIDEST = 1024  # of a query or a value


def attend(formula: Formula, result: Tensor, scores: Tensor) -> bool:
    """Adds the step that stores `result`, if its left factor is a row program of `scores`."""
    storage, loops, (weights, values), (queries, keys) = (
        formula.storage,
        formula.loops,
        result.operands,
        scores.operands[:2],
    )
    depth, width = queries.shape[-1], values.shape[-1]
    if {queries.dtype, keys.dtype} != {"f32"} or not all(
        isinstance(size, int) and size <= WIDEST for size in (depth, width)
    ):
        return False
    batch = loops.over(weights.shape[:-2])
    i, j = (loops.whole(size) for size in weights.shape[-2:])
    formula.begin(scores)
    last = formula.value(weights, (*batch, i if weights.shape[-2] != 1 else 0, j))
    *outer, rows, columns = sorted(formula.outer)
    if len(formula.product_indices) != 1 or formula.row != {columns} or last != len(formula.terms) - 1:
        return False
    ((*entry, row, column),) = formula.product_indices
    if column != j or row != (i if weights.shape[-2] != 1 else 0) or formula.loops_of(entry) & {rows, columns}:
        return False
    d, w = loops.whole(depth), loops.whole(width)
    inner, across = len(loops.extents) - 2, len(loops.extents) - 1

    def matrix(x: Tensor, index: Index, down: int, right: int) -> Layout | None:
        buffer, place, _ = storage.element(x, index[len(index) - x.rank :], loops)
        loops.split_for(place)
        offset, strides, rest = loops.strides(place)
        layout = Layout(
            Address(buffer, offset * item_bytes("f32")), tuple(strides[loop] for loop in (*outer, down, right))
        )
        return layout if rest == 0 else None

    found = {
        "queries": matrix(queries, (*entry, row, d), rows, inner),
        "keys": matrix(keys, (*entry, d, j), inner, columns),
        "values": matrix(values, (*batch, j, w), columns, across),
    }
    operands = {name: layout for name, layout in found.items() if layout}
    if len(operands) < len(found):
        return False
    # The result lies as the queries do, so that putting the heads side by side again moves nothing.
    sizes = tuple(loops.extents[loop] for loop in (*outer, rows, across))
    steps = [abs(algebra.typical(stride)) or 2**62 for stride in operands["queries"].strides[:-1]]
    order = [*sorted(range(len(steps)), key=lambda axis: -steps[axis]), len(steps)]
    storage.views[result] = view = storage.allocate(result, sizes, order)
    strides = (algebra.product(sizes[each] for each in order[order.index(axis) + 1 :]) for axis in range(len(sizes)))
    operands["dst"] = Layout(Address(dst := view.base.data), tuple(strides))

    arrangement = Arrangement(formula)
    arrangement.vector = columns
    config: dict[str, Any] = {"depth": depth, "width": width, "last_key": _last_key(formula, columns)}
    for name, (address, all_strides) in operands.items():
        arrangement.array(address, name)
        *others, down, right = map(arrangement.extent, all_strides)
        config[name] = {"batch": others, "rows": down, "columns": right}
    kernel = storage.kernel(arrangement.fields("attention") | config)
    nodes, flops = sorted({result.node, scores.node, *formula.nodes}), 2 * weights.count * (depth + width)
    traffic = arrangement.traffic + 4 * (queries.count + keys.count + values.count + result.count)
    storage.add(
        Run(kernel, arrangement.block, dst, "attention", nodes, flops, traffic, (), arrangement.checks_indices), dst
    )
    return True


def _last_key(formula: Formula, keys: int) -> int | None:
    """Of a softmax whose scores are minus infinity beyond some key, as under a causal mask: the term for that key."""
    terms = formula.terms

    def operands(index: int, op: str, text: str = "") -> tuple[int, ...]:
        return terms[index].operands if (terms[index].op, terms[index].text) == (op, text) else ()

    def limit(condition: int) -> int | None:
        if parts := operands(condition, "and"):
            return next((found for part in parts if (found := limit(part)) is not None), None)
        key, last = operands(condition, "at_most") or (condition, condition)
        return (
            last if (terms[key].op, terms[key].axes) == ("index", (keys,)) and keys not in formula.needs[last] else None
        )

    try:
        weight, factor = operands(len(terms) - 1, "mul")
        (shifted,), (_, total) = operands(weight, "exp_of_negative"), operands(factor, "div")
        score, top = operands(shifted, "sub")
        condition, _, masked = operands(score, "where")
    except ValueError:
        return None
    is_softmax = operands(total, "reduce", "add") == (weight,) and operands(top, "reduce", "larger") == (score,)
    reductions = sum(term.op == "reduce" for term in terms)
    return limit(condition) if is_softmax and reductions == 2 and terms[masked].text == "-inf" else None
