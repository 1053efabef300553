"""Lays an ensemble out as `contract/forests.py` describes. No step here loops over nodes in Python."""

import math
from typing import NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.contract.forests import (
    FEWEST_COLUMNS,
    MARGIN,
    MOST_LEVELS,
    PAIR_WORDS,
    CrownWord,
    HeaderWord,
    NodeWord,
    TreeWord,
)
from kernelgen_client.onnx.classical.crowns import Crowns, crowns_of
from kernelgen_client.onnx.classical.leaves import LeafWeights, as_rows, targets_of_trees
from kernelgen_client.onnx.classical.reading import NodeData, padded, room_for
from kernelgen_client.onnx.classical.splits import Branches, Mode, Splits, as_splits

_FEWEST_WORDS = 4096
_MOST_WORDS = 1 << 30


class _Pairs(NamedTuple):
    """Splits in the order of the table. Each tree begins with one that is never asked, whose children are its root."""

    splits: Splits
    trees: Array  # the tree of each, or the last of those that share it
    tops: Array  # the index of each tree's first


def _in_order(node: NodeData, children: Array, tops: Array) -> tuple[Array, Array]:
    """The nodes that the `tops` lead to, by tree and level, so each after its parents; and the tree of each."""
    waiting = np.bincount(children[children >= 0], minlength=len(children))  # for so many parents
    trees = np.full(len(children), -1)
    np.maximum.at(trees, tops[tops >= 0], np.flatnonzero(tops >= 0))
    levels = [np.flatnonzero(waiting == 0)]
    while levels[-1].size:
        node.require_at_most(len(levels), MOST_LEVELS, "levels in a tree")
        below = children[levels[-1]].ravel()
        above = trees[levels[-1]].repeat(2)[below >= 0]
        below = below[below >= 0]
        np.maximum.at(trees, below, above)
        np.subtract.at(waiting, below, 1)
        ready = np.sort(below[waiting[below] == 0])
        levels.append(ready[np.diff(ready, prepend=-1) > 0])
    if waiting.any():
        raise node.fault("its nodes form a cycle")
    order = np.concatenate(levels)
    order = order[trees[order] >= 0]
    order = order[np.argsort(trees[order], kind="stable")]
    return order, trees[order]


def _pairs(node: NodeData, splits: Splits, roots: Array) -> _Pairs:
    tops = len(splits.children) + np.arange(roots.size)
    children = np.concatenate([splits.children, np.stack([roots, roots], 1)])
    order, trees = _in_order(node, children, tops)
    indices = np.zeros(len(children), np.int64)
    indices[order] = np.arange(order.size)
    children = children[order]
    children = np.where(children < 0, children, indices[np.maximum(children, 0)])
    columns, thresholds = (padded(array, tops[-1] + 1)[order] for array in splits[:2])
    return _Pairs(Splits(columns, thresholds, children), trees, indices[tops])


def _results(
    node: NodeData, pairs: _Pairs, leaves: LeafWeights, takes_largest: bool
) -> tuple[Array, Array, Array | None]:
    """Each leaf's result, each tree's target, and the leaves' rows if they need any."""
    if not takes_largest:
        leaves = leaves.chosen(leaves.weights != 0)
    children = pairs.splits.children.ravel()
    trees = pairs.trees.repeat(2)
    is_leaf = children < 0
    shares_nodes = not np.array_equal(pairs.trees[children[~is_leaf]], trees[~is_leaf])
    targets = targets_of_trees(leaves, ~children[is_leaf], trees[is_leaf], pairs.tops.size)
    if targets is None or (shares_nodes and leaves.width > 1):
        offsets, rows = as_rows(node, leaves, takes_largest)
        return offsets, np.zeros_like(pairs.tops), rows
    weights = leaves.gathered(leaves.leaves, leaves.total, takes_largest)
    return weights.view(f"i{weights.itemsize}"), targets, None


def _crown_words(crowns: Crowns, words: dict[NodeWord, Array], places: Array) -> Array:
    """All crowns, one after another. `words` and `places` are by child."""
    thresholds = words[NodeWord.THRESHOLD]
    records = np.stack([thresholds[crowns.nodes], words[NodeWord.COLUMN][crowns.nodes], crowns.rules_out], 2)
    exits = np.where(crowns.is_whole[:, None], thresholds[crowns.exits], places[crowns.exits])
    has_node = np.arange(crowns.nodes.shape[1]) < crowns.counts[:, None]
    has_exit = np.arange(exits.shape[1]) <= crowns.counts[:, None]
    is_used = np.hstack([has_node.repeat(len(CrownWord), 1), has_exit])
    used: Array = np.hstack([records.reshape(len(exits), -1), exits])[is_used]
    return used


def pack_forest(
    node: NodeData, branches: Branches, leaves: LeafWeights, takes_largest: bool
) -> tuple[Array, Array, Array | None]:
    """The table, the list of its columns, and the leaves' rows if they need any. All have the weights' precision."""
    if (branches.modes >= Mode.EQ).any():
        _in_order(node, branches.children, branches.roots)  # which refuses a cycle, before chains are followed
    pairs = _pairs(node, as_splits(branches, leaves.weights.dtype), branches.roots)
    results, targets, rows = _results(node, pairs, leaves, takes_largest)
    trees = pairs.tops.size
    children = pairs.splits.children.ravel()
    crowns = crowns_of(children, 2 * pairs.tops)
    crown_lengths = (len(CrownWord) + 1) * crowns.counts + 1
    first_crown = len(HeaderWord) + len(TreeWord) * trees
    first_pair = first_crown + int(crown_lengths.sum())
    length = first_pair + PAIR_WORDS * len(pairs.trees)
    node.require_at_most(length + 1, _MOST_WORDS, "words for its trees")

    is_leaf = children < 0
    splits = np.maximum(children, 0)
    features = np.unique(pairs.splits.columns)
    columns = 1 + np.searchsorted(features, pairs.splits.columns)
    places = first_pair + np.arange(children.size) // 2 * PAIR_WORDS + np.arange(children.size) % 2
    words = {
        NodeWord.THRESHOLD: np.where(is_leaf, results[~np.minimum(children, -1)], pairs.splits.thresholds[splits]),
        NodeWord.COLUMN: np.where(is_leaf, 0, columns[splits]),
        NodeWord.NEXT: np.where(is_leaf, places, places[2 * splits]),
    }
    records = {
        TreeWord.ROOT: places[2 * pairs.tops],
        TreeWord.TARGET: targets,
        TreeWord.CROWN: first_crown + crown_lengths.cumsum() - crown_lengths,
        TreeWord.CROWN_NODES: crowns.counts,
        TreeWord.IS_WHOLE: crowns.is_whole,
    }
    room = room_for(length + 1, _FEWEST_WORDS)
    table = np.zeros(room + MARGIN, pairs.splits.thresholds.dtype)
    table[room - 1 + NodeWord.NEXT] = room - 1
    table[HeaderWord.TREES] = trees
    table[HeaderWord.COLUMNS] = 1 + features.size
    table[HeaderWord.VISITS] = trees * (2 + math.log2(len(pairs.trees) / trees))
    table[len(HeaderWord) : first_crown] = np.stack([records[word] for word in TreeWord], 1).ravel()
    table[first_crown:first_pair] = _crown_words(crowns, words, places)
    for word, values in words.items():
        table[first_pair:length].reshape(-1, PAIR_WORDS)[:, word : word + 2] = values.reshape(-1, 2)
    listed = np.append(0, features).astype(np.int32)
    return table, padded(listed, room_for(listed.size, FEWEST_COLUMNS)), rows
