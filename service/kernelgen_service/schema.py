"""What the OpenAPI schema needs beyond what FastAPI infers, as the routes read their bodies themselves."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from . import models

_REFERENCE = "#/components/schemas/{model}"
_BODIES = (models.KernelRequest, models.CandidatesRequest, models.Report)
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
    retry = {"headers": {"Retry-After": header("Seconds to wait.", "integer")}}
    json = {"application/json": {"schema": {"$ref": _REFERENCE.format(model="Refused")}}}
    return {s: {"description": _MEANINGS[s], "content": json, **(retry if s in (429, 503) else {})} for s in statuses}


def operation(body: type[BaseModel] | None = None) -> dict[str, Any]:
    """A route that takes a token and, perhaps, a JSON body."""
    extra: dict[str, Any] = {"security": [{"bearer": []}, {}]}
    if body:
        schema = {"$ref": _REFERENCE.format(model=body.__name__)}
        extra["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    return extra


def complete(app: FastAPI) -> None:
    inferred = app.openapi

    def openapi() -> dict[str, Any]:
        if app.openapi_schema is None:
            components = inferred()["components"]
            described = [(model, "validation") for model in (*_BODIES, models.Refused)]
            components["schemas"] |= models_json_schema(described, ref_template=_REFERENCE)[1]["$defs"]  # type: ignore[arg-type]
            components["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        return inferred()

    app.openapi = openapi  # type: ignore[method-assign]
