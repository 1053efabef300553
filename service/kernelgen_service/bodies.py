"""Reading a request's JSON within the limits. FastAPI's own reader has none, and its errors echo the input."""

import asyncio
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request

from kernelgen.config import problems
from kernelgen_client.fetching.protocol import parse_json

from .refusal import Refusal

M = TypeVar("M", bound=BaseModel)

MAX_DEPTH = 8
MAX_PROBLEMS = 20
BODY_SECONDS = 10


async def read(request: Request, limit: int) -> bytes:
    too_large = int(request.headers.get("content-length", 0)) > limit
    body = b""
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while not too_large:
                message = await request.receive()
                if message["type"] != "http.request":
                    raise ClientDisconnect
                body += bytes(message.get("body", b""))
                too_large = len(body) > limit
                if not (too_large or message.get("more_body")):
                    return body
    except (TimeoutError, ClientDisconnect):
        raise Refusal.of(422, "incomplete", f"the body did not arrive within {BODY_SECONDS} s", ["body"]) from None
    raise Refusal.of(413, "too_large", f"the body has more than {limit} bytes", ["body"])


def decode(body: bytes) -> Any:
    try:
        value = parse_json(body)
        if _depth(value) <= MAX_DEPTH:
            return value
    except RecursionError:
        pass
    except ValueError as error:
        raise Refusal.of(422, "json_invalid", f"not valid JSON: {error}", ["body"]) from None
    raise Refusal.of(422, "too_deep", f"the JSON is nested more than {MAX_DEPTH} deep", ["body"])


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
