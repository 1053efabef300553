"""The frontier's figures, with each level held to the fastest peer that is as accurate as the level promises."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from benchmarks.record import Row

PROMISES = {"highest": 1e-3, "high": 1e-3, "medium": 2e-2, "low": 1e-1}  # of a whole model's error
WITH_S8 = 'weights="s8"'
OUR_POINTS = (*PROMISES, WITH_S8)
ACCEPTED_IN_INT8 = 0.3  # people use such files, so they compete with "low" although they are further off


class Point(NamedTuple):
    ms: float
    error: float


def by_case(rows: Iterable[Row]) -> dict[str, dict[str, Point]]:
    cases: dict[str, dict[str, Point]] = defaultdict(dict)
    for row in rows:
        cases[row["case"]][row["who"]] = Point(row["ms"], row["error"])
    return cases


def speedup(points: Mapping[str, Point], level: str) -> float | None:
    """None if no peer is accurate enough, or the level was not measured."""
    allowed = ACCEPTED_IN_INT8 if level == "low" else PROMISES[level]
    theirs = [point.ms for who, point in points.items() if who not in OUR_POINTS and point.error <= allowed]
    return min(theirs) / points[level].ms if theirs and level in points else None


def misses_promise(points: Mapping[str, Point], level: str) -> bool:
    return level in points and points[level].error > PROMISES[level]
