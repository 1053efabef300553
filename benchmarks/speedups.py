"""The comparisons in a record, each reduced to kernelgen against the fastest peer that was right."""

from typing import NamedTuple

from benchmarks.record import OURS, WRONG, Record, Row
from benchmarks.suites import SUITES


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
    """The suite's rows by thread count."""
    return {n: record[f"{suite}-{n}"]["rows"] for n in SUITES[suite].threads if f"{suite}-{n}" in record}


def speedups(rows: list[Row]) -> list[float]:
    return [found.speedup for row in rows if (found := outcome(row))]


def threads_text(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"
