"""The register tile on AMX: up to 32 rows by 32 columns of sums, in four tiles."""

from kernelgen.lang import Bool, Int, View, round_up
from kernelgen.lang.tiles import Tiles
from kernelgen.ops.gemm.product import Panel, Product
from kernelgen.schedules.arithmetic import TILE_ROWS

SUMS, SRC, WEIGHTS = 0, 4, 6  # the first tile register of each


def multiply_tiles(
    product: Product, src: View, rows: Int, panel: Panel, first: Int, length: Int, sums: View, resume: Bool
) -> None:
    """Into `sums`. Both they and the staged `src` have room for whole tiles, whose spare rows are never used."""
    form, f = product.form, sums.pointer.f
    lanes, vectors, tiles = form.lanes, range(panel.vectors), Tiles(f)
    compensated = form.row_sums or "sum" in form.fields
    for i in f.loop(rows):
        for resumed in f.branch(resume):
            for v in () if resumed else vectors:
                sums.at(i, v * lanes).store(f.const(0, form.total, lanes))
        for _ in f.when(compensated and length > 0):
            for v, correction in enumerate(product.corrections([src[i]], product.section(panel, 0), first)[0]):
                sums.at(i, v * lanes).store(sums.at(i, v * lanes).load(lanes) + correction)

    start = product.section(panel, 0).address(0) if panel.expanded is None else panel.expanded
    width = panel.vectors * lanes * form.arithmetic.depth
    weights = View(start, form.arithmetic.b, (width, 1))
    for both in f.branch(rows > TILE_ROWS):
        cells = {(i, v): sums.at(i * TILE_ROWS, v * lanes) for i in range(1 + both) for v in vectors}
        for (i, v), cell in cells.items():
            tiles.load(SUMS + 2 * i + v, cell)
        for k in f.loop(0, round_up(length, form.step), form.step):
            for v in vectors:
                tiles.load(WEIGHTS + v, weights.at(k // form.arithmetic.depth, v * lanes * form.arithmetic.depth))
            for i, v in cells:
                if v == 0:
                    tiles.load(SRC + i, src.at(i * TILE_ROWS, first + k))
                tiles.multiply(SUMS + 2 * i + v, SRC + i, WEIGHTS + v, form.arithmetic.a, form.arithmetic.b)
        for (i, v), cell in cells.items():
            tiles.store(SUMS + 2 * i + v, cell)
