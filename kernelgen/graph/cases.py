"""Conditions that decide a rank, such as whether a `Squeeze` with no axes meets a size of 1.

A program has fixed ranks, so it is built for one outcome of each condition, and checks that outcome. When the check
fails, the caller asks for another program, with the other outcome among its config's `cases`.
"""

import hashlib
from collections.abc import Mapping

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.checks import Check
from kernelgen.ir.tensors import GraphBuilder


class Cases:
    def __init__(self, builder: GraphBuilder, required: Mapping[str, bool], reversed_guesses: frozenset[str]) -> None:
        """`required` has the config's outcomes. Any other condition is guessed."""
        self.builder = builder
        self.guessed: list[str] = []  # the names of those conditions
        self._required = required
        self._reversed = reversed_guesses

    def decide(self, condition: Size, guess: bool, *message: str | Size) -> bool:
        """Whether the program takes the condition, which is 0 or 1, to hold. The message says what depends on it."""
        builder = self.builder
        condition = builder.joined(condition)
        if isinstance(condition, int):
            return bool(condition)
        fits = {True: condition - 1, False: -condition}  # each is negative for the other outcome
        for outcome, size in fits.items():
            if builder.is_natural(size):
                return outcome
        name = hashlib.blake2s(repr(condition.key).encode(), digest_size=6).hexdigest()
        outcome = self._required.get(name, not guess if name in self._reversed else guess)
        check = builder.require_natural(fits[outcome], *message, ", and this code was built for another rank")
        if check and name not in self._required:
            self.guessed.append(name)
            check.other_case = name, not outcome
        if "read" in algebra.kinds(condition):
            builder.rank_follows_data = True
        return outcome

    def check_only_if(self, taken: Size, guess: Check) -> None:
        """Repeats a body's check of a guess outside it, for the calls in which `taken` is 1."""
        if check := self.builder.require_natural(guess.size * taken, *guess.message):
            check.other_case = guess.other_case
