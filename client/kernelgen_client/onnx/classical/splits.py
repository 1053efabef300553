"""Turns every kind of branch into *splits*, which only ask whether a key is below a threshold.

A reference to a node is its index among the branches or splits, or else ~index among the leaves. Converters let
several branches share a child, so a tree is any graph without a cycle.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.contract.forests import missing_keys

_NO_MEMBERS = np.zeros(0, np.int64), np.zeros(0)


class Mode(IntEnum):
    """ONNX's numbers for them."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


class Branches(NamedTuple):
    roots: Array
    modes: Array
    features: Array
    values: Array
    tracks_true: Array  # whether NaN takes the true side
    children: Array  # the false side, and then the true one
    members: tuple[Array, Array] = _NO_MEMBERS  # of the sets: each one's branch, and its value


class Splits(NamedTuple):
    columns: Array  # 2 × feature, and 1 more if NaN counts as below
    thresholds: Array
    children: Array  # for a key that is not below, and then for one that is


def _keys(values: Array, dtype: Any) -> Array:
    """What the kernel makes of these numbers: integers of the same order, in which both zeros are 0."""
    bits = values.astype(dtype).view(f"i{np.dtype(dtype).itemsize}")
    return np.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits)


def as_splits(branches: Branches, dtype: Any) -> Splits:
    """Each branch keeps its index, and a set's further splits follow. The branches must form no cycle."""
    modes = branches.modes
    high, low = missing_keys(8 * np.dtype(dtype).itemsize)
    holds_below = modes <= Mode.LT
    thresholds = _keys(branches.values, dtype) + ((modes == Mode.LEQ) | (modes == Mode.GT))
    is_nan = np.isnan(branches.values)  # no number takes the true side
    thresholds[is_nan] = np.where(holds_below[is_nan], low + 1, high)
    is_set = modes >= Mode.EQ
    columns = 2 * branches.features + ((branches.tracks_true == holds_below) & ~is_set)
    children = np.where(holds_below[:, None], branches.children, branches.children[:, ::-1])
    splits = Splits(columns, thresholds, children)
    return _with_sets(splits, branches, dtype) if is_set.any() else splits


def _with_sets(splits: Splits, branches: Branches, dtype: Any) -> Splits:
    """Equality is membership in a set of one. As in ONNX Runtime, NaN is unequal to all, whatever the branch tracks."""
    modes = branches.modes
    is_set = modes >= Mode.EQ
    outside, inside = np.where((modes == Mode.NEQ)[:, None], branches.children[:, ::-1], branches.children).T.copy()
    heads = _join_chains(is_set, branches, inside, outside)
    single = np.flatnonzero(is_set & (modes != Mode.MEMBER) & ~np.isnan(branches.values))
    with_nan = np.flatnonzero(is_set & (modes != Mode.NEQ) & branches.tracks_true)
    nan = np.full(with_nan.size, missing_keys(8 * np.dtype(dtype).itemsize)[0], splits.thresholds.dtype)
    owners = heads[np.concatenate([single, branches.members[0], with_nan])]
    keys = np.concatenate([_keys(branches.values[single], dtype), _keys(branches.members[1], dtype), nan])
    order = np.lexsort((keys, owners))
    owners, keys = owners[order], keys[order]
    is_new = np.append(True, (owners[1:] != owners[:-1]) | (keys[1:] != keys[:-1]))[: keys.size]
    cuts = np.stack([keys[is_new], keys[is_new] + 1], 1).ravel()
    splits.children[is_set] = outside[is_set, None]  # for a set that is empty
    return _searches(splits, owners[is_new].repeat(2), cuts, np.stack([outside, inside], 1))


def _join_chains(is_set: Array, branches: Branches, inside: Array, outside: Array) -> Array:
    """Converters write a set of categories as a chain of equalities. Gives the first branch of each one's chain.

    That branch's `outside` becomes the last one's.
    """
    references = np.append(branches.children, branches.roots)
    parents = np.bincount(references[references >= 0], minlength=is_set.size)
    links = np.flatnonzero(is_set & (outside >= 0))
    following = outside[links]
    is_alike = (inside[following] == inside[links]) & (branches.features[following] == branches.features[links])
    links = links[is_alike & is_set[following] & (parents[following] == 1)]
    heads = np.arange(is_set.size)
    heads[outside[links]] = links
    while not np.array_equal(heads, heads[heads]):
        heads = heads[heads]
    lasts = np.setdiff1d(np.flatnonzero(is_set), links)
    outside[heads[lasts]] = outside[lasts]
    return heads


def _searches(splits: Splits, owners: Array, cuts: Array, sides: Array) -> Splits:
    """Gives each set a binary search among its sorted cuts. A member is not below an odd number of them."""
    sets, starts, counts = np.unique(owners, return_index=True, return_counts=True)
    stops = starts + counts
    is_added = np.ones(cuts.size, bool)
    is_added[(starts + stops) // 2] = False  # the first step of a search takes its branch's place
    indices = np.where(is_added, splits.columns.size + is_added.cumsum() - 1, owners)
    result = Splits(*(np.concatenate([array, array[owners[is_added]]]) for array in splits))
    result.thresholds[indices] = cuts
    while sets.size:
        middles = (starts + stops) // 2
        halves = (middles + 1, stops), (starts, middles)
        for side, (start, stop) in enumerate(halves):
            further = indices[np.minimum((start + stop) // 2, cuts.size - 1)]
            result.children[indices[middles], side] = np.where(start < stop, further, sides[sets, start % 2])
        starts, stops = (np.concatenate(ends) for ends in zip(*halves, strict=True))
        goes_on = starts < stops
        sets, starts, stops = np.tile(sets, 2)[goes_on], starts[goes_on], stops[goes_on]
    return result
