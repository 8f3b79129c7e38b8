"""The routes that read the cameras' current state and pictures."""

import time
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

import simplejpeg
from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from headtally.live.watcher import CameraState, Watcher
from headtally.media.images import shrink_image
from headtally.output.heatmaps import draw_heatmap

_STALE_MARGIN = 10.0  # seconds that a frame may wait for the model before its row is stale
_NO_STORE = {"Cache-Control": "no-store"}


def create_camera_router(watcher: Watcher | None) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/cameras")
    def list_cameras(
        history: Annotated[bool, Query(description="Include the last 600 counts")] = True,
    ) -> Response:
        """Each camera's last row, zones and alerts. Empty without `headtally watch`."""
        state = {
            "time": time.time(),
            "cameras": [],
            "events": [],
            "problems": [],
            "pictures": False,
        }
        if watcher is not None:
            state |= {
                "cameras": [_describe_camera(watcher, s, history) for s in watcher.camera_states],
                "events": list(watcher.events),
                "problems": _list_problems(watcher),
                "pictures": bool(watcher.config.web and watcher.config.web.pictures),
            }
        return JSONResponse(state, headers=_NO_STORE)

    @router.get("/v1/cameras/{index}/picture", response_class=Response)
    def get_camera_image(
        index: int,
        max_side: Annotated[int | None, Query(ge=16, description="In pixels")] = None,
        heatmap: Annotated[bool, Query(description="Tint the frame, if it was counted")] = False,
    ) -> Response:
        """The last frame of the camera at `index` in the list, if `pictures = true`."""
        states = watcher.camera_states if watcher else []
        state = states[index] if 0 <= index < len(states) else None
        # The time is read first, so that a frame never appears newer than it is.
        frame_time, pixels = (state.frame_time, state.image) if state else (None, None)
        if pixels is None or frame_time is None:
            raise HTTPException(404, "no image is kept for this camera")
        if heatmap and state and (counted_frame := state.counted_frame):
            pixels = draw_heatmap(*counted_frame)
        if max_side is None:
            jpeg = simplejpeg.encode_jpeg(pixels, 95)
        else:
            jpeg = simplejpeg.encode_jpeg(shrink_image(pixels, max_side), 80, "RGB", "420")
        age_header = {"X-Frame-Age": f"{max(0, time.time() - frame_time):.3f}"}
        return Response(jpeg, 200, _NO_STORE | age_header, "image/jpeg")

    @router.get("/v1/snapshots/{name}", response_class=Response)
    def get_snapshot(name: str) -> Response:
        """The picture that an alert event's `snapshot` names."""
        jpeg = watcher.dispatcher.read_snapshot(name) if watcher else None
        if jpeg is None:
            raise HTTPException(404, "this snapshot is not stored")
        return Response(jpeg, 200, _NO_STORE, "image/jpeg")

    return router


def _describe_camera(watcher: Watcher, state: CameraState, history: bool) -> dict[str, Any]:
    camera, row = state.camera, state.row
    alerts = watcher.dispatcher.list_alerts(camera.name)
    row_age = time.time() - datetime.fromisoformat(row["time"]).timestamp() if row else 0
    description = {
        "name": camera.name,
        "every": camera.every,
        "model": asdict(state.model),
        "row": row,
        "stale": row_age > camera.every + camera.timeout + _STALE_MARGIN,
        "fault": state.fault,
        "alerts": alerts,
        "firing": [alert["name"] for alert in alerts if alert["firing"]],
        "zones": [asdict(zone) for zone in state.zones],
        "revision": watcher.get_setup(camera.name)["revision"],
        "picture": state.image is not None,
    }
    return description | ({"history": list(state.history)} if history else {})


def _list_problems(watcher: Watcher) -> list[str]:
    """Describe each failure to store counts or to deliver alerts."""
    problems = [
        f"Messages are not reaching the {sink['name']} output: {sink['error']}"
        for sink in watcher.dispatcher.list_sinks()
        if sink["error"]
    ]
    if watcher.history and (error := watcher.history.error):
        problems.append(f"Counts are not being stored: {error}")
    return problems
