"""The listening socket, and the HTTP server in a background thread."""

from __future__ import annotations

import ipaddress
import logging
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from headtally.errors import HeadtallyError

_MIN_TOKEN_LENGTH = 16

_log = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_exposure(host: str, token: str | None) -> None:
    hint = "`openssl rand -hex 16` generates one"
    if token is None and not is_loopback(host):
        raise HeadtallyError(
            f"listening on {host!r} allows network access, so it needs a token: "
            f"set HEADTALLY_TOKEN; {hint}"
        )
    if token is not None and not re.fullmatch(f"[!-~]{{{_MIN_TOKEN_LENGTH},}}", token):
        raise HeadtallyError(
            f"the token must be {_MIN_TOKEN_LENGTH} or more ASCII characters, with no space; {hint}"
        )


def open_listening_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise HeadtallyError(
            f"cannot listen on {host} port {port}: {error.strerror}; choose another port"
        ) from error
    # Connections inherit TCP_NODELAY. Without it, a response body lags its headers by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serve_in_thread(app: FastAPI, listener: socket.socket) -> Iterator[str]:
    """Serve from a thread and yield the base URL. In-flight requests complete on exit."""
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,
        server_header=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=10,
    )
    server = uvicorn.Server(config)
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    _log.info("listening on %s", address)
    try:
        yield address
    finally:
        server.should_exit = True
        thread.join()
