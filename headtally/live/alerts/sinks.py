"""Destinations of rows and alerts: JSON lines, a webhook and the history database."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import sys
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from headtally.errors import HeadtallyError
from headtally.live.alerts.settings import JsonLinesConfig, WebhookConfig
from headtally.live.alerts.snapshots import Snapshots
from headtally.live.alerts.tls import create_tls_context, describe_connection_error
from headtally.output.rows import Row


class MessageRejectedError(Exception):
    """A permanent delivery failure. A retry would only block the following messages."""


class Sink(ABC):
    name: str
    destination: str
    """Differs between sinks that have different receivers. It is stored, so it has no secret."""

    def start(self) -> None:  # noqa: B027
        """Start any background work. Called before the first `deliver`."""

    def accepts(self, message: Row) -> bool:
        return message.get("state") != "normal"

    @abstractmethod
    def deliver(self, message: Row) -> None:
        """Block until `message` is delivered, or raise an error that contains no secret."""

    def close(self, is_removed: bool = False) -> None:  # noqa: B027
        """`is_removed` means that `destination` will receive no further message."""


class HistorySink(Sink):
    name = destination = "history"

    def __init__(self, store_alert: Callable[[Row], object]) -> None:
        self._store_alert = store_alert

    def accepts(self, message: Row) -> bool:
        return message["type"] == "alert" and super().accepts(message)

    def deliver(self, message: Row) -> None:
        self._store_alert(message)


class JsonLinesSink(Sink):
    name = "jsonl"

    def __init__(self, settings: JsonLinesConfig) -> None:
        self.destination = settings.path if settings.path == "-" else os.path.abspath(settings.path)
        self._is_mid_line = False
        # Unbuffered, so that a blocked write holds no lock that interpreter shutdown needs.
        if settings.path == "-":
            self._file = open(sys.stdout.fileno(), "wb", buffering=0, closefd=False)  # noqa: SIM115
            return
        try:
            Path(settings.path).parent.mkdir(parents=True, exist_ok=True)
            self._file = open(settings.path, "ab", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise HeadtallyError(f"cannot write to {settings.path}: {error.strerror}") from error

    def start(self) -> None:
        if self.destination != "-" and Path(self.destination).is_file():
            with suppress(OSError), open(self.destination, "rb") as file:  # it may be empty
                file.seek(-1, os.SEEK_END)
                self._is_mid_line = file.read(1) != b"\n"

    def deliver(self, message: Row) -> None:
        # A line that a full disk or a power failure truncated must not corrupt the next one.
        data = b"\n" * self._is_mid_line + json.dumps(message).encode() + b"\n"
        while data:
            written_count = self._file.write(data)
            self._is_mid_line = not data[:written_count].endswith(b"\n")
            data = data[written_count:]

    def close(self, is_removed: bool = False) -> None:
        with suppress(OSError):
            self._file.close()


class WebhookSink(Sink):
    name = "webhook"

    def __init__(self, settings: WebhookConfig, snapshots: Snapshots) -> None:
        self._settings, self._snapshots = settings, snapshots
        self.destination = hashlib.sha256(settings.url.encode()).hexdigest()
        https_handler = urllib.request.HTTPSHandler(context=create_tls_context(settings.ca_file))
        self._opener = urllib.request.build_opener(_NoRedirectHandler, https_handler)

    def accepts(self, message: Row) -> bool:
        return self._settings.rows if message["type"] == "count" else super().accepts(message)

    def deliver(self, message: Row) -> None:
        if jpeg := self._snapshots.read(message.get("snapshot", "")):
            with suppress(MessageRejectedError):  # such as 413: the alert is sent without the image
                return self._post_json(
                    message | {"snapshot_base64": base64.b64encode(jpeg).decode()}
                )
        return self._post_json(message)

    def _post_json(self, message: Row) -> None:
        headers = {"Content-Type": "application/json", **self._settings.headers}
        request = urllib.request.Request(self._settings.url, json.dumps(message).encode(), headers)
        try:
            self._opener.open(request, timeout=self._settings.timeout).close()
        except urllib.error.HTTPError as error:
            error.close()
            is_transient = error.code >= 500 or error.code in (408, 429)
            raise (OSError if is_transient else MessageRejectedError)(
                f"HTTP status {error.code}"
            ) from error
        except urllib.error.URLError as error:
            raise OSError(describe_connection_error(error.reason)) from error
        except TimeoutError as error:
            raise OSError(f"no response within timeout, {self._settings.timeout:g} s") from error


class _NoRedirectHandler(urllib.request.HTTPRedirectHandler):
    """Following a redirect would turn the POST into a GET and silently lose the alert."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None
