"""Inputs' sizes that have one declared name, and that lowering has compared, become one unknown everywhere."""

from kernelgen.ir.graphs import Graph
from kernelgen.ir.rewriting import with_sizes
from kernelgen.passes.options import PassOptions


def join_sizes(graph: Graph, options: PassOptions) -> Graph:
    return with_sizes(graph, graph.builder.joined) if graph.builder.joins else graph
