"""The process-wide TensorRT logger."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

log = logging.getLogger(__name__)
_listeners: dict[object, list[str]] = {}


@cache
def get_logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one, and it is never freed."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, msg: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                log.debug("TensorRT: %s", msg)
                for messages in list(_listeners.values()):
                    messages.append(" ".join(msg.split()))

    return Logger()


@contextmanager
def capture_log_messages() -> Iterator[list[str]]:
    """Collect TensorRT's warnings and errors, as its calls fail with only None or False."""
    key = object()
    _listeners[key] = []
    try:
        yield _listeners[key]
    finally:
        del _listeners[key]
