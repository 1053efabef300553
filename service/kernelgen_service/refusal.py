"""The exception behind every error response."""

from collections.abc import Sequence
from typing import Any

TEMPORARY = (429, 503)  # the statuses that are answered with Retry-After


class Refusal(Exception):
    def __init__(self, status: int, detail: list[dict[str, Any]]) -> None:
        super().__init__("; ".join(problem["msg"] for problem in detail))
        self.status = status
        self.detail = detail

    @classmethod
    def of(cls, status: int, kind: str, message: str, loc: Sequence[str | int] = ()) -> "Refusal":
        return cls(status, [{"loc": list(loc), "msg": message, "type": kind}])
