"""Error responses. Each is a row with a null `count`, so clients need one parser."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from headtally.output.rows import build_row
from headtally.results import Result


async def build_error_response(
    _: Request, error: HTTPException, source: str | None = None
) -> JSONResponse:
    message = error.detail.encode(errors="replace").decode()  # it may quote a lone surrogate
    return JSONResponse(build_row(Result(source, error=message)), error.status_code, error.headers)


async def handle_validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
    reasons = (f"{item['loc'][-1]}: {item['msg']}" for item in error.errors())
    return await build_error_response(request, HTTPException(422, "; ".join(reasons)))


@contextmanager
def map_errors(statuses: dict[type[Exception], int]) -> Iterator[None]:
    """Raise `HTTPException` with the status of the first type in `statuses` that matches."""
    try:
        yield
    except tuple(statuses) as error:
        status = next(status for kind, status in statuses.items() if isinstance(error, kind))
        raise HTTPException(status, str(error)) from error
