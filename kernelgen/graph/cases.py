"""Conditions that decide a rank, such as whether a `Squeeze` with no axes meets a size of 1.

A program has fixed ranks, so it is built for one outcome of each condition, and checks that outcome. When the check
fails, the caller asks for another program, with the other outcome among its config's `cases`.
"""

import dataclasses
import hashlib
from collections.abc import Mapping

from kernelgen.graph.tensors import Check, Graph
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size


class Cases:
    def __init__(
        self, graph: Graph, required: Mapping[str, bool], reversed_guesses: frozenset[str], guessed: list[str]
    ) -> None:
        """`required` has the config's outcomes. Any other condition is guessed, and its name added to `guessed`."""
        self.graph, self._required, self._reversed, self._guessed = graph, required, reversed_guesses, guessed

    def decide(self, condition: Size, guess: bool, *message: str | Size) -> bool:
        """Whether the program takes the condition, which is 0 or 1, to hold. The message says what depends on it."""
        if isinstance(condition, int):
            return bool(condition)
        graph, fits = self.graph, {True: condition - 1, False: -condition}  # each is negative for the other outcome
        for outcome, size in fits.items():
            if graph.is_natural(size):
                return outcome
        name = hashlib.blake2s(repr(condition.key).encode(), digest_size=6).hexdigest()
        outcome = self._required.get(name, guess != (name in self._reversed))
        graph.require_natural(fits[outcome], *message, ", and this code was built for another rank")
        if name not in self._required:
            self._guessed.append(name)
            self._offer(fits[outcome], (name, not outcome))
        graph.rank_follows_data |= "read" in algebra.kinds(condition)
        return outcome

    def check_only_if(self, taken: Size, guess: Check) -> None:
        """Repeats a body's check of a guess outside it, for the calls in which `taken` is 1."""
        self.graph.require_natural(guess.size * taken, *guess.message)
        self._offer(guess.size * taken, guess.other_case)

    def _offer(self, size: Size, other_case: tuple[str, bool] | None) -> None:
        checks = self.graph.scope.checks
        if (size, False) in checks:
            checks[size, False] = dataclasses.replace(checks[size, False], other_case=other_case)
