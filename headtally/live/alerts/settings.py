"""The settings of alerts and sinks. No error message includes a URL or a header."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol
from urllib.parse import urlsplit

from headtally.geometry.zones import check_name
from headtally.live.checks import check_host, check_ranges, check_url

CAMERA_ALERT = "camera"
"""The name of each camera's fault alert."""


@dataclass(frozen=True)
class AlertRule:
    """When an alert on a count or a density fires and clears."""

    above: float | None = None
    zone: str | None = None
    """By default the whole frame."""
    on: Literal["count", "density"] = "count"
    clear_below: float | None = None
    hold: float = 10.0
    """Seconds for which the value must be past a threshold. See `latches.HoldTimer`."""
    name: str | None = None
    below: float | None = None
    clear_above: float | None = None
    snapshot: bool = False
    """Whether the frame that fires the alert is stored and sent."""

    def __post_init__(self) -> None:
        if (self.above is None) == (self.below is None):
            raise ValueError("set exactly one of above and below")
        check_ranges(self, **{self.direction: (0.01, 1e6)}, hold=(0, 86400))
        if self.above is not None:
            if self.clear_above is not None:
                raise ValueError("clear_above requires below; with above, set clear_below")
            if not 0 < self.clear_threshold <= self.above:
                raise ValueError(f"clear_below must be over 0 and at most above, {self.above:g}")
        elif self.clear_below is not None:
            raise ValueError("clear_below requires above; with below, set clear_above")
        elif self.clear_threshold < self.threshold:
            raise ValueError(f"clear_above must be at least below, {self.threshold:g}")
        if self.name is not None:
            check_name(self.name)
            if self.name == CAMERA_ALERT:
                raise ValueError(f"name must not be {CAMERA_ALERT!r}, the name of the fault alert")

    @property
    def direction(self) -> Literal["above", "below"]:
        return "below" if self.above is None else "above"

    @property
    def threshold(self) -> float:
        return float(getattr(self, self.direction))

    @property
    def clear_threshold(self) -> float:
        if self.above is not None:
            return 0.9 * self.above if self.clear_below is None else self.clear_below
        return 1.1 * self.threshold if self.clear_above is None else self.clear_above

    @property
    def label(self) -> str:
        """`name`, or by default the condition, such as "queue: density above 3"."""
        condition = f"{self.on} {self.direction} {self.threshold:g}"
        return self.name or (condition if self.zone is None else f"{self.zone}: {condition}")


@dataclass(frozen=True)
class JsonLinesConfig:
    path: str = "-"
    """`-` is standard output."""


@dataclass(frozen=True)
class MqttConfig:
    host: str
    port: int | None = None
    topic: str = "headtally"
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: bool = False
    ca_file: str | None = None
    client_id: str | None = None
    home_assistant: bool = False
    """Whether discovery messages are published under `discovery_prefix`."""
    discovery_prefix: str = "homeassistant"

    def __post_init__(self) -> None:
        check_host(self.host)
        if self.port is not None:
            check_ranges(self, port=(1, 65535))
        for name in ("topic", "discovery_prefix"):
            prefix = getattr(self, name)
            if not re.fullmatch(r"[^$+#][^+#]*", prefix) or not prefix.isprintable():
                raise ValueError(f"{name} must not be empty, start with $, or contain + or #")
        if self.ca_file is not None and not self.tls:
            raise ValueError("ca_file requires tls = true")
        if self.client_id is not None and not re.fullmatch(r"[!-~]{1,128}", self.client_id):
            raise ValueError("client_id must be 1 to 128 ASCII characters, with no spaces")


@dataclass(frozen=True)
class WebhookConfig:
    url: str = field(repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    rows: bool = False
    """Whether counts are posted too, and not only alerts."""
    timeout: float = 30.0
    """Seconds to wait for the connection, and for the response."""
    ca_file: str | None = None

    def __post_init__(self) -> None:
        check_url(self.url, ("http", "https"))
        check_ranges(self, timeout=(0.1, 600))
        if urlsplit(self.url).username is not None:
            raise ValueError(
                'put the credentials in headers = { Authorization = "..." }, not in url'
            )
        if not all(re.fullmatch(r"[!-~]+", text) for text in (self.url, *self.headers)):
            raise ValueError("url and header names must be ASCII, with no spaces")
        if not all(re.fullmatch(r"[ -~]*", text) for text in self.headers.values()):
            raise ValueError("each header must be one line of ASCII")
        if self.ca_file is not None and not self.url.startswith("https://"):
            raise ValueError("ca_file requires a url that starts with https")


class CameraSettings(Protocol):
    """The part of `config.Camera` that this package reads."""

    @property
    def name(self) -> str: ...
    @property
    def alerts(self) -> Sequence[AlertRule]: ...
    @property
    def fault_hold(self) -> float: ...


class WatchSettings(Protocol):
    """The part of `config.Config` that this package reads."""

    @property
    def cameras(self) -> Sequence[CameraSettings]: ...
    @property
    def jsonl(self) -> JsonLinesConfig | None: ...
    @property
    def mqtt(self) -> MqttConfig | None: ...
    @property
    def webhook(self) -> WebhookConfig | None: ...
