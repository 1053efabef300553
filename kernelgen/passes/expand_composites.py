"""Spells out `Softmax` and `Cleared` as maps and reductions, which fuse with their neighbours like any others."""

import math

from kernelgen.graph.primitives import full, iota, reduce, where
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Cleared, Map, Softmax
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import expand
from kernelgen.passes.options import PassOptions


def expand_composites(graph: Graph, options: PassOptions) -> Graph:
    return rewrite(graph, {Softmax: _softmax, Cleared: _cleared})


def _softmax(x: Softmax) -> Tensor:
    top = reduce("larger", x.source, x.axes)
    if x.sink:
        top = top.apply("max", x.sink)
    if x.empty_rows_are_zero:
        top = where(top.eq(-math.inf), 0, top)
    terms = (x.source - top).apply(x.exp)
    total = reduce("add", terms, x.axes)
    if x.sink:
        total += (x.sink - top).apply(x.exp)
    if x.empty_rows_are_zero:
        total = total.apply("max", 1)  # the terms of any other row add up to at least 1
    return terms * (1 / total)


def _cleared(x: Cleared) -> Tensor:
    """It makes the primitive itself, since `where` would widen a cache of f16."""
    is_used = expand(iota(x.builder, x.shape[2], 2, 4) < x.end, x.shape)
    zeros = full(x.builder, x.shape, 0, x.dtype)
    return x.builder.add(Map("where", (is_used, x.source, zeros), shape=x.shape, dtype=x.dtype))
