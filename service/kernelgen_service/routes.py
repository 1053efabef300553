"""The routes under /v1."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cachetools import LRUCache, TTLCache
from fastapi import FastAPI, Path, Query, Request, Response
from pydantic import BaseModel

from kernelgen.building.recipe import Recipe
from kernelgen.hardware.targets import TARGETS
from kernelgen.schedules import GraphSchedule
from kernelgen_client.fetching.artifact import MEDIA_TYPE
from kernelgen_client.fetching.protocol import DIGEST_HEADER, SIGNATURE_HEADER, serialise, sha256
from kernelgen_client.version import VERSION_HEADER, __version__, mismatch

from . import bodies, metrics, models
from .access import Access
from .kernels import PREFIX, Kernels, candidates, recipe_of
from .records import TuningRecord
from .refusal import Refusal
from .schema import content, header, operation, refusals
from .settings import Settings
from .store import StoreEntry

if TYPE_CHECKING:
    from .signing import Signer

KeyInPath = Annotated[str, Path(description="The key in the manifest.", examples=["0" * 64])]
DigestInPath = Annotated[str, Path(description="The request's SHA-256, as it is signed.", examples=["0" * 64])]
Prefix = Annotated[str, Query(pattern="^[A-Za-z][A-Za-z0-9_]{0,63}$", description="The prefix of every C name.")]
Search = Annotated[
    str, Query(max_length=200, description="Words that must all occur: a key's start, a target, or such as `k=768`.")
]

_TEXT = "text/plain; charset=utf-8"
_FORMS = {
    "object": (MEDIA_TYPE, "The ELF object"),
    "header": (_TEXT, "The object's C header"),
    "asm": (_TEXT, "Assembly, or PTX"),
    "ir": (_TEXT, "Optimised LLVM IR"),
}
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


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _check_version(request: Request, recipe: Recipe) -> None:
    """Refuse a client of another version. A request that names none is a REST user's, unless it is for the runtime.

    The status is 422 because a client of version 0.1 answers any other by running a runtime from its cache.
    """
    version = request.headers.get(VERSION_HEADER)
    is_client = version is not None or recipe.config.op == "runtime"
    if is_client and (reason := mismatch(client=version, service=__version__)):
        raise Refusal.of(422, "version_mismatch", reason)


def _download(request: Request, entry: StoreEntry, media_type: str) -> Response:
    tag = f'"{entry.digest}"'
    headers = {"ETag": tag, "Cache-Control": "private, max-age=31536000, immutable"}
    known = {part.strip().removeprefix("W/") for part in request.headers.get("if-none-match", "").split(",")}
    if known & {tag, "*"}:
        return Response(status_code=304, headers=headers)
    return Response(entry.data, media_type=media_type, headers=headers)


def _posted(body: type[BaseModel], tag: str) -> dict[str, Any]:
    """FastAPI's options for a POST route."""
    return {"responses": refusals(401, 413, 422, 429, 503), "openapi_extra": operation(body), "tags": [tag]}


def _reading(*statuses: int) -> dict[str, Any]:
    """FastAPI's options for a GET route that may also refuse with these statuses."""
    return {"responses": refusals(401, 422, *statuses), "openapi_extra": operation(), "tags": ["kernels"]}


def _downloads(media_type: str, *statuses: int) -> dict[str, Any]:
    """FastAPI's options for a GET route that answers with a file."""
    options = _reading(404, *statuses) | {"response_class": Response}
    found = {"content": content(media_type.partition(";")[0]), "headers": {"ETag": header("It never changes.")}}
    options["responses"] |= {200: found, 304: {"description": "The ETag matches."}}
    return options


def _obtained(description: str) -> dict[str, Any]:
    """The OpenAPI description of a successful answer to POST /v1/kernels."""
    return {
        "description": description,
        "model": models.Obtained,
        "content": {"application/json": {}, **content(MEDIA_TYPE)},
        "headers": {
            DIGEST_HEADER: header("The artifact's SHA-256."),
            SIGNATURE_HEADER: header("Ed25519 over the digests of the request and the artifact, in base64."),
        },
    }


class Routes:
    def __init__(self, settings: Settings, kernels: Kernels, signer: "Signer | None") -> None:
        self._settings = settings
        self._kernels = kernels
        self._signer = signer
        self._access = Access(settings)
        self._resolved: TTLCache[bytes, _Resolved] = TTLCache(
            _RESOLVED_BYTES, _RESOLVED_SECONDS, getsizeof=lambda resolved: resolved.size
        )
        self._waiting = LRUCache[str, str](_WATCHED)  # a graph's key by its request's digest

    def add_to(self, app: FastAPI) -> None:
        building = _posted(models.KernelRequest, "kernels")
        building["responses"] |= {200: _obtained("It was cached."), 201: _obtained("It was built now.")}
        app.post("/v1/kernels", response_class=Response, **building)(self.get_or_build_kernel)
        app.get("/v1/kernels", **_reading())(self.list_kernels)
        app.get("/v1/kernels/{key}", response_model=models.Manifest, **_reading(404))(self.get_manifest)
        app.get("/v1/progress/{digest}", **_reading())(self.get_progress)
        app.get("/v1/kernels/{key}/artifact", **_downloads(MEDIA_TYPE))(self.get_artifact)
        for form, (media_type, summary) in _FORMS.items():
            options = _downloads(media_type, 429, 503)
            route = app.get(f"/v1/kernels/{{key}}/{form}", name=f"get_{form}", summary=summary, **options)
            route(self._renderer(form, media_type))
        app.post("/v1/tuning/candidates", **_posted(models.CandidatesRequest, "tuning"))(self.list_candidates)
        app.post("/v1/tuning", **_posted(models.TuningReport, "tuning"))(self.report_winner)
        app.get("/v1/targets", tags=["service"])(self.list_targets)
        app.get("/v1/public-key", tags=["service"], responses=refusals(404))(self.get_public_key)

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
        if built:
            metrics.MISSES.inc()
            headers["Location"] = f"/v1/kernels/{resolved.recipe.key}"
        else:
            metrics.HITS.inc()
        if MEDIA_TYPE in request.headers.get("accept", ""):
            return Response(entry.data, 201 if built else 200, headers, MEDIA_TYPE)
        if built:
            return Response(_json(entry.manifest | {"cached": False}), 201, headers, "application/json")
        resolved.manifest = resolved.manifest or _json(entry.manifest | {"cached": True})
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

    async def list_kernels(
        self,
        request: Request,
        limit: Annotated[int, Query(ge=0, le=500)] = 50,
        offset: Annotated[int, Query(ge=0, description="The matches to skip.")] = 0,
        search: Search = "",
    ) -> models.Overview:
        """The cached kernels, newest first, and the hit rate."""
        self._access.require_read(request)
        listing = await self._kernels.store.listing(search, offset, limit)
        return models.Overview(
            kernels=listing.summaries,
            matches=listing.matches,
            count=listing.usable,
            unusable=listing.unusable,
            bytes=await self._kernels.store.size(),
            hits=metrics.lookups("hit"),
            misses=metrics.lookups("miss"),
        )

    async def get_manifest(self, request: Request, key: KeyInPath) -> Response:
        """The canonical config, target, arguments, schedule and code size."""
        self._access.require_read(request)
        return Response(_json((await self._kernels.find(key)).manifest), media_type="application/json")

    async def get_artifact(self, request: Request, key: KeyInPath) -> Response:
        """What the client loads: the manifest and a flat image."""
        self._access.require_read(request)
        return _download(request, await self._kernels.find(key), MEDIA_TYPE)

    def _renderer(self, form: str, media_type: str) -> Callable[..., Awaitable[Response]]:
        async def render(request: Request, key: KeyInPath, prefix: Prefix = PREFIX) -> Response:
            self._access.require_read(request)
            return _download(request, await self._kernels.render(key, form, prefix), media_type)

        return render

    async def list_candidates(self, request: Request) -> models.Candidates:
        """The schedules worth timing. Post one to /v1/kernels as `schedule` to get its kernel."""
        self._access.require_read(request)
        asked = await self._parsed(request, models.CandidatesRequest)
        recipes = candidates(asked.config, asked.target)
        current = await self._kernels.choose(asked.config, asked.target, asked.cpu)
        offered = [models.Candidate(key=recipe.key, schedule=asdict(recipe.schedule)) for recipe in recipes]
        answer = models.Candidates(candidates=offered, current=current.key, may_report=self._access.may_write(request))
        if isinstance(current.schedule, GraphSchedule):
            answer.kernels = await self._kernels.kernel_candidates(current)
            answer.tuned = current.schedule.kernels
        return answer

    async def report_winner(self, request: Request) -> TuningRecord:
        """From now on, requests that name this CPU model get this schedule. It needs write access."""
        self._access.require_write(request)
        report = await self._parsed(request, models.TuningReport)
        winner = await self._kernels.named(report.config, report.target, report.schedule)
        record = await self._kernels.report(winner, report.cpu, report.speedup)
        self._resolved.clear()
        return record

    async def _parsed(self, request: Request, model: type[bodies.M]) -> bodies.M:
        body = await bodies.read(request, self._settings)
        parsed, _ = await self._decoded(body, model)
        return parsed

    async def _decoded(self, body: bytes, model: type[bodies.M]) -> tuple[bodies.M, str]:
        """The validated request and its digest. A large graph is parsed in a thread, so that other requests go on."""

        def decode() -> tuple[bodies.M, str]:
            value = bodies.decode(body, self._settings)
            return bodies.validate(model, value), sha256(serialise(value))

        return await asyncio.to_thread(decode) if len(body) > self._settings.max_body else decode()

    async def get_progress(self, request: Request, digest: DigestInPath) -> models.Progress:
        """How far this replica is with a model that a request is waiting for."""
        self._access.require_read(request)
        key = self._waiting.get(digest, "")
        return self._kernels.progress.get(key, models.Progress(done=0, total=0))

    async def list_targets(self) -> models.TargetList:
        """Every target. The service builds for all of them on any host."""
        targets = [models.TargetInfo(name=t.name, arch=t.arch, features=list(t.features)) for t in TARGETS.values()]
        return models.TargetList(targets=targets)

    async def get_public_key(self) -> models.PublicKey:
        """The key that verifies this service's signatures."""
        if self._signer is None:
            raise Refusal.of(404, "not_found", "an embedded service does not sign")
        return models.PublicKey(public_key=self._signer.public_key)
