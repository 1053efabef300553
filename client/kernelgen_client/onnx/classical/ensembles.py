"""Reads the three operators of tree ensembles into one form, and checks every index in them."""

from collections import defaultdict

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.onnx.attributes import Kind
from kernelgen_client.onnx.classical.leaves import LeafWeights
from kernelgen_client.onnx.classical.packing import pack_forest
from kernelgen_client.onnx.classical.reading import Learned, NodeData, padded
from kernelgen_client.onnx.classical.splits import Branches, Mode

_LEAF = len(Mode)
_MODES = {f"BRANCH_{mode.name}".encode(): mode.value for mode in Mode if mode != Mode.MEMBER} | {b"LEAF": _LEAF}
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MOST_TARGETS = 1 << 20


class _Directory:
    """Finds nodes by the number of their tree, and their number in it."""

    def __init__(self, node: NodeData, trees: Array, numbers: Array) -> None:
        self._node = node
        keys = self._keys(trees, numbers)
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]
        for twice in self._order[1:][self._sorted[1:] == self._sorted[:-1]][:1]:
            raise node.fault(f"its tree {trees[twice]} has two nodes with the number {numbers[twice]}")

    def _keys(self, trees: Array, numbers: Array) -> Array:
        for array in (trees, numbers):
            _require_below(self._node, array, 2**31, "the number of a tree or a node")
        keys: Array = trees << 32 | numbers
        return keys

    def find(self, trees: Array, numbers: Array) -> Array:
        keys = self._keys(trees, numbers)
        places = np.minimum(np.searchsorted(self._sorted, keys), self._sorted.size - 1)
        for absent in np.flatnonzero(self._sorted[places] != keys)[:1]:
            raise self._node.fault(f"its tree {trees[absent]} refers to a node {numbers[absent]}, and has none")
        found: Array = self._order[places]
        return found


def _require_below(node: NodeData, indices: Array, limit: int, what: str) -> Array:
    for extreme in (indices.min(), indices.max()) if indices.size else ():
        if not 0 <= extreme < limit:
            raise node.fault(f"{what} is {extreme}, and must be from 0 to {limit - 1}")
    return indices


def _lists(node: NodeData, length: int, *names: str) -> list[Array]:
    arrays = {name: node.integers(name) for name in names}
    node.require_lengths(length, **arrays)
    return list(arrays.values())


def _tracks_true(node: NodeData, length: int) -> Array:
    flags = node.integers("nodes_missing_value_tracks_true")
    if not flags.size:
        return np.zeros(length, bool)
    node.require_lengths(length, nodes_missing_value_tracks_true=flags)
    return np.not_equal(flags, 0)


def _numbered_trees(node: NodeData, prefix: str, targets: int) -> tuple[Branches, LeafWeights]:
    """The form before opset 5, in which leaves are nodes too. A tree's first node is its root."""
    names = node.value("nodes_modes", Kind.STRINGS, ())
    count = len(names)
    modes = np.fromiter(map(defaultdict(lambda: -1, _MODES).__getitem__, names), np.int8, count)
    if not count or modes.min() < 0:
        raise node.fault(f"its nodes_modes are not all among {b', '.join(_MODES).decode()}, or it has none")
    lists = "nodes_treeids", "nodes_nodeids", "nodes_featureids", "nodes_truenodeids", "nodes_falsenodeids"
    trees, numbers, features, if_true, if_false = _lists(node, count, *lists)
    values = node.array("nodes_values_as_tensor", "nodes_values")
    node.require_lengths(count, nodes_values=values)
    directory = _Directory(node, trees, numbers)
    is_leaf = modes == _LEAF
    inner = np.flatnonzero(~is_leaf)
    references = np.where(is_leaf, -is_leaf.cumsum(), (~is_leaf).cumsum() - 1)
    children = [references[directory.find(trees[inner], side[inner])] for side in (if_false, if_true)]
    roots = references[np.sort(np.unique(trees, return_index=True)[1])]
    tracks_true = _tracks_true(node, count)[inner]
    branches = Branches(roots, modes[inner], features[inner], values[inner], tracks_true, np.stack(children, 1))

    weights = node.array(f"{prefix}_weights_as_tensor", f"{prefix}_weights")
    own_trees, own_numbers, ids = _lists(node, weights.size, f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids")
    _require_below(node, ids, targets, f"one of its {prefix}_ids")
    holders = references[directory.find(own_trees, own_numbers)]
    kept = np.flatnonzero(holders < 0)  # old converters also give weights to branches
    if targets == 1:  # ONNX Runtime then takes a leaf's first weight alone, and skl2onnx's `decision_leaf` relies on it
        kept = kept[np.unique(holders[kept], return_index=True)[1]]
    return branches, LeafWeights(count - inner.size, targets, ~holders[kept], ids[kept], weights[kept])


def _targets(node: NodeData) -> int:
    targets = int(node.value("n_targets", Kind.INT, 0))
    if not 0 < targets <= _MOST_TARGETS:
        raise node.fault(f"its n_targets is {targets}, and must be from 1 to {_MOST_TARGETS:,}")
    return targets


def _packed(node: NodeData, branches: Branches, leaves: LeafWeights, base: Array, aggregate: str) -> Learned:
    _require_below(node, branches.features, 2**30, "one of its nodes_featureids")
    has_doubles = node.may_take_doubles or np.float64 in (branches.values.dtype, leaves.weights.dtype)
    dtype = np.float64 if has_doubles else np.float32
    divisor = {"AVERAGE": branches.roots.size, "MIN": -1}.get(aggregate, 1)
    weights: Array = leaves.weights.astype(dtype)
    leaves = leaves._replace(weights=-weights if aggregate == "MIN" else weights)
    takes_largest = aggregate in ("MIN", "MAX")
    table, features, rows = pack_forest(node, branches, leaves, takes_largest)
    arrays = [table, features, np.array([divisor], dtype), base.astype(dtype), rows]
    return Learned(arrays, node.transform() | {"takes_largest": int(takes_largest)})


def regressor(node: NodeData) -> Learned:
    targets = _targets(node)
    aggregate = node.choice("aggregate_function", _AGGREGATES, "SUM")
    base = node.array("base_values_as_tensor", "base_values")
    if base.size:
        node.require_lengths(targets, base_values=base)
    return _packed(node, *_numbered_trees(node, "target", targets), padded(base, targets), aggregate)


def classifier(node: NodeData) -> Learned:
    """Of two classes, often only one has weights. ONNX Runtime takes those for the second class's score.

    That is a probability if no weight is negative, and otherwise a margin.
    """
    labels = node.labels()
    branches, leaves = _numbered_trees(node, "class", labels.size)
    base = node.array("base_values_as_tensor", "base_values")
    scored = np.flatnonzero(np.bincount(leaves.targets))
    if labels.size != 2 or scored.size != 1:
        weights, settings = _packed(node, branches, leaves, padded(base[: labels.size], labels.size), "SUM")
        return Learned([*weights, labels], settings)
    deciding = int(scored[0])
    offsets = np.zeros(1 if deciding == 0 and base.size < 2 else 2)
    offsets[deciding] = base[deciding] if base.size > deciding else 0
    weights, settings = _packed(node, branches, leaves._replace(width=offsets.size), offsets, "SUM")
    boundary = np.array([0 if (leaves.weights < 0).any() else 0.5], np.float32)
    return Learned([*weights, labels, boundary], settings | {"deciding": deciding})


def ensemble(node: NodeData) -> Learned:
    """The form of opset 5, in which a branch's child is an index among the branches or among the leaves."""
    targets = _targets(node)
    modes = _require_below(node, node.integers("nodes_modes"), len(Mode), "one of its nodes_modes")
    values = node.array("nodes_splits")
    weights = node.array("leaf_weights")
    node.require_lengths(modes.size, nodes_splits=values)
    (ids,) = _lists(node, weights.size, "leaf_targetids")
    _require_below(node, ids, targets, "one of its leaf_targetids")
    (features,) = _lists(node, modes.size, "nodes_featureids")
    children = []
    for side in ("false", "true"):
        indices, is_leaf = _lists(node, modes.size, f"nodes_{side}nodeids", f"nodes_{side}leafs")
        _require_below(node, indices[is_leaf != 0], weights.size, f"a leaf among its nodes_{side}nodeids")
        _require_below(node, indices[is_leaf == 0], modes.size, f"a branch among its nodes_{side}nodeids")
        children.append(np.where(is_leaf, ~indices, indices))
    roots = _require_below(node, node.integers("tree_roots"), modes.size, "one of its tree_roots")
    if not roots.size:
        raise node.fault("it has no tree_roots")
    branches = Branches(roots, modes, features, values, _tracks_true(node, modes.size), np.stack(children, 1))
    branches = branches._replace(members=_members(node, np.flatnonzero(modes == Mode.MEMBER)))
    leaves = LeafWeights(weights.size, targets, np.arange(weights.size), ids, weights)
    return _packed(node, branches, leaves, np.zeros(targets), node.choice("aggregate_function", _AGGREGATES, "SUM"))


def _members(node: NodeData, sets: Array) -> tuple[Array, Array]:
    """Each member's branch, and its value. A NaN ends each set but perhaps the last."""
    values = node.array("membership_values")
    is_end = np.isnan(values)
    count = int(is_end.sum()) + bool(values.size and not is_end[-1])
    if count != sets.size:
        raise node.fault(f"its membership_values hold {count} sets, and it has {sets.size} branches that need one")
    return sets[is_end.cumsum()[~is_end]], values[~is_end]
