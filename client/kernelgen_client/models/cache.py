"""A stream's KV caches, which the model appends to where they lie, and how forks share them.

A fork copies a few tokens at most. It shares a long past through a snapshot, or it takes over the pages of a dropped
fork that has nearly the same tokens, as beams do at each step.
"""

import bisect
import itertools
import os
import threading
from collections.abc import Sequence
from contextlib import suppress

from kernelgen_client.calling.arguments import Array
from kernelgen_client.models.pages import CacheForm, CacheLayout, CachePages, Snapshot

FEW_TOKENS = 64  # copying so many costs less than sharing their pages
_MOST_SPARES = 32
_TRIMMED_EVERY = 256  # tokens
_calls = itertools.count()


class _Family:
    """The stores that are forks of each other. Their finalisers may run at any time, so they take no lock."""

    def __init__(self) -> None:
        self.living: dict[int, list[int]] = {}  # the marks of each store, by its id
        self._spares: dict[int, CachePages] = {}  # whoever pops one owns it
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may copy one that is held

    def lock(self) -> threading.Lock:
        """For changing a snapshot."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def take_spare(self, marks: list[int]) -> CachePages | None:
        """The pages that lack the fewest of these tokens, if they lack few."""
        spares = self._spares.copy()
        common = {key: _common_length(pages.marks, marks) for key, pages in spares.items()}
        best = max(common, key=common.__getitem__, default=None)
        if best is None or len(marks) - common[best] > FEW_TOKENS:
            return None
        return self._spares.pop(best, None)

    def offer_spare(self, pages: CachePages) -> None:
        if len(self._spares) < _MOST_SPARES:
            self._spares[id(pages)] = pages
        self.prune()

    def prune(self) -> None:
        """Frees the spare pages of which no living store has nearly all the tokens."""
        living = list(self.living.values())
        for key, pages in self._spares.copy().items():
            length = len(pages.marks) - FEW_TOKENS
            if length > 0 and not any(_agree(pages.marks, marks, length - 1) for marks in living):
                self._spares.pop(key, None)


def _agree(first: list[int], second: list[int], token: int) -> bool:
    return first[token : token + 1] == second[token : token + 1]


def _common_length(first: list[int], second: list[int]) -> int:
    tokens = range(min(len(first), len(second)))
    return bisect.bisect(tokens, False, key=lambda token: not _agree(first, second, token))


class KVStore:
    """All of one stream's caches. `lengths` has the number of tokens in each."""

    def __init__(self, pages: CachePages, lengths: Sequence[int], family: _Family) -> None:
        self.lengths = lengths
        self._adopt(pages, family)

    def _adopt(self, pages: CachePages, family: _Family) -> None:
        self.pages = pages
        self._family = family
        family.living[id(self)] = pages.marks

    def __del__(self) -> None:
        del self._family.living[id(self)]
        self._family.offer_spare(self.pages)

    @classmethod
    def holding(cls, pasts: Sequence[Array], axes: Sequence[int], tokens: int = 0) -> "KVStore":
        """A copy of these arrays, with room for at least so many tokens along those axes."""
        forms = [CacheForm(x.shape[:axis], x.shape[axis + 1 :], x.dtype) for x, axis in zip(pasts, axes, strict=True)]
        lengths = [x.shape[axis] for x, axis in zip(pasts, axes, strict=True)]
        pages = CachePages(CacheLayout(forms, max(tokens, *lengths)))
        for number, past in enumerate(pasts):
            if past.size:
                pages.tokens(number, lengths[number])[...] = past
        pages.marks += [next(_calls)] * max(lengths)
        return cls(pages, lengths, _Family())

    def copy_of(self, number: int, length: int) -> Array:
        return self.pages.tokens(number, length).copy()

    def with_room(self, tokens: int) -> "KVStore":
        """This store, or a larger copy in the rare case that its address space is too small."""
        layout = self.pages.layout
        if tokens <= layout.capacity:
            return self
        pasts = [self.pages.tokens(number, length) for number, length in enumerate(self.lengths)]
        return self.holding(pasts, [len(form.outer) for form in layout.forms], tokens)

    def advance(self, lengths: Sequence[int], first_written: int) -> None:
        """Notes a call that has succeeded."""
        pages = self.pages
        before = len(pages.marks)
        after = max(lengths)
        pages.forget(min(first_written, after))
        pages.marks += [next(_calls)] * (after - len(pages.marks))
        self.lengths = lengths
        if after // _TRIMMED_EVERY > before // _TRIMMED_EVERY and pages.snapshot:
            with self._family.lock():
                pages.snapshot.trim(after)

    def truncate(self, length: int) -> None:
        before = len(self.pages.marks)
        self.pages.forget(length)
        self.lengths = [min(each, length) for each in self.lengths]
        if before - length > FEW_TOKENS:
            self.pages.discard(length, self.pages.layout.capacity)
            self._family.prune()

    def fork(self) -> "KVStore":
        with self._family.lock():
            pages = self._family.take_spare(self.pages.marks)
            if not pages:
                with suppress(OSError):  # with no descriptor or memory to spare for a snapshot, the fork is a copy
                    self._share()
                pages = CachePages(self.pages.layout, self.pages.snapshot)
                pages.shared = self.pages.shared
                pages.marks += self.pages.marks[: pages.shared]
            pages.follow(self.pages, _common_length(pages.marks, self.pages.marks))
        return KVStore(pages, self.lengths, self._family)

    def _share(self) -> None:
        """Moves its own tokens into a snapshot, unless they are few or that would copy more than it shares."""
        pages = self.pages
        length = len(pages.marks)
        own = length - pages.shared
        if own <= FEW_TOKENS:
            return
        if pages.snapshot and pages.snapshot.is_ours and pages.snapshot.length == pages.shared:
            pages.snapshot.extend(pages, length)
            pages.discard(pages.shared, length)
            pages.shared = length
        elif own > pages.shared:
            snapshot = Snapshot(pages.layout)
            snapshot.extend(pages, length)
            mapped = CachePages(pages.layout, snapshot)
            mapped.shared = length
            mapped.marks += pages.marks
            self._adopt(mapped, self._family)
