"""The HTTP service: its API routes, health, metrics and the page."""

from collections.abc import Sequence
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from headtally import __version__, history
from headtally.geometry.zones import Zone
from headtally.live.batching import Batcher
from headtally.live.metrics import Metrics
from headtally.live.watcher import Watcher
from headtally.live.web.access import AccessControl
from headtally.live.web.cameras import create_camera_router
from headtally.live.web.counting import create_counting_router
from headtally.live.web.history import create_history_router
from headtally.live.web.responses import build_error_response, handle_validation_error
from headtally.live.web.setup import create_setup_router
from headtally.live.web.uploads import Limits

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_STATIC_DIRECTORIES = {
    "page": _PAGE_DIRECTORY,
    "vendor": Path(history.__file__).with_name("static"),
}
# `mimetypes` is not used, because the Windows registry can map ".js" to "text/plain".
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-cache",
}


def create_app(
    batcher: Batcher,
    token: str | None = None,
    *,
    zones: Sequence[Zone] = (),
    watcher: Watcher | None = None,
    limits: Limits = Limits(),  # noqa: B008
) -> FastAPI:
    # Without `openapi_url`, FastAPI omits its documentation pages, which load scripts from a CDN.
    app = FastAPI(title="headtally", version=__version__, openapi_url=None)
    api, metrics = (
        APIRouter(dependencies=[Depends(AccessControl(token).authorize)]),
        Metrics(watcher),
    )
    api.include_router(create_counting_router(batcher, zones, limits, metrics))
    api.include_router(create_camera_router(watcher))
    if watcher is not None:
        api.include_router(create_history_router(watcher))
        api.include_router(create_setup_router(watcher, limits))

    @api.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/openapi.json", include_in_schema=False)
    async def get_schema() -> Response:
        return JSONResponse(app.openapi())

    app.include_router(api)
    app.exception_handler(HTTPException)(build_error_response)
    app.exception_handler(RequestValidationError)(handle_validation_error)
    _add_page(app)
    return app


def _add_page(app: FastAPI) -> None:
    static_files = {
        f"/{prefix}/{path.relative_to(directory).as_posix()}": path
        for prefix, directory in _STATIC_DIRECTORIES.items()
        for path in directory.rglob("*")
        if path.suffix in _MEDIA_TYPES
    }

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(_PAGE_DIRECTORY / "index.html", headers=_PAGE_HEADERS)

    async def get_static_file(request: Request) -> Response:
        path = static_files[request.scope["path"]]
        return FileResponse(path, headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    for url_path in static_files:
        app.add_route(url_path, get_static_file, include_in_schema=False)
