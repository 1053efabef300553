"""The time that a search may take, shown as a progress bar."""

import time
from collections.abc import Callable
from typing import Self

from tqdm import tqdm


class TimeBudget:
    """A context manager whose clock starts when it is made."""

    def __init__(self, seconds: float, progress: bool) -> None:
        self.seconds = seconds
        self._start = time.monotonic()
        bar_format = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
        self._bar = tqdm(total=seconds, bar_format=bar_format, disable=not progress, leave=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, activity: str) -> None:
        self._bar.set_description_str(activity, refresh=False)

    def spent(self) -> float:
        """Return the seconds spent so far, and move the bar there."""
        spent = time.monotonic() - self._start
        self._bar.update(min(spent, self.seconds) - self._bar.n)
        return spent

    def left(self) -> float:
        return self.seconds - self.spent()

    def allow(self, seconds: float) -> Callable[[], bool]:
        """Return a `has_time` for `take_turns`, which is true for this long from now."""
        end = self.spent() + seconds
        return lambda: self.spent() < end
