"""What the OpenAPI schema needs beyond what FastAPI infers, as the routes read their bodies themselves."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from . import models
from .refusal import TEMPORARY

_REFERENCE = "#/components/schemas/{model}"
_BODIES = (models.KernelRequest, models.CandidatesRequest, models.TuningReport)
_MEANINGS = {
    401: "The token is missing or wrong, or lacks write access.",
    404: "No such kernel. It may have been evicted; a new POST rebuilds it.",
    413: "The body is too large.",
    422: "The request is invalid, or cannot be built.",
    429: "Too many builds are waiting.",
    503: "A build was killed or crashed, or the service cannot do this now.",
}

Responses = dict[int | str, dict[str, Any]]


def header(description: str, kind: str = "string") -> dict[str, Any]:
    return {"description": description, "schema": {"type": kind}}


def content(media_type: str) -> dict[str, Any]:
    binary = {} if media_type.startswith("text/") else {"format": "binary"}
    return {media_type: {"schema": {"type": "string", **binary}}}


def refusals(*statuses: int) -> Responses:
    json = {"application/json": {"schema": {"$ref": _REFERENCE.format(model="ErrorBody")}}}
    responses: Responses = {}
    for status in statuses:
        responses[status] = {"description": _MEANINGS[status], "content": json}
        if status in TEMPORARY:
            responses[status]["headers"] = {"Retry-After": header("Seconds to wait.", "integer")}
    return responses


def operation(body: type[BaseModel] | None = None) -> dict[str, Any]:
    """The OpenAPI fields of a route that takes a token and, if `body` is given, JSON."""
    extra: dict[str, Any] = {"security": [{"bearer": []}, {}]}
    if body:
        schema = {"$ref": _REFERENCE.format(model=body.__name__)}
        extra["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    return extra


def complete(app: FastAPI) -> None:
    """Add the request bodies, the error body and the security scheme to the app's schema."""
    inferred = app.openapi

    def openapi() -> dict[str, Any]:
        if app.openapi_schema is None:
            components = inferred()["components"]
            described = [(model, "validation") for model in (*_BODIES, models.ErrorBody)]
            components["schemas"] |= models_json_schema(described, ref_template=_REFERENCE)[1]["$defs"]  # type: ignore[arg-type]
            components["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        return inferred()

    app.openapi = openapi  # type: ignore[method-assign]
