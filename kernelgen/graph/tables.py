"""Tied embeddings: a table whose rows are looked up, and which is also the weights of a linear layer.

Its rows are then read from the layer's packed weights, so it is stored once. The layer comes later in a model than the
lookup, so such a graph is lowered twice, and the second time knows the layers of the first.
"""

from collections.abc import Hashable

from kernelgen.graph.tensors import Graph, Tensor, in_order
from kernelgen.graph.views import reshape
from kernelgen.ir import algebra

SMALLEST = 1 << 16  # the elements of a table that is worth a kernel of its own
FEWEST_ROWS = 16  # fewer are not packed in panels


def tied_rows(key: Hashable, index: Tensor) -> Tensor | None:
    """As f32, if the table of this key is a layer's. An index out of range is clamped."""
    graph = index.graph
    graph.tables.add(key)
    if not (layer := graph.tied.get(key)):
        return None
    copies: dict[Tensor, Tensor] = {}
    for x in in_order(layer.operands[1:]):
        copies[x] = graph.make(x.op, [copies[each] for each in x.operands], x.data, x.shape, x.dtype, x.value)
    operands = [reshape(index, (index.count,)), *(copies[x] for x in layer.operands[1:])]
    k = layer.operands[0].shape[-1]
    return reshape(
        graph.make("columns", operands, (layer.data, layer.dtype), (index.count, k), "f32"), (*index.shape, k)
    )


def tied_layers(graph: Graph) -> dict[Hashable, Tensor]:
    def is_large(layer: Tensor) -> bool:
        k, n = layer.operands[0].shape[-1], layer.shape[-1]
        return algebra.at_least(n, FEWEST_ROWS) and algebra.at_least(n * k, SMALLEST)

    return {key: layer for key, layer in graph.layers.items() if key in graph.tables and is_large(layer)}
