"""Reading a request's JSON within the limits. FastAPI's own reader has none, and its errors echo the input."""

import asyncio
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request

from kernelgen.config import problems
from kernelgen_client.fetching.protocol import parse_json

from .refusal import Refusal
from .settings import Settings

M = TypeVar("M", bound=BaseModel)

MAX_DEPTH, MAX_GRAPH_DEPTH = 8, 48  # a graph inside a node takes four levels
MAX_PROBLEMS = 20
BODY_SECONDS = 10


async def read(request: Request, settings: Settings) -> bytes:
    """Only a graph may pass `max_body`. A body that does not even hold that word is refused before it is parsed."""
    limit = max(settings.max_body, settings.max_graph_body)
    too_large = int(request.headers.get("content-length", 0)) > limit
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while not too_large:
                message = await request.receive()
                if message["type"] != "http.request":
                    raise ClientDisconnect
                body += message.get("body", b"")
                too_large = len(body) > limit
                if not (too_large or message.get("more_body")):
                    if len(body) > settings.max_body and b"graph" not in body.replace(b"\0", b"").lower():
                        raise _too_large(settings.max_body)
                    return bytes(body)
    except (TimeoutError, ClientDisconnect):
        raise Refusal.of(422, "incomplete", f"the body did not arrive within {BODY_SECONDS} s", ["body"]) from None
    raise _too_large(limit)


def _too_large(limit: int) -> Refusal:
    return Refusal.of(413, "too_large", f"the body has more than {limit} bytes", ["body"])


def _is_graph(value: Any) -> bool:
    config = value.get("config") if isinstance(value, dict) else None
    return isinstance(config, dict) and str(config.get("op")).lower() == "graph"


def decode(body: bytes, settings: Settings) -> Any:
    deepest = MAX_DEPTH
    try:
        if _is_graph(value := parse_json(body)):
            deepest = MAX_GRAPH_DEPTH
        elif len(body) > settings.max_body:
            raise _too_large(settings.max_body)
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
