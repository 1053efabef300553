"""Tells an `Attention` the first key that each row sees, so that it skips those before a sliding window."""

from dataclasses import replace

from kernelgen.ir.graphs import Graph
from kernelgen.ir.products import Attention
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Tensor
from kernelgen.passes.find_attention import key_limit
from kernelgen.passes.options import PassOptions


def find_windows(graph: Graph, options: PassOptions) -> Graph:
    return rewrite(graph, {Attention: _with_first_key})


def _with_first_key(x: Attention) -> Tensor | None:
    """A last key shows that the row's only reduction is a softmax, in which a hidden key counts for nothing."""
    if not x.last_key or x.key_stretches:
        return None
    first_key = key_limit(x.weights, is_first=True)
    return x.builder.add(replace(x, first_key=first_key)) if first_key else None
