"""The maps that follow a product, as its epilogue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelgen.config.post_ops import MAX_POST_OPS
from kernelgen.graph.planning.formula import FormulaBuilder
from kernelgen.graph.planning.groups import CHANNELS_LAST
from kernelgen.graph.planning.indexing import flatten
from kernelgen.graph.planning.steps import Address, Buffer
from kernelgen.graph.tensors import Tensor
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.formulas import Apply, Cumulative, Formula, Load, Read, Reduction, Result, Term

STORED = ("f32", "f16", "bf16", "s32", "s8", "u8")
FEW_COLUMNS, LIGHT_TERMS = 4, 8  # on vectors that are mostly empty, a longer formula is better left to a nest


class Epilogue(NamedTuple):
    fields: dict[str, Any]  # of the product's config
    arguments: dict[str, Address]
    sizes: tuple[Size, ...]  # how the root then lies in memory, as `Storage.allocate` takes it
    order: Sequence[int]
    nodes: list[int]
    overwritable: list[Buffer]


def epilogue(formula: FormulaBuilder, root: Tensor, product: Tensor, is_loose: bool) -> Epilogue | None:
    """If the root is an elementwise function of the product, and of arrays that a product's kernel can fetch."""
    formula.product, formula.is_loose, loops = product, is_loose, formula.loops
    formula.loads_numbers = product.dtype == "s32"
    last = formula.value(root, formula.over(root))
    if len(formula.product_indices) != 1 or root.count != product.count:
        return None
    (index,), axes = formula.product_indices, CHANNELS_LAST if product.op == "conv" else range(product.rank)
    shape = [product.shape[axis] for axis in axes]
    loops.split_for(flat := flatten((index[axis] for axis in axes), shape))
    offset, strides, rest = loops.strides(flat)
    order = loops.dense_order(strides, range(len(strides)))
    if order is None or offset != 0 or rest != 0:
        return None
    kinds = [("tensor", [0] * len(strides)), ("full", strides)]
    for count in range(len(order) + 1):
        if algebra.product(loops.extents[loop] for loop in order[count:]) == shape[-1]:
            kinds.append(("channel", [stride * (loop in order[count:]) for loop, stride in enumerate(strides)]))
    broadcasts = {}
    for term in formula.terms:
        in_memory = isinstance(term, Load) or term is last
        if term.dtype not in STORED and (in_memory or term.dtype != "bool"):
            return None
        if isinstance(term, Reduction | Cumulative) or (isinstance(term, Apply) and term.function == "bitcast"):
            return None
        if isinstance(term, Load):
            kind = next((kind for kind, expected in kinds if formula.strides(term) == expected), None)
            if kind is None or term.offset:
                return None
            broadcasts[term.array, term.strides] = kind
    functions = {term.function for term in formula.terms if isinstance(term, Apply)}
    is_heavy = len(formula.terms) > LIGHT_TERMS or functions & {"logistic", "tanh", "exp", "erf"}
    if len(broadcasts) > MAX_POST_OPS or (is_heavy and algebra.at_least(FEW_COLUMNS, shape[-1])):
        return None
    arguments: dict[str, Address] = {}

    def in_product(term: Term) -> Term:
        if isinstance(term, Load):
            name = f"a{len(arguments)}"
            arguments[name] = formula.arrays[term.array]
            return Read(name, broadcasts[term.array, term.strides], term.dtype)
        return Result(term.dtype) if isinstance(term, Result) else term

    fields = {"formula": Formula(last).rewritten(in_product).to_json()}
    loads = {x: formula.arrays[x.array] for x in formula.accesses}
    differing = {
        buffer
        for x, (buffer, start) in loads.items()
        if (start, formula.strides(x), x.dtype) != (0, strides, root.dtype)
    }
    overwritable = [buffer for buffer, _ in loads.values() if buffer not in differing]
    return Epilogue(
        fields, arguments, tuple(loops.extents), order, sorted({product.node, *formula.nodes}), overwritable
    )
