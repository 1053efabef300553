"""The matrix product under every CPU op. It knows none of its callers.

    for i in range(region.top, region.bottom):
        for j in range(region.left, region.right):
            sink[i, j] = sum((rows[i, k] - src_zero_point) * weights[k, j] for k in range(first, first + length))

A caller makes one `Product` from its `Factors` (the types) and a `Blocking` (the schedule), and calls `multiply` with
four values:

- `Rows`: a `Matrix` in place or as `Staging` wrote it, a list of `Matrices`, or any other source that can name its
  rows a tile at a time, such as the windows of an image. Elements have the type that the instruction takes.
- `Weights`: `Panels` that `pack` wrote, a matrix that is `Unpacked` until its block is needed, or one read `InPlace`.
- A `Region` of the result. Its left edge is a multiple of the tile's width, and it has at most `block_n` columns if
  weights are packed or expanded on the way.
- A `Sink`: `Scratch` keeps the sums in memory, and a `Destination` takes them through an epilogue to dst.

If the arithmetic `rounds`, `Staging` and `pack` do that as `rounding.py` describes, and both need the same balance.

Any of the four may lie in scratch. In return the product promises that:

- each sum runs in the order of k, so its bits depend on neither the region nor the blocking. Only beyond `LONG_SUM`
  terms are floats added a block of k at a time, which keeps their error small, and then `block_k` counts too;
- it reads no element outside the rows and weights, and gives each element of the region to the sink once;
- it writes only to the sink and to the scratch that it was given, and keeps nothing between calls.

docs/architecture.md defines the words used here, and draws the packed format.
"""

from kernelgen.ops.product.balance import find_balance, temper_balance
from kernelgen.ops.product.formats import Format, Panels
from kernelgen.ops.product.loops import Product
from kernelgen.ops.product.packing import Original, Unpacked, expand, pack, pack_matrix
from kernelgen.ops.product.rows import Matrices, Matrix, Rows, RowTile, Run, even_tiles, whole_tiles
from kernelgen.ops.product.sinks import Destination, Scratch, Sink
from kernelgen.ops.product.staging import Staging
from kernelgen.ops.product.weights import Columns, InPlace, Region, Weights

__all__ = [
    "Columns",
    "Destination",
    "Format",
    "InPlace",
    "Matrices",
    "Matrix",
    "Original",
    "Panels",
    "Product",
    "Region",
    "RowTile",
    "Rows",
    "Run",
    "Scratch",
    "Sink",
    "Staging",
    "Unpacked",
    "Weights",
    "even_tiles",
    "expand",
    "find_balance",
    "pack",
    "pack_matrix",
    "temper_balance",
    "whole_tiles",
]
