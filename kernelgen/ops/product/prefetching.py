"""Prefetching weights from the innermost loop: several tiles share out the next block, or a lone one reads ahead."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from kernelgen.lang import CACHE_LINE, Bool, Int, View, ceil_div, maximum, minimum, prefetch, round_up, select
from kernelgen.ops.product.rows import Share
from kernelgen.ops.product.weights import Prefetcher

STREAM_BYTES = 4096  # how far ahead a lone tile prefetches, shared among up to four panels


def share_out(streams: View, count: int, step_bytes: int, steps: Int, share: Share, sharers: int) -> Prefetcher:
    """Prefetches one tile's part of `count` streams of `steps` × `step_bytes` into L2. About `sharers` tiles do."""
    each = ceil_div(count * ceil_div(step_bytes, CACHE_LINE), sharers)  # the cursors of one tile
    stride = minimum(ceil_div(step_bytes, maximum(share.count * each // count, 1)), CACHE_LINE)
    places = [share.index * each + index for index in range(each)]  # the cursors of all tiles take the streams in turns
    cursors = [streams.at(place % count, place // count * steps * stride).pointer for place in places]

    def fetch(step: Int) -> None:
        for cursor in cursors:
            prefetch(cursor + step * stride, 2)

    return fetch


def share_out_lines(streams: View, count: int, step_bytes: int, steps: Int, share: Share) -> Prefetcher:
    """Like `share_out`, for steps of many cache lines, which have time for a loop."""
    part = round_up(ceil_div(step_bytes, share.count), CACHE_LINE)

    def fetch(step: Int) -> None:
        first = (share.index * steps + step) * part
        for offset in streams.pointer.f.loop(first, first + part, CACHE_LINE):
            for stream in range(count):
                prefetch(streams.at(stream, offset).pointer, 2)

    return fetch


@dataclass(frozen=True)
class ByCompany:
    """The prefetchers of a tile that learns only at run time whether others read its weights."""

    has_company: Bool
    together: Prefetcher
    alone: Prefetcher | None


@dataclass(frozen=True)
class ReadAhead:
    """The prefetcher of a tile that alone reads its weights. Near their end, it turns to those of the next tile."""

    streams: View  # by panel and byte
    count: int  # of panels
    size: Int  # the bytes that the tile reads of each
    following: Int  # the bytes from this tile's weights to the next one's
    step_bytes: int

    @property
    def _reach(self) -> int:
        return STREAM_BYTES // (self.count if self.count <= 2 else 4)

    @property
    def _distance(self) -> Int:
        return minimum(self._reach, self.size)

    @property
    def _turn(self) -> Int:
        """The first step that prefetches for the next tile."""
        return ceil_div(self.size - self._distance, self.step_bytes)

    def __call__(self, step: Int) -> None:
        self._fetch(step < self._turn, step)

    def _fetch(self, is_own: Bool, step: Int) -> None:
        ahead = self._distance + select(is_own, 0, self.following - self.size)
        streams = self.streams.at(0, ahead).at(0, step * self.step_bytes)
        for panel in range(self.count):
            for line in range(0, self.step_bytes, CACHE_LINE):
                prefetch(streams.at(panel, line).pointer, 1)

    def split(self, first: Int, steps: Int) -> Iterator[tuple[Int, Int, Prefetcher]]:
        """Cuts the `steps` from step `first` on at the turn, so that the innermost loop need not test for it.

        Yields each part's range within those steps, and its prefetcher.
        """
        if isinstance(steps, int) and steps > 0 and self._reach % (steps * self.step_bytes) == 0:
            # The turn lies between two such runs.
            yield 0, steps, partial(self._fetch, first < self._turn)
            return
        turn = minimum(maximum(self._turn - first, 0), steps)
        for part in self.streams.pointer.f.loop(2):
            is_own = part < 1
            yield select(is_own, 0, turn), select(is_own, turn, steps), partial(self._fetch, is_own)
