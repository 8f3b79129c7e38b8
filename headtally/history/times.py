"""Time zones, time ranges and their intervals. Integer times are milliseconds since the epoch."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import tzlocal
from numpy.typing import NDArray

from headtally.errors import InputError

SECOND, MINUTE, QUARTER_HOUR, HOUR, DAY = 1000, 60_000, 900_000, 3_600_000, 86_400_000
STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
"""The possible lengths of a series' intervals, in seconds."""
MAX_DAYS = 3660
ALL_TIME = 1 << 62
"""Later than any stored time."""

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_MAX_TIME = 7_258_118_400_000  # the year 2200
_UNITS = {"s": SECOND, "m": MINUTE, "h": HOUR, "d": DAY}


def get_time_zone(name: str | None) -> ZoneInfo:
    """Return the zone with the IANA `name`, or the machine's zone for None."""
    try:
        return ZoneInfo(name or tzlocal.get_localzone_name() or "UTC")
    except (LookupError, ValueError, OSError):
        subject = f"the time zone {name[:60]!r}" if name else "the machine's time zone"
        raise InputError(
            f"{subject} is unknown; give an IANA name, such as Europe/Paris or UTC"
        ) from None


def get_current_time() -> int:
    return time.time_ns() // 1_000_000


def to_milliseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(milliseconds=1)


def to_datetime(milliseconds: int, zone: ZoneInfo | timezone = timezone.utc) -> datetime:
    return (_EPOCH + timedelta(milliseconds=int(milliseconds))).astimezone(zone)


def parse_time(value: str | float, zone: ZoneInfo, name: str, *, end_of_day: bool = False) -> int:
    """Parse ISO 8601, Unix seconds, or a time before now such as `-24h`. `name` is for errors.

    A time without an offset is in `zone`. With `end_of_day`, a date means the midnight after it.
    """
    text = str(value).strip()
    with suppress(ValueError, OverflowError):
        if match := re.fullmatch(r"-(\d+(?:\.\d+)?)([smhd])", text):
            milliseconds = get_current_time() - round(float(match[1]) * _UNITS[match[2]])
        elif not isinstance(value, str) or re.fullmatch(r"0|\d{9,10}(\.\d*)?", text):
            milliseconds = round(float(text) * SECOND)
        else:
            # An offset's unescaped `+` arrives from a query string as a space.
            text = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:\d\d)$", r"\1+\2", text)
            moment = datetime.fromisoformat(re.sub("Z$", "+00:00", text))
            if end_of_day and len(text) <= len("2000-01-01"):
                moment += timedelta(days=1)
            milliseconds = to_milliseconds(moment if moment.tzinfo else moment.replace(tzinfo=zone))
        if -DAY <= milliseconds <= _MAX_TIME:
            return milliseconds
    raise InputError(
        f"{name} must be a time from 1970 to 2199, such as 2027-01-09, 2027-01-09T18:30 or -24h, "
        f"not {text[:60]!r}"
    )


def round_down(milliseconds: int, period: int) -> int:
    return milliseconds // period * period


def round_up(milliseconds: int, period: int) -> int:
    return -round_down(-milliseconds, period)


def get_utc_offsets(times: NDArray[np.int64], zone: ZoneInfo) -> NDArray[np.int64]:
    """Return the offset of `zone` at each time. Only a day with a transition is looked up fully."""

    def look_up(moments: NDArray[np.int64]) -> NDArray[np.int64]:
        offsets = (to_datetime(moment, zone).utcoffset() or timedelta() for moment in moments)
        return np.array([offset // timedelta(milliseconds=1) for offset in offsets], np.int64)

    days, day_indices = np.unique(times // DAY * DAY, return_inverse=True)
    day_offsets = look_up(days)
    offsets = day_offsets[day_indices]
    has_transition = (day_offsets != look_up(days + DAY))[day_indices]
    offsets[has_transition] = look_up(times[has_transition])
    return offsets


def build_edges(start: int, end: int, step: int, zone: ZoneInfo) -> NDArray[np.int64]:
    """Return `start`, each multiple of `step` on the wall clock of `zone` after it, and `end`.

    A day has 23 to 25 hours, and the hour that is repeated when DST ends is two intervals.
    """
    period = min(step, QUARTER_HOUR)  # every UTC offset in use is a multiple of 15 minutes
    times = np.arange(round_down(start, period), end, period, dtype=np.int64)
    if step > period:
        local_times = times + get_utc_offsets(times, zone)
        is_edge = np.diff(local_times // step, prepend=0) != 0
        if step <= HOUR:
            is_edge |= local_times % step == 0
        times = times[is_edge]
    return np.concatenate([[start], times[times > start], [end]]).astype(np.int64)
