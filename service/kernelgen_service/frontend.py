"""Serves the page at /, and its files."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_FOLDER = Path(__file__).with_name("page")
_EDITOR = ("django_ace", "static/django_ace/ace")  # Ace's own build. Neither that package nor Django is imported
_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_REVALIDATE = {"Cache-Control": "no-cache"}  # or else a browser mixes the files of two versions after an upgrade


class _RevalidatedFiles(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(_REVALIDATE)
        return response


def add_page(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(_FOLDER / "index.html", headers={"Content-Security-Policy": _POLICY, **_REVALIDATE})

    app.mount("/static/ace", _RevalidatedFiles(packages=[_EDITOR]))
    app.mount("/static", _RevalidatedFiles(directory=_FOLDER))
