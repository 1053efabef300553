"""Gathers and pads the codes of a dequantised tensor, and decodes afterwards. That moves a quarter of the memory."""

from dataclasses import replace

from kernelgen.graph.primitives import concat, is_zero
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Concat, Take
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import expand, reshape_unchecked
from kernelgen.passes.codes import dequantised
from kernelgen.passes.options import PassOptions


def move_bytes(graph: Graph, options: PassOptions) -> Graph:
    return rewrite(graph, {Take: _gather, Concat: _pad})


def _gather(x: Take) -> Tensor | None:
    source = dequantised(x.source)
    if not source or not source.is_uniform:
        return None
    return source.with_codes(x.builder.add(replace(x, source=source.codes, dtype=source.codes.dtype)))


def _pad(x: Concat) -> Tensor | None:
    """Zeros become the zero point."""
    others = [part for part in x.parts if not is_zero(part)]
    source = dequantised(others[0]) if len(others) == 1 else None
    if not source or not source.is_uniform:
        return None
    zero = reshape_unchecked(source.zero.core, ()).to(source.codes.dtype)
    parts = [expand(zero, part.shape) if is_zero(part) else source.codes for part in x.parts]
    return source.with_codes(concat(parts, x.axis))
