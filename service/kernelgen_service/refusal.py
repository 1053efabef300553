"""The one way in which the service says no."""

from collections.abc import Sequence
from typing import Any


class Refusal(Exception):
    def __init__(self, status: int, detail: list[dict[str, Any]], retry_after: int | None = None) -> None:
        super().__init__("; ".join(problem["msg"] for problem in detail))
        self.status = status
        self.detail = detail
        self.retry_after = retry_after

    @classmethod
    def of(cls, status: int, kind: str, message: str, loc: Sequence[str | int] = ()) -> "Refusal":
        return cls(status, [{"loc": list(loc), "msg": message, "type": kind}], 1 if status in (429, 503) else None)
