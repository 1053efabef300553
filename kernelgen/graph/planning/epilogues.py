"""The maps that follow a product, as its epilogue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen.config.post_ops import MAX_POST_OPS
from kernelgen.config.steps import declare
from kernelgen.graph.planning.formula import Draft, Formula
from kernelgen.graph.planning.groups import CHANNELS_LAST
from kernelgen.graph.planning.indexing import flatten
from kernelgen.graph.planning.steps import Address, Buffer
from kernelgen.graph.planning.storage import item_bytes
from kernelgen.graph.tensors import Tensor
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size

STORED = ("f32", "f16", "bf16", "s32", "s8", "u8")
FEW_COLUMNS, LIGHT_TERMS = 4, 8  # on vectors that are mostly empty, a longer formula is better left to a nest


class Epilogue(NamedTuple):
    fields: dict[str, Any]  # of the product's config
    arguments: dict[str, Address]
    sizes: tuple[Size, ...]  # how the root then lies in memory, as `Storage.allocate` takes it
    order: Sequence[int]
    nodes: list[int]
    overwritable: list[Buffer]


def as_argument(term: Draft) -> Draft:
    """A number as a load. Each quantised layer has scales of its own, and so they need not have code of their own."""
    if (term.op, term.dtype) != ("number", "f32"):
        return term
    return Draft("load", "f32", buffer=Buffer("literal", 4, np.float32(term.text).tobytes()))


def epilogue(formula: Formula, root: Tensor, product: Tensor, is_loose: bool) -> Epilogue | None:
    """If the root is an elementwise function of the product, and of arrays that a product's kernel can fetch."""
    formula.product, formula.is_loose, loops = product, is_loose, formula.loops
    last = formula.value(root, formula.over(root))
    if len(formula.product_indices) != 1 or root.count != product.count or last != len(formula.terms) - 1:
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
    terms, post_ops, arguments = [], [], dict[str, Address]()
    for term in formula.terms:
        in_memory = term.buffer or term is formula.terms[-1]
        if term.dtype not in (*STORED, *([] if in_memory else ["bool"])) or term.op in ("bitcast", "reduce", "scan"):
            return None
        term = as_argument(term) if product.dtype == "s32" else term
        fields = {name: getattr(term, name) for name in ("op", "dtype", "operands", "text", "alpha", "beta")}
        fields["dtype"] = product.dtype if term.op == "result" else term.dtype
        if term.buffer:
            start, own, _ = loops.strides(term.size)
            if (kind := next((kind for kind, expected in kinds if own == expected), None)) is None or term.operands:
                return None
            name = fields["text"] = f"a{len(arguments)}"
            arguments[name] = Address(term.buffer, start * item_bytes(term.dtype))
            post_ops.append(declare(name, kind, term.dtype))
        terms.append({name: value for name, value in fields.items() if value})
    is_heavy = len(terms) > LIGHT_TERMS or any(term.op in ("logistic", "tanh", "exp", "erf") for term in formula.terms)
    if len(post_ops) > MAX_POST_OPS or (is_heavy and algebra.at_least(FEW_COLUMNS, shape[-1])):
        return None
    differing = {x.buffer for x in formula.terms if x.buffer and (x.size, x.dtype) != (flat, root.dtype)}
    overwritable = [x.buffer for x in formula.terms if x.buffer and x.buffer not in differing]
    fields = {"post_ops": post_ops, "formula": terms}
    return Epilogue(
        fields, arguments, tuple(loops.extents), order, sorted({product.node, *formula.nodes}), overwritable
    )
