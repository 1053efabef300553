"""A rotary embedding's `concat(-second half, first half)` becomes a view times ±1, which needs no step."""

from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Concat, Map, Slice
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import along, flip, narrow, replaced, reshape
from kernelgen.passes.options import PassOptions


def fuse_rotations(graph: Graph, options: PassOptions) -> Graph:
    return rewrite(graph, {Concat: _as_view})


def _as_view(x: Concat) -> Tensor | None:
    match x:
        case Concat((Map("neg", (Slice() as second,)), Slice() as first), axis, dtype="f32") if axis == x.rank - 1:
            half = first.shape[axis]
            if not isinstance(half, int) or second.shape != first.shape or second.source is not first.source:
                return None
            start = first.starts[axis]
            corner = replaced((0,) * x.rank, axis, start)
            are_neighbours = (first.starts, second.starts) == (corner, replaced(corner, axis, start + half))
            keep_the_rest = first.shape[:axis] == first.source.shape[:axis] and {*first.steps, *second.steps} == {1}
            if are_neighbours and keep_the_rest:
                pairs = reshape(narrow(first.source, axis, start, 2 * half), (*x.shape[:axis], 2, half))
                signs = along(x.builder.literal([-1, 1], x.dtype), axis, pairs.rank)
                return reshape(flip(pairs, axis) * signs, x.shape)
    return None
