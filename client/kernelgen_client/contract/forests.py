"""The table in which the client packs an ensemble of trees, and which the kernel `trees` walks.

Its words are s32 for f32 features, and s64 for f64. A feature's value becomes a *key*, a word of the same order. Every
node asks whether the key of one *column* is below its threshold. A column is a feature together with the key that NaN
gets, which is below or above all others. Column 0 has the highest word in every row, so it is never below anything.

    header   the numbers of trees and of columns, and about how many nodes a row visits
    trees    a record for each
    crowns   for each tree, a record for each of its top nodes, and then the exits from those
    pairs    the two children of each node: both thresholds, both columns, and both nexts
             zeros, up to a power of two of words. The last of those is the place of a leaf that no tree has
    margin   more zeros, so that no record or crown that begins before them ends outside the table

A node's *place* is that of its threshold. A row goes on to the node's *next* place, or to the one after that if it is
below the threshold. A leaf has column 0, its own place as the next, and its *result* for a threshold: the bits of its
weight, or else the offset of its row in a separate array of weights.

A crown lets a vector of rows pass the top of a tree together. The exits are in order, and a node rules out those under
its first child if the key is below. A row leaves by the first exit that no node rules out.
"""

from enum import IntEnum


class HeaderWord(IntEnum):
    TREES = 0
    COLUMNS = 1
    VISITS = 2


class TreeWord(IntEnum):
    ROOT = 0  # its place
    TARGET = 1  # to which the results go, if they are single weights
    CROWN = 2  # its offset in the table
    CROWN_NODES = 3
    IS_WHOLE = 4  # 1 if the exits are the results of leaves, and 0 if they are places


class CrownWord(IntEnum):
    THRESHOLD = 0
    COLUMN = 1
    RULES_OUT = 2  # a bit for each exit


class NodeWord(IntEnum):
    """Offsets from a node's place."""

    THRESHOLD = 0
    COLUMN = 2
    NEXT = 4


MOST_LEVELS = 20_000
PAIR_WORDS = 2 * len(NodeWord)
EXITS = 32  # of a crown, at most
MARGIN = (len(CrownWord) + 1) * EXITS
FEWEST_COLUMNS = 256  # for which their list has room. That room is a power of two
LEAVES_MARGIN = 16  # weights after the last row, so that a whole vector can be loaded


def missing_keys(bits: int) -> tuple[int, int]:
    """The keys of NaN in a column where it is above all numbers, and in one where it is below them.

    The list of columns has 2 × feature for the first kind, and 2 × feature + 1 for the second.
    """
    return 2 ** (bits - 1) - 2, -(2 ** (bits - 1))
