"""Tied embeddings: a table whose rows are looked up, and which is also the weights of a linear layer.

The rows are then read from the layer's packed weights, so the table is stored once.
"""

from kernelgen.graph.halves import before_widening
from kernelgen.ir import algebra
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Take
from kernelgen.ir.products import PLAIN, PRODUCT_TYPES, CodedRows, Coding, MatMul, TiedRows
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Tensor, flattened, in_order
from kernelgen.ir.views import expand, reshape_unchecked, transposed
from kernelgen.passes.options import PassOptions

SMALLEST = 1 << 16  # the elements of a table that is worth a kernel of its own
FEWEST_ROWS = 16  # fewer are not packed in panels


def tie_tables(graph: Graph, options: PassOptions) -> Graph:
    layers: dict[tuple[Tensor, Coding], MatMul] = {}
    for x in graph.all_tensors():
        if isinstance(x, MatMul) and _can_share(x):
            layers.setdefault((x.weights, x.coding._replace(quantize=None)), x)

    def plain_rows(x: Take) -> Tensor | None:
        match x:
            case Take(table, (Tensor() as index, int(axis))) if table.constant and axis == x.rank - 1:
                layer = layers.get((transposed(before_widening(table) or table), PLAIN))
                if layer and index.core.shape[-1] == 1 and x.shape[-1] == table.shape[-1]:
                    return _rows_of(layer, index.core, x)
        return None

    def coded_rows(x: CodedRows) -> Tensor:
        layer = layers.get((x.weights, x.coding))
        return _rows_of(layer, x.index, x) if layer and layer.src.shape[-1] == x.shape[-1] else x.rows

    return rewrite(graph, {Take: plain_rows, CodedRows: coded_rows})


def _can_share(x: MatMul) -> bool:
    has_floats = x.is_layer and x.weights.rank == 2 and x.weights.dtype in PRODUCT_TYPES
    k, n = x.src.shape[-1], x.shape[-1]
    is_large = algebra.at_least(n, FEWEST_ROWS) and algebra.at_least(n * k, SMALLEST)
    return is_large and (has_floats or x.coding.group is not None)


def _rows_of(layer: MatMul, index: Tensor, rows: Tensor) -> Tensor:
    """The tensor `rows`, read from the layer's weights. The index broadcasts to all its axes but the last."""
    builder, width = rows.builder, rows.shape[-1]
    constants = [x for x in flattened([layer.weights, layer.coding]) if isinstance(x, Tensor)]
    for constant in in_order(constants):  # the layer comes later in the graph, or in another branch
        builder.keep(constant)
    places = reshape_unchecked(index, (index.count,))
    shape = (index.count, width)
    tied = TiedRows(places, layer.weights, layer.coding, layer.src.dtype, layer.precision, shape=shape, dtype="f32")
    leading = index.shape[: rows.rank - 1]
    return expand(reshape_unchecked(builder.add(tied), (*leading, width)), rows.shape).to(rows.dtype)
