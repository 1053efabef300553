"""Reading a request's JSON within the limits. FastAPI's own reader has none, and its errors echo the input."""

import asyncio
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request

from kernelgen.config import problems
from kernelgen_client.fetching.protocol import parse_json

from .refusal import Refusal
from .settings import Settings, how_to_raise

M = TypeVar("M", bound=BaseModel)

MAX_DEPTH, MAX_GRAPH_DEPTH = 8, 48  # a graph inside a node takes four levels
MAX_PROBLEMS = 20
BODY_SECONDS = 10
SLOWEST_BYTES_A_SECOND = 100_000  # a body that comes faster earns the time that it takes


async def read(request: Request, settings: Settings) -> bytes:
    """Only a graph may pass `max_body`. A body that does not even hold that word is refused before it is parsed."""
    larger = "max_graph_body" if settings.max_graph_body > settings.max_body else "max_body"
    limit = getattr(settings, larger)
    too_large = int(request.headers.get("content-length", 0)) > limit
    body = bytearray()
    deadline = asyncio.get_running_loop().time() + BODY_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            while not too_large:
                message = await request.receive()
                if message["type"] != "http.request":
                    raise ClientDisconnect
                body += message.get("body", b"")
                timeout.reschedule(deadline + len(body) / SLOWEST_BYTES_A_SECOND)
                too_large = len(body) > limit
                if not (too_large or message.get("more_body")):
                    if len(body) > settings.max_body and b"graph" not in body.replace(b"\0", b"").lower():
                        raise _too_large(settings, "max_body")
                    return bytes(body)
    except (TimeoutError, ClientDisconnect):
        raise Refusal.of(422, "incomplete", "the body did not arrive in time", ["body"]) from None
    raise _too_large(settings, larger)


def _too_large(settings: Settings, limit: str) -> Refusal:
    message = f"the body has more than {int(getattr(settings, limit))} bytes; {how_to_raise(limit)}"
    return Refusal.of(413, "too_large", message, ["body"])


def _is_graph(value: Any) -> bool:
    config = value.get("config") if isinstance(value, dict) else None
    return isinstance(config, dict) and str(config.get("op")).lower() == "graph"


def decode(body: bytes, settings: Settings) -> Any:
    deepest = MAX_DEPTH
    try:
        if _is_graph(value := parse_json(body)):
            deepest = MAX_GRAPH_DEPTH
        elif len(body) > settings.max_body:
            raise _too_large(settings, "max_body")
        if _depth(value) <= deepest:
            return value
    except RecursionError:
        pass
    except ValueError as error:
        raise Refusal.of(422, "json_invalid", f"not valid JSON: {error}", ["body"]) from None
    raise Refusal.of(422, "too_deep", f"the JSON is nested more than {deepest} deep", ["body"])


def validate(model: type[M], value: Any) -> M:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        found = problems(error.errors(include_url=False)[:MAX_PROBLEMS])
        raise Refusal(422, [problem | {"loc": ["body", *problem["loc"]]} for problem in found]) from None


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, str):
        value.encode()  # a lone surrogate raises a ValueError here, instead of in some later encoder
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0
