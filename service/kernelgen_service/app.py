"""The FastAPI application: its routes and its refusals."""

from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from kernelgen.config import problems
from kernelgen_client.version import __version__

from . import metrics, models, schema
from .fetches import Fetches
from .frontend import add_page
from .kernels import Kernels
from .refusal import Refusal
from .routes import Routes
from .settings import Settings

if TYPE_CHECKING:
    from .signing import Signer


def create_app(settings: Settings, kernels: Kernels, fetches: Fetches, signer: "Signer | None") -> FastAPI:
    app = FastAPIOffline(  # which serves /docs without a CDN
        title="kernelgen",
        version=__version__,
        summary="Machine-learning kernels, built for one config and one target.",
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys((Refusal, RequestValidationError, HTTPException), _refuse),
    )

    @app.get("/healthz", tags=["service"], response_model=models.Health, responses=schema.refusals(503))
    async def get_health() -> Response:
        """The service is healthy while it can serve, even with its disk or Redis down."""
        if kernels.pool.outdated:
            raise Refusal.of(503, "compiler_changed", "the compiler was upgraded under the running service")
        return Response(b'{"status":"ok"}', media_type="application/json")

    Routes(settings, kernels, fetches, signer).add_to(app)

    text: schema.Responses = {200: {"content": schema.content("text/plain")}}

    @app.get("/metrics", tags=["service"], response_class=Response, responses=text)
    async def get_metrics() -> Response:
        """Returns the metrics in the text format of Prometheus."""
        return Response(generate_latest(metrics.REGISTRY), media_type=CONTENT_TYPE_LATEST)

    add_page(app)
    schema.complete(app)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():
            return Refusal(422, problems(error.errors())).response()
        case HTTPException():
            refusal = Refusal.of(error.status_code, error.detail.lower().replace(" ", "_"), error.detail, ["path"])
            return refusal.response(error.headers)
    assert isinstance(error, Refusal)
    return error.response()
