"""Chooses the top of each tree, which a vector of rows passes together. All trees are worked on at once."""

from typing import NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.contract.forests import EXITS

_WHOLE = 1 << EXITS


class Crowns(NamedTuple):
    """Each array has a row for each tree, of which `counts` says how much is used. There is one more exit than nodes.

    A *child* is 2 × its parent's index, and 1 more for the second.
    """

    counts: Array
    nodes: Array  # children
    rules_out: Array
    exits: Array  # children, in order
    is_whole: Array


def crowns_of(children: Array, roots: Array) -> Crowns:
    """Takes the first nodes of each tree in breadth-first order. `children` has each child's reference.

    An exit is an interval of a line, which a node cuts in two. So the intervals put the exits in order.
    """
    trees = np.arange(roots.size)
    exits = roots[:, None].copy()
    starts = np.zeros_like(exits)
    widths = np.full_like(exits, _WHOLE)
    counts = np.zeros_like(trees)
    taken = []
    for _ in range(EXITS - 1):
        openings = np.where(children[exits] >= 0, widths, 0)
        widest = openings.argmax(1)
        half = openings[trees, widest] // 2  # 0 if the crown holds the whole tree already
        grows = half > 0
        if not grows.any():
            break
        node, start = exits[trees, widest], starts[trees, widest]
        first = np.where(grows, 2 * children[node], node)
        taken.append((node, start, start + half))
        exits[trees, widest] = first
        widths[trees, widest] -= half
        exits = np.column_stack([exits, first + grows])
        starts = np.column_stack([starts, np.where(grows, start + half, _WHOLE)])
        widths = np.column_stack([widths, half])
        counts += grows
    nodes = np.zeros((roots.size, len(taken)), np.int64)
    rules_out = np.zeros_like(nodes)
    for index, (node, start, middle) in enumerate(taken):
        before, through = ((starts < end[:, None]).sum(1) for end in (start, middle))
        nodes[:, index] = node
        rules_out[:, index] = (1 << through) - (1 << before)
    is_whole = children[exits].max(1) < 0
    return Crowns(counts, nodes, rules_out, np.take_along_axis(exits, starts.argsort(1), 1), is_whole)
