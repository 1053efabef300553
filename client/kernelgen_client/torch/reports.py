"""What was replaced in a model, and why the rest was left."""

import threading
from collections import Counter
from typing import NamedTuple


class Entry(NamedTuple):
    layer: str  # its name in the model
    op: str
    fused: tuple[str, ...] = ()
    reason: str | None = None  # why it was left to PyTorch


class Report:
    """It grows if later calls take other paths through the model."""

    def __init__(self) -> None:
        self._entries: Counter[Entry] = Counter()
        self._lock = threading.Lock()

    def add(self, *entries: Entry) -> None:
        """Those of one path through the model; what another path has already reported does not count again."""
        counts = Counter(entries)
        if any(self._entries[entry] < count for entry, count in counts.items()):
            with self._lock:
                self._entries = self._entries | counts

    @property
    def replaced(self) -> list[Entry]:
        return [entry for entry in self._entries.elements() if entry.reason is None]

    @property
    def left(self) -> list[Entry]:
        return [entry for entry in self._entries.elements() if entry.reason is not None]

    def __str__(self) -> str:
        lines = [f"Replaced by kernels: {len(self.replaced)}"]
        lines += [f"  {entry.layer or '(model)'}: {' + '.join((entry.op, *entry.fused))}" for entry in self.replaced]
        lines.append(f"Left to PyTorch: {len(self.left)}")
        counts = Counter((entry.op, entry.reason) for entry in self.left)
        first = {(entry.op, entry.reason): entry.layer or "(model)" for entry in reversed(self.left)}
        for (op, reason), count in counts.items():
            lines.append(f"  {op} in {first[op, reason]}{f' and {count - 1} more' * (count > 1)}: {reason}")
        return "\n".join(lines)
