"""The route that reads stored counts."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from headtally.errors import HeadtallyError, InputError
from headtally.history.queries import query_series
from headtally.live.watcher import Watcher
from headtally.live.web.responses import map_errors

_Time = Annotated[
    str | None, Query(description="An ISO 8601 date or time, Unix seconds, or such as -24h")
]


def create_history_router(watcher: Watcher) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/history")
    def get_history(
        camera: Annotated[str | None, Query(description="Optional with one camera")] = None,
        start: _Time = None,
        end: _Time = None,
        step: Annotated[int | None, Query(description="Seconds per interval")] = None,
        zone: str | None = None,
        time_zone: Annotated[str | None, Query(description="An IANA name")] = None,
    ) -> Response:
        """A camera's mean, minimum and peak in each interval, by default over the last hour."""
        if (writer := watcher.history) is None:
            raise HTTPException(404, "history is off; remove `enabled = false` from [history]")
        if camera is None:
            names = [state.camera.name for state in watcher.camera_states]
            if len(names) > 1:
                raise HTTPException(400, f"set camera to one of {', '.join(map(repr, names))}")
            (camera,) = names
        time_zone = time_zone or writer.settings.time_zone
        with map_errors({InputError: 400, HeadtallyError: 503}):
            series = query_series(
                writer.path, camera, start, end, step=step, time_zone=time_zone, zone=zone
            )
        return JSONResponse(series)

    return router
