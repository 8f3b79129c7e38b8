"""The `[history]` table of `cameras.toml`, and the location of the database."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from headtally.errors import HeadtallyError
from headtally.history.times import MAX_DAYS, get_time_zone

STATE_VARIABLE = "STATE_DIRECTORY"
"""systemd sets this environment variable for a unit that has a `StateDirectory`."""


@dataclass(frozen=True)
class HistoryConfig:
    enabled: bool = True
    path: str | None = None
    time_zone: str | None = None
    """An IANA name, which sets where days start. By default the machine's."""
    raw_days: int = 2
    minute_days: int = 35
    hour_days: int = 1100
    frames: bool = False
    frame_every: float = 600.0
    frame_days: int = 7

    def __post_init__(self) -> None:
        if not 1 <= self.raw_days <= self.minute_days <= self.hour_days <= MAX_DAYS:
            raise ValueError(
                f"expected 1 <= raw_days <= minute_days <= hour_days <= {MAX_DAYS}, "
                f"not {self.raw_days}, {self.minute_days} and {self.hour_days}"
            )
        if not 1 <= self.frame_days <= MAX_DAYS:
            raise ValueError(f"frame_days must be from 1 to {MAX_DAYS}, not {self.frame_days}")
        if not 1 <= self.frame_every <= 86400:
            raise ValueError(f"frame_every must be from 1 to 86400, not {self.frame_every:g}")
        if self.path is not None and not self.path.strip():
            raise ValueError("path is empty")
        if self.time_zone is not None:
            try:
                get_time_zone(self.time_zone)
            except HeadtallyError as error:
                raise ValueError(str(error)) from error


def get_database_path(config_path: Path, settings: HistoryConfig) -> Path:
    """Return `settings.path`, or by default `NAME.history/history.db` for the file `NAME.toml`.

    The default is under `$STATE_DIRECTORY` if that is set, and otherwise beside the file.
    """
    if settings.path is not None:
        return config_path.parent / settings.path
    parent = os.environ.get(STATE_VARIABLE, "").split(os.pathsep)[0] or config_path.parent
    return Path(parent) / f"{config_path.stem}.history" / "history.db"
