"""x − mean(x) takes the mean in twice the precision. So a constant row gives zeros, and an offset costs no bits."""

import math

from kernelgen.graph.primitives import mean, where
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Reduce, Stored
from kernelgen.ir.patterns import Mean, Sub
from kernelgen.ir.rewriting import rewrite_chosen
from kernelgen.ir.tensors import Expand, Tensor
from kernelgen.passes.options import PassOptions
from kernelgen.passes.rounded import rounded_tensors


def centre_exactly(graph: Graph, options: PassOptions) -> Graph:
    """After a product of a lower precision, the plain mean's error is the smaller one."""
    rounded = rounded_tensors(graph)
    return rewrite_chosen(graph, {x: _centred for x in graph.all_tensors() if isinstance(x, Sub) and x not in rounded})


def _centred(difference: Sub) -> Tensor | None:
    match difference:
        case Sub(x, Expand(Mean(Reduce("add", summed, axes)))) if summed is x:
            if x.dtype == "f64":
                return _corrected(difference, mean(difference, axes))
            # Stored, x stays in the epilogue of its product, and each pass over the row only loads it.
            exact = mean(x.builder.add(Stored(x, shape=x.shape, dtype=x.dtype)).to("f64"), axes)
            nearest = exact.to(x.dtype)
            return _corrected(x - nearest, (exact - nearest.to("f64")).to(x.dtype))
    return None


def _corrected(rest: Tensor, correction: Tensor) -> Tensor:
    return rest - where(abs(correction) < math.inf, correction, 0)
