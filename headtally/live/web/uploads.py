"""Reading of a request's body within the service's limits."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from dataclasses import dataclass, replace
from typing import TypeVar

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from headtally.geometry.zones import MAX_FILE_BYTES

T = TypeVar("T")

JSON_REQUEST_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": {"type": "object"}}},
    }
}
"""The OpenAPI description of a route that calls `read_body`."""


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 32 << 20
    pixels: int = 64_000_000
    """Measured after `--scale` if that is above 1."""
    requests: int = 64
    """The maximum number of requests being received, queued or counted."""
    upload_seconds: float = 30.0


@dataclass(frozen=True)
class Upload:
    image: bytes
    name: str | None = None
    zones: bytes | None = None


async def read_upload(request: Request, limits: Limits) -> Upload:
    """Read the body, or a form's `file` and `zones`. Raises `HTTPException`."""
    try:
        return await _await_upload(_parse_body(request, limits), limits)
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"the form cannot be read: {error}") from error


async def read_body(request: Request, limits: Limits) -> bytes:
    """Read a body that holds zones or other settings. Raises `HTTPException`.

    FastAPI would read a declared body parameter without a limit, and before the token is checked.
    """
    limits = replace(limits, body_bytes=min(limits.body_bytes, MAX_FILE_BYTES))
    return await _await_upload(_join_chunks(_iter_chunks(request, limits)), limits)


async def _await_upload(upload: Awaitable[T], limits: Limits) -> T:
    try:
        return await asyncio.wait_for(upload, limits.upload_seconds)
    except asyncio.TimeoutError as error:
        raise HTTPException(408, f"the upload took over {limits.upload_seconds:g} s") from error
    except ClientDisconnect as error:
        raise HTTPException(400, "the client disconnected during the upload") from error


async def _join_chunks(chunks: AsyncGenerator[bytes, None]) -> bytes:
    return b"".join([chunk async for chunk in chunks])


async def _parse_body(request: Request, limits: Limits) -> Upload:
    chunks = _iter_chunks(request, limits)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return Upload(await _join_chunks(chunks))
    form = await MultiPartParser(request.headers, chunks, max_files=2, max_fields=8).parse()
    try:
        files, zones = form.getlist("file"), form.get("zones")
        if len(files) != 1 or not isinstance(file := files[0], UploadFile):
            raise HTTPException(400, "the form must have one file, in a field called `file`")
        text = zones.encode() if isinstance(zones, str) else zones and await zones.read()
        return Upload(await file.read(), file.filename, text or None)
    finally:
        await form.close()


async def _iter_chunks(request: Request, limits: Limits) -> AsyncGenerator[bytes, None]:
    _check_length(int(request.headers.get("content-length", 0)), limits)
    length = 0
    async for chunk in request.stream():
        _check_length(length := length + len(chunk), limits)
        yield chunk


def _check_length(length: int, limits: Limits) -> None:
    if length > limits.body_bytes:
        raise HTTPException(413, f"the body is over the limit of {limits.body_bytes >> 20} MiB")
