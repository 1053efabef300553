"""A product, a row program and a product as one step, whose scores never reach memory."""

from typing import Any

from kernelgen.graph.planning.formula import Formula
from kernelgen.graph.planning.indexing import Index
from kernelgen.graph.planning.nests import Arrangement
from kernelgen.graph.planning.steps import Address, Run
from kernelgen.graph.planning.storage import Layout, item_bytes
from kernelgen.graph.slots import as_cleared
from kernelgen.graph.tensors import Tensor
from kernelgen.ir import algebra

WIDEST = 1024  # with wider queries or values, and no more keys than this, separate products are the better plan


def attend(formula: Formula, result: Tensor, scores: Tensor) -> bool:
    """Adds the step that stores `result`, if its left factor is a row program of `scores`."""
    storage, loops = formula.storage, formula.loops
    weights, values = result.operands
    queries, keys = scores.operands[:2]
    depth, width = queries.shape[-1], values.shape[-1]
    if queries.dtype != "f32" or not {keys.dtype, values.dtype} <= {"f32", "f16"}:
        return False
    is_wide = algebra.at_least(depth, WIDEST + 1) or algebra.at_least(width, WIDEST + 1)
    if is_wide and algebra.at_least(WIDEST, weights.shape[-1]):  # the scores are then smaller than the operands
        return False
    batch = loops.over(weights.shape[:-2])
    i, j = (loops.whole(size) for size in weights.shape[-2:])
    formula.begin(scores)
    live_values = None
    if parts := as_cleared(values):
        values = parts.cache
        live_values = formula.value(parts.end, (0 if parts.end.shape[0] == 1 else batch[0], 0, 0, 0))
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
        """What no strides describe is copied first, since that takes less memory than the scores would."""
        for source in (x, x.graph.make("concat", [x], 0, x.shape, x.dtype)):
            buffer, place, _ = storage.element(source, index[len(index) - x.rank :], loops)
            loops.split_for(place)
            offset, strides, rest = loops.strides(place)
            if rest == 0:
                address = Address(buffer, offset * item_bytes(x.dtype))
                return Layout(address, tuple(strides[loop] for loop in (*outer, down, right)))
        return None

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
    config: dict[str, Any] = {"last_key": _last_key(formula, columns), "live_values": live_values}
    config |= {"depth": arrangement.extent(depth), "width": arrangement.extent(width)}
    for name, (address, all_strides) in operands.items():
        arrangement.array(address, name)
        *others, down, right = map(arrangement.extent, all_strides)
        config[name] = {"batch": others, "rows": down, "columns": right}
    config["keys"]["dtype"], config["values"]["dtype"] = keys.dtype, values.dtype
    kernel = storage.kernel(arrangement.fields("attention") | config)
    nodes, flops = sorted({result.node, scores.node, *formula.nodes}), 2 * weights.count * (depth + width)
    traffic = arrangement.traffic + sum(x.count * item_bytes(x.dtype) for x in (queries, keys, values, result))
    storage.add(Run(kernel, arrangement.block, dst, "attention", nodes, flops, traffic), dst)
    return True


def _last_key(formula: Formula, keys: int) -> int | None:
    """The term for the key beyond which a softmax's scores are minus infinity, as under a causal mask."""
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

    def exponent(weight: int) -> int | None:
        """The score s, if the weight is exp(s - c) for a c that holds for the whole row."""
        for shifted in operands(weight, "exp_of_negative"):
            match operands(shifted, "sub"):
                case (score, shift) if keys not in formula.needs[shift]:
                    return score
        return None

    match operands(len(terms) - 1, "mul"):
        case (weight, factor) if keys not in formula.needs[factor] and (score := exponent(weight)) is not None:
            # Neither of a softmax's reductions is changed by a score of minus infinity.
            reductions = {(term.text, *term.operands) for term in terms if term.op == "reduce"}
            masked = operands(score, "where")
            if reductions == {("larger", score), ("add", weight)} and masked and terms[masked[2]].text == "-inf":
                return limit(masked[0])
    return None
