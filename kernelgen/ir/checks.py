"""Relations between sizes. What an operator needs and cannot prove becomes a check, which each call evaluates."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Size
from kernelgen.ir.errors import Refused
from kernelgen_client.contract.frames import SPARABLE_OUTPUTS

CALLS = Atom("read", (), (0, 2**60), 0, "calls", -1)  # the number of calls so far
ENTROPY = Atom("read", (), (0, 2**60), 0, "entropy", -1)  # a random number that each call draws
UNWANTED = Atom(
    "read", (), (0, 2**SPARABLE_OUTPUTS), 0, "unwanted", -1
)  # a bit for each output that the call does not need


def is_wanted(output: int) -> Size:
    """0 if the call does not need the output of that index, and else 1."""
    return 1 - UNWANTED.size // 2**output % 2 if output < SPARABLE_OUTPUTS else 1


@dataclass(eq=False)
class Check:
    """A size that must be zero, or else must not be negative."""

    size: Size
    must_be_zero: bool
    message: tuple[str | Size, ...]  # text, and sizes whose values go between
    node: int
    waits: bool = False  # it makes sense only if the steps before it pass, so it cannot be evaluated ahead of them
    other_case: tuple[str, bool] | None = None  # for a call that fails it: see `graph/cases.py`

    @property
    def key(self) -> Hashable:
        return Check, self.size, self.must_be_zero

    @property
    def always_holds(self) -> bool:
        low, high = algebra.bounds(self.size)
        return low == high == 0 if self.must_be_zero else algebra.at_least(self.size, 0)


class SizeChecker:
    """The part of a graph's builder that knows what has been proved or checked so far."""

    def __init__(self) -> None:
        self.node = -1  # the config's node that is being translated
        self.place = ""  # the node inside that one's bodies, as the start of a message
        self.counters: list[Size] = [CALLS.size]  # and those of the loops around the node
        self.counted_masks: dict[str, Size] = {}  # for an input whose ones attention only counts, its new columns
        self.rank_follows_data = False  # what is made from now on takes a condition on data for granted
        self.statements: list[Any] = []  # the tensors and checks of the current graph, in order
        self.made: dict[Hashable, Any] = {}  # those of the current graph and the graphs around it, by their keys
        self.natural: dict[Size, None] = {}  # the sizes that are known not to be negative
        self.namesakes: Mapping[Atom, Sequence[Atom]] = {}  # for an input's size, all that have its declared name
        self.peers: Mapping[Atom, Sequence[Atom]] = {}  # for a size of tokens or masks, that axis of all such inputs
        self.joins: dict[Atom, Size] = {}  # for a namesake that has met another, the one that stands for all
        self._joined: dict[Size, Size] = {}

    @property
    def is_in_loop(self) -> bool:
        return len(self.counters) > 1

    @contextmanager
    def scope(self, statements: list[Any]) -> Iterator[None]:
        """Adds to these statements. What is made or learnt meanwhile is forgotten afterwards."""
        outer = self.statements
        lengths = [(table, len(table)) for table in (self.made, self.natural)]
        self.statements = statements
        try:
            yield
        finally:
            self.statements = outer
            for table, length in lengths:
                while len(table) > length:
                    table.popitem()

    @contextmanager
    def counting(self, counter: Size) -> Iterator[None]:
        """Meanwhile, the body of a loop with this counter is made."""
        self.counters.append(counter)
        try:
            yield
        finally:
            self.counters.pop()

    def is_natural(self, size: Size) -> bool:
        size = self.joined(size)
        return size in self.natural or algebra.at_least(size, 0)

    def add_check(self, check: Check) -> Check:
        """Gives the check that is in force, which is an earlier one if that says the same."""
        if check.key not in self.made:
            self.made[check.key] = check
            self.statements.append(check)
            if not check.must_be_zero and not isinstance(check.size, int):
                self.natural[check.size] = None
        found: Check = self.made[check.key]
        return found

    def _require(
        self, size: Size, must_be_zero: bool, message: Sequence[str | Size], may_fail: bool = False
    ) -> Check | None:
        size = self.joined(size)
        low, high = algebra.bounds(size)
        if low == high == 0 or (not must_be_zero and self.is_natural(size)):
            return None
        if not may_fail and (high < 0 or (must_be_zero and low > 0)):
            raise Refused("".join(map(str, message)))
        placed = (self.place, *message) if self.place else tuple(message)
        return self.add_check(Check(size, must_be_zero, placed, self.node, self.rank_follows_data))

    def require_natural(self, size: Size, *message: str | Size) -> Check | None:
        """Requires that the size is not negative. Gives the check, or None if none is needed."""
        return self._require(size, False, message)

    def require_valid(self, size: Size, *message: str | Size) -> None:
        """As `require_natural`, for a value on which no shape depends.

        A loop may take no turn, so in its body even a sure failure is left to the call.
        """
        self._require(size, False, message, may_fail=self.is_in_loop)

    def require_equal(self, a: Size, b: Size, *message: str | Size) -> None:
        self._meet(a, b)
        self._require(a - b, True, [*message, ": ", a, " is not ", b])

    def broadcast(self, a: Size, b: Size) -> Size:
        """The size of a result whose operands have these sizes. Either may turn out to be 1."""
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        self._meet(a, b)
        a, b = self.joined(a), self.joined(b)
        if a == b:
            return a
        message = ["the sizes ", a, " and ", b, " do not broadcast"]
        for one, other in ((a, b), (b, a)):
            if _is_capped(one, other):
                self._require(a - b, True, message)
                return other
        if not set(algebra.broadcast_members(a)) >= set(algebra.broadcast_members(b)):
            self._require(algebra.differs(a, b) * algebra.differs(a, 1) * algebra.differs(b, 1), True, message)
        never_one = [size for size in (a, b) if algebra.differs(size, 1) == 1]
        if never_one:
            return next((size for size in (a, b) if isinstance(size, int)), never_one[0])
        return algebra.broadcast(a, b)

    def joined(self, size: Size) -> Size:
        """The same size, written with one unknown for each name whose sizes have met."""
        if isinstance(size, int) or not self.joins:
            return size
        if size not in self._joined:
            self._joined[size] = algebra.substitute(size, self.joins)
        return self._joined[size]

    def meet_if_alike(self, a: Size, b: Size) -> None:
        """Two sizes count as compared if they would be equal with all namesakes and peers joined."""
        if a != b and self._are_alike(a, b):
            self._meet(a, b)

    def _are_alike(self, a: Size, b: Size) -> bool:
        firsts = {atom: others[0].size for atom, others in (*self.namesakes.items(), *self.peers.items())}
        return algebra.substitute(a, firsts) == algebra.substitute(b, firsts)

    def _meet(self, a: Size, b: Size) -> None:
        """Once two namesakes are compared, all of that name are equal. Of peers, only those two are."""
        if a == b or not (self.namesakes or self.peers):
            return
        left, right = (set(algebra.unknowns(self.joined(size))) for size in (a, b))
        for one, other in itertools.product(sorted(left), sorted(right)):
            if one == other or {one, other} <= left & right:
                continue
            if other in self.namesakes.get(one, ()):
                self._join(self.namesakes[one])
            elif other in self.peers.get(one, ()) and self._are_alike(a, b):
                self._join([atom for atom in self.peers[one] if atom in (one, other)])

    def _join(self, atoms: Sequence[Atom]) -> None:
        """The first stands for them all, and for any that are joined with one of them."""
        first, *others = dict.fromkeys(self.joined(atom.size) for atom in atoms)
        joined = [atom for atom in (*atoms, *self.joins) if self.joined(atom.size) in others]
        self.joins |= dict.fromkeys([*joined, *filter(None, map(algebra.as_atom, others))], first)
        self._joined.clear()


def _is_capped(size: Size, length: Size) -> bool:
    """True if the size is min(length, limit) for a limit over 1, as in the first rows of a table of positions.

    Such a size is 1 only if the length is.
    """
    atom = algebra.as_atom(size)
    if not atom or atom.op != "min":
        return False
    return any(x == length and algebra.at_least(limit, 2) for x, limit in itertools.permutations(atom.operands))
