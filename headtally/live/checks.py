"""Checks of settings that cameras and sinks share. Each raises `ValueError`, and quotes no URL."""

from __future__ import annotations

import re
from urllib.parse import urlsplit


def check_host(host: str) -> None:
    if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*(%\w+)?", host):
        raise ValueError("host must be only a name or an address, without a port or credentials")


def check_url(url: str, schemes: tuple[str, ...], alternative: str = "") -> None:
    if not url.startswith(tuple(f"{scheme}://" for scheme in schemes)):
        raise ValueError(
            f"url must start with {', '.join(f'{s}://' for s in schemes)}{alternative}"
        )
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.hostname) and parts.port != 0 and "#" not in url
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            "url has no valid host and port; a password with / ? or # in it must be "
            "percent-encoded, or given separately as username and password"
        )


def check_ranges(settings: object, **ranges: tuple[float, float]) -> None:
    for name, (low, high) in ranges.items():
        if not low <= (value := getattr(settings, name)) <= high:
            raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value:g}")
