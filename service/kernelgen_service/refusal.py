"""The exception behind every error response."""

import contextlib
import json
import logging
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from starlette.responses import Response

from kernelgen.config.errors import Unsupported

from .logs import event

TEMPORARY = (429, 503)  # the statuses that are answered with Retry-After


class Refusal(Exception):
    def __init__(self, status: int, detail: list[dict[str, Any]]) -> None:
        super().__init__("; ".join(problem["msg"] for problem in detail))
        self.status = status
        self.detail = detail

    @classmethod
    def of(cls, status: int, kind: str, message: str, loc: Sequence[str | int] = ()) -> "Refusal":
        return cls(status, [{"loc": list(loc), "msg": message, "type": kind}])

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        headers = dict(headers or {})
        if self.status in TEMPORARY:
            headers["Retry-After"] = "1"
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return Response(json.dumps({"detail": self.detail}), self.status, headers, "application/json")


@contextlib.contextmanager
def compiler_faults() -> Iterator[None]:
    """Schedules are chosen in this process. A failure there is reported as one in a worker is."""
    try:
        yield
    except Unsupported as error:
        raise Refusal.of(422, "unsupported", error.msg, ["body", *error.loc]) from None
    except Exception as error:
        event(logging.ERROR, "compiler failed", trace=traceback.format_exc())
        raise Refusal.of(422, "build_failed", f"the compiler failed: {type(error).__name__}: {error}") from None
