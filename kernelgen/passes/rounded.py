"""Finds the tensors that carry the error of a product of a lower precision."""

from kernelgen.config.precision import PRECISIONS
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Concat, Map, Reduce, Softmax, Take
from kernelgen.ir.products import Product
from kernelgen.ir.tensors import Tensor, TensorView

_RANKS: dict[str, int] = {level: rank for rank, level in enumerate(PRECISIONS)}


def rounded_tensors(graph: Graph) -> dict[Tensor, str]:
    """Gives each the lowest level among the nearest products before it, unless that is "highest"."""
    levels: dict[Tensor, str] = {}
    for x in graph.all_tensors():
        level = "highest"
        if isinstance(x, Product):
            level = x.precision
        elif x.is_float and isinstance(x, Map | TensorView | Reduce | Softmax | Concat | Take):
            level = max((levels.get(each, level) for each in x.operands), key=_RANKS.__getitem__)
        if level != "highest":
            levels[x] = level
    return levels
