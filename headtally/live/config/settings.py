"""The tables of `cameras.toml`. No error message includes a URL, which may contain a password."""

from __future__ import annotations

import shlex
from ctypes.util import find_library
from dataclasses import dataclass, field
from datetime import datetime
from fractions import Fraction
from functools import cache
from typing import Literal
from urllib.parse import quote, urlsplit

from headtally.errors import HeadtallyError
from headtally.geometry.zones import check_distinct, check_name
from headtally.history.settings import HistoryConfig
from headtally.live.alerts.settings import AlertRule, JsonLinesConfig, MqttConfig, WebhookConfig
from headtally.live.checks import check_host, check_ranges, check_url
from headtally.media.aspect import parse_aspect
from headtally.media.discovery import is_video
from headtally.modelcard import DEFAULT_MODEL

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000


@dataclass(frozen=True)
class Camera:
    name: str
    url: str | None = field(default=None, repr=False)
    gstreamer: str | None = field(default=None, repr=False)
    username: str | None = None
    password: str = field(default="", repr=False)
    options: dict[str, str] = field(default_factory=dict, repr=False)
    """FFmpeg demuxer and protocol options."""
    ca_file: str | None = None
    tls_verify: bool = True
    aspect: str | None = None
    """The display aspect ratio, such as "16:9". It overrides the ratio that the stream states."""
    start: str | None = None
    """When a recording began, in ISO 8601."""
    model: str | None = None
    scale: float | None = None
    confidence: bool | None = None
    """For these three, None selects the value at the top of the file."""
    zones: str | None = None
    masks: str | None = None
    alerts: tuple[AlertRule, ...] = ()
    every: float = 1.0
    reuse: bool = True
    timeout: float = 5.0
    frozen_after: float = 30.0
    moved_after: float = 5.0
    min_detail: float = 8.0
    fault_hold: float = 10.0

    def __post_init__(self) -> None:
        check_name(self.name)
        check_distinct((rule.label for rule in self.alerts), "alerts")
        check_ranges(self, every=(0.01, 3600), timeout=(0.1, 3600), min_detail=(0, 255))
        check_ranges(self, frozen_after=(0, 86400), moved_after=(0, 86400), fault_hold=(0, 86400))
        if self.scale is not None:
            check_ranges(self, scale=(0.01, 16))
        if self.aspect is not None:
            try:
                parse_aspect(self.aspect)
            except HeadtallyError as error:
                raise ValueError(str(error)) from error
        if self.password and self.username is None:
            raise ValueError("a password needs a username")
        self._check_source()
        if self.start is not None and not self.is_recording:
            raise ValueError("start requires a url that is the path of a video file")
        try:
            _ = self.start_time
        except ValueError:
            raise ValueError('start must be a time such as "2027-01-09T18:00:00"') from None

    @property
    def start_time(self) -> datetime | None:
        start = self.start
        return None if start is None else datetime.fromisoformat(start.replace("Z", "+00:00"))

    @property
    def display_aspect(self) -> Fraction | None:
        return None if self.aspect is None else parse_aspect(self.aspect)

    @property
    def is_device(self) -> bool:
        return bool(self.url and self.url.startswith("/dev/")) and not self.is_recording

    @property
    def is_recording(self) -> bool:
        return bool(self.url and "://" not in self.url and is_video(self.url))

    def build_url(self) -> str:
        """Return `url` with the percent-encoded username and password."""
        assert self.url is not None
        if self.username is None or self.is_device:
            return self.url
        parts = urlsplit(self.url)
        credentials = f"{quote(self.username, safe='')}:{quote(self.password, safe='')}"
        return parts._replace(netloc=f"{credentials}@{parts.netloc.rpartition('@')[2]}").geturl()

    def _check_source(self) -> None:
        if (self.url is None) == (self.gstreamer is None):
            raise ValueError("set exactly one of url and gstreamer")
        if self.gstreamer is not None:
            if not shlex.split(self.gstreamer):
                raise ValueError("the gstreamer pipeline is empty")
            find_gstreamer_library()
        elif not self.url:
            raise ValueError("url is empty")
        elif not (self.is_device or self.is_recording):
            schemes = ("rtsp", "rtsps", "http", "https")
            check_url(self.url, schemes, ", or be /dev/videoN or the path of a video file")


@dataclass(frozen=True)
class WebConfig:
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    pictures: bool = False
    """Whether each camera's last frame is kept in memory for the page."""

    def __post_init__(self) -> None:
        if self.host:  # an empty host is every interface
            check_host(self.host)
        check_ranges(self, port=(0, 65535))


@dataclass(frozen=True)
class Config:
    cameras: tuple[Camera, ...]
    model: str = DEFAULT_MODEL
    backend: str = "auto"
    precision: Literal["auto", "fp32", "fp16", "bf16", "int8"] = "auto"
    scale: float = 1.0
    verify: bool = True
    confidence: bool = False
    jsonl: JsonLinesConfig | None = None
    mqtt: MqttConfig | None = None
    webhook: WebhookConfig | None = None
    web: WebConfig | None = None
    history: HistoryConfig = field(default_factory=HistoryConfig)

    def __post_init__(self) -> None:
        if not 1 <= len(self.cameras) <= 256:
            raise ValueError("list 1 to 256 cameras, each under [[cameras]]")
        check_distinct((camera.name for camera in self.cameras), "cameras")
        if len({camera.is_recording for camera in self.cameras}) > 1:
            raise ValueError(
                "video files and live cameras cannot run together; to try one camera's settings "
                "on a recording, pass --replay FILE"
            )

    @property
    def is_replay(self) -> bool:
        return self.cameras[0].is_recording


@cache
def find_gstreamer_library() -> str:
    if (library := find_library("gstreamer-1.0")) is None:
        raise ValueError("a pipeline needs GStreamer; install gstreamer1.0-tools")
    return library
