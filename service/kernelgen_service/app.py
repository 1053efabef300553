"""The FastAPI application: its routes, its refusals, and what is counted and logged for each request."""

import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, Counter, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelgen.config import problems
from kernelgen_client.version import VERSION_HEADER, __version__

from . import metrics, models, schema
from .kernels import Kernels
from .logs import event
from .refusal import TEMPORARY, Refusal
from .routes import Routes
from .settings import Settings

if TYPE_CHECKING:
    from .signing import Signer

_PAGE = Path(__file__).with_name("page")
_PAGE_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"
_VERSION = (VERSION_HEADER.lower().encode(), __version__.encode())  # a header of every response


def create_app(settings: Settings, signer: "Signer | None") -> FastAPI:
    kernels = Kernels(settings, signer.seal_secret if signer else None)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await kernels.pool.warm()
        yield
        await kernels.close()

    app = FastAPIOffline(  # which serves /docs without a CDN
        title="kernelgen",
        version=__version__,
        summary="Machine-learning kernels, built for one config and one target.",
        lifespan=lifespan,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys((Refusal, RequestValidationError, HTTPException), _refuse),
    )
    app.add_middleware(_Observer, log=settings.log_level == "debug")

    @app.get("/healthz", tags=["service"], response_model=models.Health, responses=schema.refusals(503))
    async def get_health() -> Response:
        """The service is healthy while it can serve, even with its disk or Redis down."""
        if kernels.pool.outdated:
            raise Refusal.of(503, "compiler_changed", "the compiler was upgraded under the running service")
        return Response(b'{"status":"ok"}', media_type="application/json")

    Routes(settings, kernels, signer).add_to(app)

    text: schema.Responses = {200: {"content": schema.content("text/plain")}}

    @app.get("/metrics", tags=["service"], response_class=Response, responses=text)
    async def get_metrics() -> Response:
        """Returns the metrics in the text format of Prometheus."""
        return Response(generate_latest(metrics.REGISTRY), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(_PAGE / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})

    app.mount("/page", StaticFiles(directory=_PAGE))
    schema.complete(app)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    match error:
        case RequestValidationError():
            refusal = Refusal(422, problems(error.errors()))
        case HTTPException():
            refusal = Refusal.of(error.status_code, error.detail.lower().replace(" ", "_"), error.detail, ["path"])
            headers.update(error.headers or {})
        case _:
            assert isinstance(error, Refusal)
            refusal = error
    if refusal.status in TEMPORARY:
        headers["Retry-After"] = "1"
    if refusal.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(json.dumps({"detail": refusal.detail}), refusal.status, headers, "application/json")


@cache
def _counter(route: str, status: int) -> Counter:
    return metrics.REQUESTS.labels(route, status)


class _Observer:
    """Middleware that counts every response and logs the errors. With `log`, it logs the others too."""

    def __init__(self, app: ASGIApp, log: bool) -> None:
        self._app = app
        self._log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.monotonic()

        async def observed(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], _VERSION]
                status = message["status"]
                _counter(getattr(scope.get("route"), "path", "other"), status).inc()
                if self._log or status >= 400:
                    fields = {"method": scope["method"], "path": scope["path"][:200], "status": status}
                    client = scope["client"][0] if scope.get("client") else None
                    seconds = round(time.monotonic() - start, 4)
                    event(logging.INFO, "request", **fields, client=client, seconds=seconds)
            await send(message)

        await self._app(scope, receive, observed)
