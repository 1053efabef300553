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

MAX_DEPTH = 8
MAX_GRAPH_DEPTH = 48  # a graph inside a node takes four levels
MAX_PROBLEMS = 20
BODY_SECONDS = 10
SLOWEST_BYTES_A_SECOND = 100_000  # the deadline moves a second for each this many bytes received


async def read(request: Request, settings: Settings) -> bytes:
    """Only a graph may exceed `max_body`, so a larger body without the word "graph" is refused unparsed."""
    larger = "max_graph_body" if settings.max_graph_body > settings.max_body else "max_body"
    limit = getattr(settings, larger)
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(settings, larger)
    body = bytearray()
    deadline = asyncio.get_running_loop().time() + BODY_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            while True:
                message = await request.receive()
                if message["type"] != "http.request":
                    raise ClientDisconnect
                body += message.get("body", b"")
                if len(body) > limit:
                    raise _too_large(settings, larger)
                if not message.get("more_body"):
                    break
                timeout.reschedule(deadline + len(body) / SLOWEST_BYTES_A_SECOND)
    except (TimeoutError, ClientDisconnect):
        raise Refusal.of(422, "incomplete", "the body did not arrive in time", ["body"]) from None
    if len(body) > settings.max_body and b"graph" not in body.replace(b"\0", b"").lower():  # UTF-16 has zero bytes
        raise _too_large(settings, "max_body")
    return bytes(body)


def _too_large(settings: Settings, limit: str) -> Refusal:
    message = f"the body has more than {int(getattr(settings, limit))} bytes; {how_to_raise(limit)}"
    return Refusal.of(413, "too_large", message, ["body"])


def _is_graph(value: Any) -> bool:
    config = value.get("config") if isinstance(value, dict) else None
    return isinstance(config, dict) and str(config.get("op")).lower() == "graph"


def decode(body: bytes, settings: Settings) -> Any:
    deepest = MAX_DEPTH
    try:
        value = parse_json(body)
        if _is_graph(value):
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
    if isinstance(value, list):
        return 1 + max(map(_depth, value), default=0)
    return 0
