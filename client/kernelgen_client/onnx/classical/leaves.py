"""The results of an ensemble's leaves: each a single weight, or else a row with a weight for every target."""

from typing import NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.contract.forests import LEAVES_MARGIN
from kernelgen_client.onnx.classical.reading import NodeData, room_for

_FEWEST_WEIGHTS = 4096
_MOST_WEIGHTS = 1 << 30


class LeafWeights(NamedTuple):
    """The last three arrays have an element for each weight."""

    total: int  # of leaves
    width: int  # the number of targets
    leaves: Array
    targets: Array
    weights: Array

    def chosen(self, mask: Array) -> "LeafWeights":
        return self._replace(leaves=self.leaves[mask], targets=self.targets[mask], weights=self.weights[mask])

    def gathered(self, places: Array, length: int, takes_largest: bool) -> Array:
        """An array with each weight at its place. Where there is none it has 0, or NaN if the largest is taken."""
        array = np.full(length, np.nan if takes_largest else 0, self.weights.dtype)
        (np.fmax if takes_largest else np.add).at(array, places, self.weights)
        return array


def targets_of_trees(leaves: LeafWeights, reached: Array, trees: Array, count: int) -> Array | None:
    """The one target that each tree serves, if it has just one. The leaves that are `reached` lie in those `trees`."""
    of_leaves = np.full(leaves.total, -1)
    of_leaves[leaves.leaves] = leaves.targets
    has_weight = of_leaves[reached] >= 0
    targets, trees = of_leaves[reached[has_weight]], trees[has_weight]
    of_trees = np.zeros(count, np.int64)
    of_trees[trees] = targets
    is_one = np.array_equal(of_leaves[leaves.leaves], leaves.targets) and np.array_equal(of_trees[trees], targets)
    return of_trees if is_one else None


def as_rows(node: NodeData, leaves: LeafWeights, takes_largest: bool) -> tuple[Array, Array]:
    """The offset of each leaf's row, and the rows.

    Most leaves of a deep forest are pure, with one weight that many others have too. Those share a row, which then
    stays in cache. Row 0 is for leaves with no weight.
    """
    counts = np.bincount(leaves.leaves, minlength=leaves.total)
    is_pure = counts[leaves.leaves] == 1
    pure = leaves.chosen(is_pure)
    kinds = np.unique(pure.weights, return_inverse=True)[1] * leaves.width + pure.targets
    _, firsts, shared = np.unique(kinds, return_index=True, return_inverse=True)
    rows = np.where(counts > 1, firsts.size + (counts > 1).cumsum(), 0)
    rows[pure.leaves] = 1 + shared
    used = (int(rows.max(initial=0)) + 1) * leaves.width
    node.require_at_most(used + LEAVES_MARGIN, _MOST_WEIGHTS, "weights for its leaves")
    is_written = ~is_pure
    is_written[np.flatnonzero(is_pure)[firsts]] = True
    written = leaves.chosen(is_written)
    places = rows[written.leaves] * leaves.width + written.targets
    return rows * leaves.width, written.gathered(places, room_for(used + LEAVES_MARGIN, _FEWEST_WEIGHTS), takes_largest)
