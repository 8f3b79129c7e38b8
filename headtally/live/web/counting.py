"""The routes that count an uploaded image and validate its zones."""

import asyncio
import base64
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Annotated, Any

import simplejpeg
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from headtally.errors import HeadtallyError
from headtally.geometry.zones import Zone, parse_zones
from headtally.live.batching import Batcher
from headtally.live.metrics import Metrics
from headtally.live.web.responses import build_error_response, map_errors
from headtally.live.web.uploads import JSON_REQUEST_BODY, Limits, Upload, read_body, read_upload
from headtally.media.images import read_pixel_count
from headtally.output.heatmaps import draw_heatmap
from headtally.output.rows import Row, build_row
from headtally.results import Result
from headtally.runtime.counter import CountOptions

_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {
    "type": "object",
    "required": ["file"],
    "properties": {"file": _BINARY_SCHEMA, "zones": _BINARY_SCHEMA},
}
_REQUEST_BODY = {
    "required": True,
    "content": {
        "image/*": {"schema": _BINARY_SCHEMA},
        "multipart/form-data": {"schema": _FORM_SCHEMA},
    },
}
_ERROR_DESCRIPTIONS = {
    400: "The form is malformed",
    401: "The token is missing or wrong",
    403: "With no token set, the request came from another site's page or by another host name",
    408: "The upload took too long",
    413: "The body or the image is over its limit",
    422: "The image or the zones cannot be read",
    503: "Too many requests are waiting; try again",
}

_log = logging.getLogger(__name__)


class CountResponse(BaseModel):
    source: str | None = Field(description="The file name, for a form upload")
    count: float | None = Field(description="null for a failure")
    error: str | None
    warning: str | None = Field(description="Why the count needs review; usually null")
    low: float | None = Field(None, description="With `confidence`: the 90% interval's lower end")
    high: float | None = Field(None, description="With `confidence`: its upper end")
    zones: dict[str, float] | None = None
    zone_low: dict[str, float] | None = None
    zone_high: dict[str, float] | None = None
    density: dict[str, float] | None = Field(None, description="People per square metre, by zone")
    points: list[tuple[float, float]] | None = Field(None, description="Each head's x and y")
    width: int | None = Field(None, description="With `points`: of the upright image, in pixels")
    height: int | None = None
    heatmap: str | None = Field(None, description="A JPEG, as a data: URL")


def create_counting_router(
    batcher: Batcher, zones: Sequence[Zone], limits: Limits, metrics: Metrics
) -> APIRouter:
    router = APIRouter()
    responses: dict[int | str, dict[str, Any]] = {
        status: {"model": CountResponse, "description": text}
        for status, text in ({200: "The image's row"} | _ERROR_DESCRIPTIONS).items()
    }
    router.add_api_route(
        "/v1/count",
        _CountEndpoint(batcher, zones, limits, metrics).count_image,
        methods=["POST"],
        responses=responses,
        openapi_extra={"requestBody": _REQUEST_BODY},
    )

    @router.post("/v1/zones/validate", openapi_extra=JSON_REQUEST_BODY)
    async def validate_zones(request: Request) -> dict[str, Any]:
        """Return the zones of the zones file in the body, or 422 and the reason. Stores nothing."""
        body = await read_body(request, limits)
        with map_errors({HeadtallyError: 422}):
            parsed_zones = await asyncio.to_thread(parse_zones, body, "the file")
        return {"zones": [asdict(zone) for zone in parsed_zones]}

    return router


class _CountEndpoint:
    def __init__(
        self, batcher: Batcher, zones: Sequence[Zone], limits: Limits, metrics: Metrics
    ) -> None:
        self._batcher, self._zones, self._limits, self._metrics = batcher, zones, limits, metrics
        self._active_requests = 0  # accessed only from the event loop

    async def count_image(
        self,
        request: Request,
        heatmap: Annotated[bool, Query(description="Add the heat map to the row")] = False,
        confidence: Annotated[bool | None, Query(description="Add `low` and `high`")] = None,
        points: Annotated[bool | None, Query(description="Add each head's position")] = None,
    ) -> Response:
        """Count an image: the request body, or a form's `file` with optional `zones`."""
        started, name = time.perf_counter(), None
        defaults = self._batcher.counter.options
        options = CountOptions(
            defaults.confidence if confidence is None else confidence,
            defaults.points if points is None else points,
        )
        self._active_requests += 1
        try:
            if self._active_requests > self._limits.requests:
                raise HTTPException(503, "too many requests are waiting", {"Retry-After": "1"})
            upload = await read_upload(request, self._limits)
            name = upload.name
            response = JSONResponse(await self._count_upload(upload, options, heatmap))
            self._metrics.request_seconds.observe(time.perf_counter() - started)
        except HTTPException as error:
            response = await build_error_response(request, error, name)
        finally:
            self._active_requests -= 1
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def _count_upload(self, upload: Upload, options: CountOptions, heatmap: bool) -> Row:
        with map_errors({HeadtallyError: 422}):
            zones = await asyncio.to_thread(self._validate_upload, upload)
        try:
            future = self._batcher.submit(upload.image, keep_image=heatmap, options=options)
            result = replace(await asyncio.wrap_future(future), source=upload.name)
        except Exception as error:
            _log.warning("counting failed: %s", error)
            raise HTTPException(500, "counting failed; see the service's log") from error
        if result.error is not None:
            raise HTTPException(422, result.error)
        if not (zones or heatmap or options.points):
            return build_row(result)
        return await asyncio.to_thread(_build_extended_row, result, zones, heatmap)

    def _validate_upload(self, upload: Upload) -> Sequence[Zone]:
        max_pixels = self._limits.pixels / max(1, self._batcher.counter.scale) ** 2
        if read_pixel_count(upload.image) > max_pixels:
            raise HTTPException(
                413, f"the image is over the limit of {max_pixels / 1e6:g} megapixels"
            )
        return parse_zones(upload.zones, "the form") if upload.zones else self._zones


def _build_extended_row(result: Result, zones: Sequence[Zone], heatmap: bool) -> Row:
    row = build_row(result, zones)
    if result.points is not None:
        row["width"], row["height"] = result.original_size
    if heatmap and result.image is not None:
        jpeg = simplejpeg.encode_jpeg(draw_heatmap(result.image, result), colorsubsampling="420")
        row["heatmap"] = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
    return row
