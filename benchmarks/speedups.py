"""The comparisons in a record, each reduced to kernelgen against the fastest peer that was right."""

from typing import NamedTuple

from benchmarks.parts import PARTS, select
from benchmarks.record import OURS, WRONG, Record, Row


class Outcome(NamedTuple):
    case: str
    ours: float
    peer: str
    theirs: float

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours


def outcome(row: Row) -> Outcome | None:
    times = {name: time for name, time in row.items() if name not in ("case", OURS) and time != WRONG}
    if not times:
        return None
    peer = min(times, key=times.__getitem__)
    return Outcome(row["case"], row[OURS], peer, times[peer])


def measured(record: Record, suite: str) -> dict[int, list[Row]]:
    """Return the rows of a suite, or of the models, by thread count."""
    return {n: record[part]["rows"] for part in select(suite) if part in record and (n := PARTS[part].threads)}


def speedups(rows: list[Row]) -> list[float]:
    return [found.speedup for row in rows if (found := outcome(row))]


def threads_text(threads: int) -> str:
    return f"{threads} thread{'s' if threads > 1 else ''}"
