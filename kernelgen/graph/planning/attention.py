"""A product, a row program and a product as one step, whose scores never reach memory."""

import math
from typing import Any

from kernelgen.graph.planning.formula import FormulaBuilder
from kernelgen.graph.planning.indexing import Index
from kernelgen.graph.planning.nests import Arrangement
from kernelgen.graph.planning.steps import Address, Run
from kernelgen.graph.planning.storage import Layout, item_bytes
from kernelgen.graph.slots import as_cleared
from kernelgen.graph.tensors import Tensor
from kernelgen.ir import algebra
from kernelgen.ir.formulas import Apply, Counter, Formula, Number, Reduction, Term

WIDEST = 1024  # with wider queries or values, and no more keys than this, separate products are the better plan


def attend(formula: FormulaBuilder, result: Tensor, scores: Tensor) -> bool:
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
    if len(formula.product_indices) != 1 or formula.row != {columns}:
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
    limits = {"last_key": _last_key(last, columns), "live_values": live_values}
    config: dict[str, Any] = {name: arrangement.arranged(term) for name, term in limits.items() if term}
    config |= {"depth": arrangement.extent(depth), "width": arrangement.extent(width)}
    for name, (address, all_strides) in operands.items():
        arrangement.arrays[name] = address
        *others, down, right = map(arrangement.extent, all_strides)
        config[name] = {"batch": others, "rows": down, "columns": right}
    config["keys"]["dtype"], config["values"]["dtype"] = keys.dtype, values.dtype
    kernel = storage.kernel(arrangement.fields("attention", last) | config)
    nodes, flops = sorted({result.node, scores.node, *formula.nodes}), 2 * weights.count * (depth + width)
    traffic = arrangement.traffic + sum(x.count * item_bytes(x.dtype) for x in (queries, keys, values, result))
    storage.add(Run(kernel, arrangement.block, dst, "attention", nodes, flops, traffic), dst)
    return True


def _last_key(root: Term, keys: int) -> Term | None:
    """The key beyond which a softmax's scores are minus infinity, as under a causal mask."""
    match root:
        case Apply("mul", (Apply("exp_of_negative", (Apply("sub", (score, shift)),)) as weight, factor)):
            # Neither of a softmax's reductions is changed by a score of minus infinity.
            reductions = {(term.function, term.operand) for term in Formula(root).of_kind(Reduction)}
            if keys in factor.axes | shift.axes or reductions != {("larger", score), ("add", weight)}:
                return None
        case _:
            return None
    match score:
        case Apply("where", (condition, _, Number(value))) if value == -math.inf:
            return _limit(condition, keys)
    return None


def _limit(condition: Term, keys: int) -> Term | None:
    """The last key for which a condition can hold."""
    match condition:
        case Apply("and", (left, right)):
            return _limit(left, keys) or _limit(right, keys)
        case Apply("at_most", (Counter(axis), last)) if axis == keys and keys not in last.axes:
            return last
    return None
