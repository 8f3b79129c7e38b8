"""The routes that edit a running camera's zones, masks and alert rules."""

import asyncio
import json
from typing import Any

from fastapi import APIRouter, Depends, Request
from starlette.exceptions import HTTPException

from headtally.errors import HeadtallyError
from headtally.live.config import SetupError, StaleRevisionError, UnknownCameraError
from headtally.live.watcher import Watcher
from headtally.live.web.access import require_same_origin
from headtally.live.web.responses import map_errors
from headtally.live.web.uploads import JSON_REQUEST_BODY, Limits, read_body

_ERROR_STATUSES: dict[type[Exception], int] = {
    UnknownCameraError: 404,
    StaleRevisionError: 409,
    SetupError: 422,
    HeadtallyError: 507,
}


def create_setup_router(watcher: Watcher, limits: Limits) -> APIRouter:
    # The camera is a query parameter, because a name such as "a/b" or ".." cannot be in a path.
    router = APIRouter(dependencies=[Depends(require_same_origin)])

    @router.get("/v1/setup")
    def get_setup(camera: str) -> dict[str, Any]:
        """A camera's `zones`, `masks` and `alerts`, and their `revision`."""
        with map_errors(_ERROR_STATUSES):
            return watcher.get_setup(camera)

    @router.patch("/v1/setup", openapi_extra=JSON_REQUEST_BODY)
    async def update_setup(camera: str, request: Request) -> dict[str, Any]:
        """Replace each list that the body has. With a `revision` that is not current, 409."""
        values = _parse_json(await read_body(request, limits))
        with map_errors(_ERROR_STATUSES):
            return await asyncio.to_thread(watcher.replace_setup, camera, values)

    @router.post("/v1/setup/accept-view")
    def accept_view(camera: str) -> dict[str, str]:
        """Take a turned camera's current view as its reference."""
        with map_errors(_ERROR_STATUSES):
            watcher.accept_view(camera)
        return {"status": "ok"}

    return router


def _parse_json(body: bytes) -> object:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is not valid JSON in UTF-8: {error}") from error
