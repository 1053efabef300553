"""Loops around a formula: fused elementwise maps, row programs, gathers, pooling, resizing and copies.

    for each point of the parallel axes:            # tasks divide these
        for each point of the row axes:
            dst[…] = formula(loads, counters, reductions over the row or over axes of their own)

`evaluation` writes a formula's code, `rows` decides which of its values wait in scratch between passes over a row, and
`program` divides the work into tasks. `lockstep` runs a formula on several rows at once, for attention.
"""
