"""Times, durations and numbers as the report shows them."""

from __future__ import annotations

from dataclasses import dataclass
from zoneinfo import ZoneInfo

from headtally.history.times import DAY, HOUR, MINUTE, SECOND, to_datetime


@dataclass(frozen=True)
class Clock:
    time_zone: ZoneInfo
    is_elapsed: bool = False
    """Whether times are from the start of a recording."""

    def format_date(self, time: int) -> str:
        moment = to_datetime(time, self.time_zone)
        return f"{moment:%a} {moment.day} {moment:%b %Y}"

    def format_time_of_day(self, time: int) -> str:
        return f"{to_datetime(time, self.time_zone):%H:%M:%S}"

    def format_time(self, time: int) -> str:
        if self.is_elapsed:
            return f"{time // HOUR}:{time // MINUTE % 60:02}:{time // SECOND % 60:02}"
        return f"{self.format_date(time)}, {self.format_time_of_day(time).removesuffix(':00')}"

    def format_range(self, start: int, end: int) -> str:
        if not self.is_elapsed and all(map(self._is_midnight, (start, end))):
            return " to ".join(dict.fromkeys(map(self.format_date, (start, end - 1))))
        first, last = self.format_time(start), self.format_time(end)
        return f"{first} to {last.removeprefix(f'{self.format_date(start)}, ')}"

    def format_cell(self, time: int | None) -> str:
        """For CSV: ISO 8601 with the UTC offset, or elapsed seconds."""
        if time is None:
            return ""
        if self.is_elapsed:
            return f"{time / SECOND:.3f}"
        return to_datetime(time, self.time_zone).isoformat(timespec="seconds")

    def _is_midnight(self, time: int) -> bool:
        return self.format_time_of_day(time) == "00:00:00"


def format_duration(milliseconds: float) -> str:
    """Return the two largest units, such as `3 h 20 min`. Days are used from four days on."""
    remainder = max(0, round(milliseconds / SECOND)) * SECOND
    parts: list[str] = []
    units = [(DAY, "d"), (HOUR, "h"), (MINUTE, "min"), (SECOND, "s")]
    for length, unit in units[0 if remainder >= 4 * DAY else 1 :]:
        amount, remainder = divmod(remainder, length)
        if amount or parts:
            parts.append(f"{amount} {unit}" if amount else "")
    return " ".join(parts[:2]).strip() or "0 s"


def format_share(part: float, whole: float) -> str:
    """A share is shown as 0% or 100% only if it is exactly that."""
    percentage = min(100.0, 100 * part / whole) if whole else 0.0
    if 0 < percentage < 0.1:
        return "under 0.1%"
    return f"{percentage:.0f}%" if percentage in (0, 100) else f"{min(percentage, 99.9):.1f}%"
