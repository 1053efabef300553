"""The requests that a session makes: for code, and for a model's progress. It needs no FastAPI."""

import asyncio
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache, TTLCache
from starlette.requests import Request
from starlette.responses import Response

from kernelgen.building.recipe import Recipe
from kernelgen_client.fetching.artifact import MEDIA_TYPE
from kernelgen_client.fetching.protocol import (
    DIGEST_HEADER,
    MODEL_HEADER,
    SIGNATURE_HEADER,
    model_name,
    serialise,
    sha256,
)
from kernelgen_client.version import VERSION_HEADER, __version__, mismatch

from . import bodies, metrics, models
from .access import Access
from .kernels import Kernels, recipe_of
from .refusal import Refusal
from .settings import Settings

if TYPE_CHECKING:
    from .signing import Signer

_RESOLVED_SECONDS = 5  # how long another replica's tuning report may go unnoticed
_RESOLVED_BYTES = 4 << 20
_WATCHED = 1024  # the latest graphs, whose progress can be asked for


@dataclass
class _Resolved:
    """What was derived from a request's body, cached so that a hit needs no parsing, scheduling or signing."""

    recipe: Recipe
    digest: str
    size: int
    signed_digest: str = ""  # of the artifact that `signature` ties to this request
    signature: str = ""
    manifest: bytes = b""


def as_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _check_version(request: Request, recipe: Recipe) -> None:
    """Refuse a client of another version. A request that names none is a REST user's, unless it is for the runtime.

    The status is 422 because a client of version 0.1 answers any other by running a runtime from its cache.
    """
    version = request.headers.get(VERSION_HEADER)
    is_client = version is not None or recipe.config.op == "runtime"
    if is_client and (reason := mismatch(client=version, service=__version__)):
        raise Refusal.of(422, "version_mismatch", reason)


class Fetches:
    def __init__(self, settings: Settings, kernels: Kernels, signer: "Signer | None") -> None:
        self._settings = settings
        self._kernels = kernels
        self._signer = signer
        self._access = Access(settings)
        self._resolved: TTLCache[bytes, _Resolved] = TTLCache(
            _RESOLVED_BYTES, _RESOLVED_SECONDS, getsizeof=lambda resolved: resolved.size
        )
        self._waiting = LRUCache[str, str](_WATCHED)  # a graph's key by its request's digest

    async def get_or_build_kernel(self, request: Request) -> Response:
        """The manifest or, with `Accept: application/octet-stream`, the artifact itself."""
        self._access.require_read(request)
        body = await bodies.read(request, self._settings)
        resolved = self._resolved.get(body) or await self._resolve(body)
        _check_version(request, resolved.recipe)
        entry, built = await self._kernels.obtain(resolved.recipe)
        headers = {DIGEST_HEADER: entry.digest, "Cache-Control": f"private, max-age={self._settings.max_age}"}
        if self._signer:
            if resolved.signed_digest != entry.digest:
                resolved.signed_digest = entry.digest
                resolved.signature = self._signer.sign(resolved.digest, entry.digest)
            headers[SIGNATURE_HEADER] = resolved.signature
            name = model_name(request.headers.get(MODEL_HEADER, ""))  # an embedded service has no page to show it on
            if name and resolved.recipe.config.op == "graph":
                await self._kernels.store.add_model_name(resolved.recipe.key, name)
        if built:
            metrics.MISSES.inc()
            headers["Location"] = f"/v1/kernels/{resolved.recipe.key}"
        else:
            metrics.HITS.inc()
        if MEDIA_TYPE in request.headers.get("accept", ""):
            return Response(entry.data, 201 if built else 200, headers, MEDIA_TYPE)
        if built:
            return Response(as_json(entry.manifest | {"cached": False}), 201, headers, "application/json")
        resolved.manifest = resolved.manifest or as_json(entry.manifest | {"cached": True})
        return Response(resolved.manifest, 200, headers, "application/json")

    async def _resolve(self, body: bytes) -> _Resolved:
        asked, digest = await self._decoded(body, models.KernelRequest)
        if asked.schedule is None:
            recipe = await self._kernels.choose(asked.config, asked.target, asked.cpu)
        else:
            recipe = recipe_of(asked.config, asked.target, asked.schedule)
        resolved = _Resolved(recipe, digest, size=min(len(body) + 1024, _RESOLVED_BYTES))
        if asked.config.op == "graph":
            self._waiting[digest] = await asyncio.to_thread(lambda: recipe.key)
        self._resolved[body] = resolved
        return resolved

    def forget_schedules(self) -> None:
        """Makes the next request for each config choose its schedule again."""
        self._resolved.clear()

    def progress(self, request: Request, digest: str) -> models.Progress:
        self._access.require_read(request)
        return self._kernels.progress(self._waiting.get(digest, ""))

    async def parsed(self, request: Request, model: type[bodies.M]) -> bodies.M:
        body = await bodies.read(request, self._settings)
        parsed, _ = await self._decoded(body, model)
        return parsed

    async def _decoded(self, body: bytes, model: type[bodies.M]) -> tuple[bodies.M, str]:
        """The validated request and its digest. A large graph is parsed in a thread, so that other requests go on."""

        def decode() -> tuple[bodies.M, str]:
            value = bodies.decode(body, self._settings)
            return bodies.validate(model, value), sha256(serialise(value))

        return await asyncio.to_thread(decode) if len(body) > self._settings.max_body else decode()
