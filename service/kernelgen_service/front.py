"""The service as an ASGI application. It counts and logs every answer, and itself routes all that a session asks.

Any other request goes to FastAPI, which the embedded service thus imports only if it gets one.
"""

import logging
import time
from functools import cache, cached_property
from typing import TYPE_CHECKING

from prometheus_client import Counter
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelgen_client.version import VERSION_HEADER, __version__

from . import metrics
from .fetches import Fetches
from .fork_server import ForkServer
from .kernels import Kernels
from .logs import event
from .refusal import Refusal
from .settings import Settings

if TYPE_CHECKING:
    from .signing import Signer

_VERSION = (VERSION_HEADER.lower().encode(), __version__.encode())  # a header of every response


class Front:
    def __init__(self, settings: Settings, signer: "Signer | None", forked: ForkServer | None = None) -> None:
        """An embedded service has no signer, and has started its fork server already."""
        self._settings = settings
        self._signer = signer
        self._kernels = Kernels(settings, signer.seal_secret if signer else None, forked)
        self._fetches = Fetches(settings, self._kernels, signer)

    @cached_property
    def api(self) -> ASGIApp:
        from .app import create_app

        return create_app(self._settings, self._kernels, self._fetches, self._signer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
            return
        start = time.monotonic()
        request = Request(scope, receive)
        folder, _, digest = scope["path"].rpartition("/")
        try:
            if (request.method, scope["path"]) == ("POST", "/v1/kernels"):
                route = "/v1/kernels"
                app: ASGIApp = await self._fetches.get_or_build_kernel(request)
            elif (request.method, folder) == ("GET", "/v1/progress") and digest:
                route = "/v1/progress/{digest}"
                app = Response(self._fetches.progress(request, digest).model_dump_json(), media_type="application/json")
            else:
                route = "other"
                app = self.api
        except Refusal as refusal:
            app = refusal.response()
        await app(scope, receive, self._observed(scope, send, route, start))

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        await self._kernels.warm()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._kernels.close()
        await send({"type": "lifespan.shutdown.complete"})

    def _observed(self, scope: Scope, send: Send, route: str, start: float) -> Send:
        """Counts the response, and logs it if it is an error or the level is debug. FastAPI names its own routes."""

        async def observed(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], _VERSION]
                status = message["status"]
                _counter(getattr(scope.get("route"), "path", route), status).inc()
                if self._settings.log_level == "debug" or status >= 400:
                    fields = {"method": scope["method"], "path": scope["path"][:200], "status": status}
                    client = scope["client"][0] if scope.get("client") else None
                    seconds = round(time.monotonic() - start, 4)
                    event(logging.INFO, "request", **fields, client=client, seconds=seconds)
            await send(message)

        return observed


@cache
def _counter(route: str, status: int) -> Counter:
    return metrics.REQUESTS.labels(route, status)
