"""The routes under /v1. Those in `fetches` are only described here, since `front` routes them itself."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import FastAPI, Path, Query, Request, Response
from pydantic import BaseModel

from kernelgen.hardware.targets import TARGETS
from kernelgen.schedules import GraphSchedule
from kernelgen_client.fetching.artifact import MEDIA_TYPE
from kernelgen_client.fetching.protocol import DIGEST_HEADER, MODEL_HEADER, SIGNATURE_HEADER

from . import metrics, models
from .access import Access
from .fetches import Fetches, as_json
from .kernels import PREFIX, Kernels, candidates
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
    str, Query(max_length=200, description="Words that must all match: a name, a key's start, a target, or `k=768`.")
]

_TEXT = "text/plain; charset=utf-8"
_FORMS = {
    "object": (MEDIA_TYPE, "The ELF object"),
    "header": (_TEXT, "The object's C header"),
    "asm": (_TEXT, "Assembly, or PTX"),
    "ir": (_TEXT, "Optimised LLVM IR"),
}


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
    def __init__(self, settings: Settings, kernels: Kernels, fetches: Fetches, signer: "Signer | None") -> None:
        self._kernels = kernels
        self._fetches = fetches
        self._signer = signer
        self._access = Access(settings)

    def add_to(self, app: FastAPI) -> None:
        building = _posted(models.KernelRequest, "kernels")
        building["responses"] |= {200: _obtained("It was cached."), 201: _obtained("It was built now.")}
        name = header("What the list calls this model, percent-encoded. It is no part of the key.")
        building["openapi_extra"]["parameters"] = [{"name": MODEL_HEADER, "in": "header", **name}]
        app.post("/v1/kernels", response_class=Response, **building)(self._fetches.get_or_build_kernel)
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

    async def list_kernels(
        self,
        request: Request,
        limit: Annotated[int, Query(ge=0, le=500)] = 50,
        offset: Annotated[int, Query(ge=0, description="The matches to skip.")] = 0,
        search: Search = "",
        kind: Annotated[tuple[models.EntryKind, ...], Query(description="List only entries of these kinds.")] = (),
    ) -> models.Overview:
        """The cached kernels, newest first, and the hit rate."""
        self._access.require_read(request)
        listing = await self._kernels.store.listing(search, kind, offset, limit)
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
        return Response(as_json((await self._kernels.find(key)).manifest), media_type="application/json")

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
        asked = await self._fetches.parsed(request, models.CandidatesRequest)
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
        report = await self._fetches.parsed(request, models.TuningReport)
        winner = await self._kernels.named(report.config, report.target, report.schedule)
        record = await self._kernels.report(winner, report.cpu, report.speedup)
        self._fetches.forget_schedules()
        return record

    async def get_progress(self, request: Request, digest: DigestInPath) -> models.Progress:
        """How far this replica is with a model that a request is waiting for."""
        return self._fetches.progress(request, digest)

    async def list_targets(self) -> models.TargetList:
        """Every target. The service builds for all of them on any host."""
        targets = [models.TargetInfo(name=t.name, arch=t.arch, features=list(t.features)) for t in TARGETS.values()]
        return models.TargetList(targets=targets)

    async def get_public_key(self) -> models.PublicKey:
        """The key that verifies this service's signatures."""
        if self._signer is None:
            raise Refusal.of(404, "not_found", "an embedded service does not sign")
        return models.PublicKey(public_key=self._signer.public_key)
