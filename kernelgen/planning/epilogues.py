"""The maps that follow a product, as its epilogue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelgen.config.post_ops import MAX_POST_OPS
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape, Size
from kernelgen.ir.formulas import Apply, Cumulative, Formula, Load, Read, Reduction, Result, Term
from kernelgen.ir.products import CHANNELS_LAST, Contraction, Conv
from kernelgen.ir.tensors import Tensor
from kernelgen.planning.drafting import Draft
from kernelgen.planning.indexing import Loops, flatten
from kernelgen.planning.steps import Address, Buffer

STORED_TYPES = ("f32", "f16", "bf16", "s32", "s8", "u8")
FEW_COLUMNS = 4  # on vectors that are mostly empty, a heavy formula is better left to a nest
LIGHT_TERMS = 8
HEAVY_FUNCTIONS = ("logistic", "tanh", "exp", "erf")


class DraftedEpilogue(NamedTuple):
    value: Term
    place: Size  # of the sum in the product's dense result


class PlannedEpilogue(NamedTuple):
    formula: list[dict[str, Any]]  # as the product's config has it
    arguments: dict[str, Address]
    sizes: Shape  # how the root then lies in memory, as `StepWriter.allocate` takes it
    order: Sequence[int]
    nodes: list[int]
    overwritable: list[Buffer]


def draft_epilogue(draft: Draft, root: Tensor, product: Contraction) -> DraftedEpilogue | None:
    """None unless each element of the root reads one element of the product."""
    draft.product = product
    draft.loads_numbers = product.dtype == "s32"
    value = draft.value(root, draft.over(root))
    if len(draft.product_indices) != 1 or root.count != product.count:
        return None
    (index,) = draft.product_indices
    axes = CHANNELS_LAST if isinstance(product, Conv) else range(product.rank)
    place = flatten((index[axis] for axis in axes), (product.shape[axis] for axis in axes))
    draft.loops.suggest_cut(place)
    return DraftedEpilogue(value, place)


def plan_epilogue(draft: Draft, drafted: DraftedEpilogue, product: Contraction) -> PlannedEpilogue | None:
    """None unless the product's kernel can compute the formula, and fetch all that it loads."""
    loops, value = draft.loops, drafted.value
    columns = product.shape[1 if isinstance(product, Conv) else -1]
    offset, strides, rest = loops.strides(drafted.place)
    order = loops.dense_order(strides, range(len(strides)))
    if order is None or offset != 0 or rest != 0 or not all(_can_compute(term, value) for term in draft.terms):
        return None
    is_heavy = len(draft.terms) > LIGHT_TERMS or any(
        isinstance(term, Apply) and term.function.endswith(HEAVY_FUNCTIONS) for term in draft.terms
    )
    if len(draft.accesses) > MAX_POST_OPS or (is_heavy and algebra.at_least(FEW_COLUMNS, columns)):
        return None
    broadcasts = _broadcasts(loops, strides, order, columns)
    if any(x.offset or tuple(draft.strides(x)) not in broadcasts for x in draft.accesses):
        return None
    arguments: dict[str, Address] = {}

    def in_product(term: Term) -> Term:
        if isinstance(term, Load):
            name = f"a{len(arguments)}"
            arguments[name] = draft.arrays[term.array]
            return Read(name, broadcasts[tuple(draft.strides(term))], term.dtype)
        return Result(term.dtype) if isinstance(term, Result) else term

    formula = Formula(value).rewritten(in_product).to_json()
    buffers = {x: draft.arrays[x.array].buffer for x in draft.accesses}
    like_result = (0, strides, value.dtype)
    differing = {
        buffers[x] for x in buffers if (draft.arrays[x.array].offset, draft.strides(x), x.dtype) != like_result
    }
    overwritable = [buffer for buffer in buffers.values() if buffer not in differing]
    nodes = sorted({product.node, *draft.nodes})
    return PlannedEpilogue(formula, arguments, tuple(loops.extents), order, nodes, overwritable)


def _can_compute(term: Term, result: Term) -> bool:
    if isinstance(term, Reduction | Cumulative) or (isinstance(term, Apply) and term.function == "bitcast"):
        return False
    is_in_memory = isinstance(term, Load) or term is result
    return term.dtype in STORED_TYPES or (term.dtype == "bool" and not is_in_memory)


def _broadcasts(loops: Loops, strides: Sequence[Size], order: Sequence[int], columns: Size) -> dict[Shape, str]:
    """The strides of the arrays that an epilogue can fetch, given the result's, each with the name of its broadcast."""
    found: dict[Shape, str] = {(0,) * len(strides): "tensor"}
    found.setdefault(tuple(strides), "full")
    for count in range(len(order) + 1):
        inner = order[count:]
        if algebra.product(loops.extents[loop] for loop in inner) == columns:
            found.setdefault(tuple(stride if loop in inner else 0 for loop, stride in enumerate(strides)), "channel")
    return found
