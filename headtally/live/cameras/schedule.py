"""When a camera gives its next row."""

from __future__ import annotations

import math

from headtally.live.cameras.feed import Feed
from headtally.live.config import Camera

_POLL_INTERVAL = 0.02  # seconds between polls for an overdue frame
_RECOVERY_POLL_INTERVAL = 0.25
_MAX_BATCH_WAIT = 0.2


class Schedule:
    """A row is due each `every` seconds, and when the camera dies or recovers.

    Another follows `fault_hold` after either, so that the camera's alert does not wait for `every`.
    Times are those of `time.monotonic`.
    """

    def __init__(self, feed: Feed, first_due: float) -> None:
        self._feed, self._due = feed, first_due
        self._is_reported_dead, self._follow_up = False, math.inf
        self._not_before, self._has_started = -math.inf, False

    def get_delay(self, now: float) -> float:
        """Return the seconds until the schedule must be checked again, or 0 if a row is due."""
        if now < self._not_before:
            return self._not_before - now
        is_dead, due = now > self._feed.deadline, min(self._due, self._follow_up)
        if now >= due or is_dead != self._is_reported_dead:
            return 0 if self._feed.has_update(due) else _POLL_INTERVAL
        state_delay = _RECOVERY_POLL_INTERVAL if is_dead else self._feed.deadline - now + 1e-3
        return min(due - now, state_delay)

    def is_just_due(self, now: float) -> bool:
        """Whether the other cameras of a batch should still wait for this one's frame."""
        return 0 <= now - self._due < _MAX_BATCH_WAIT

    def postpone(self, now: float) -> None:
        """Record that the received packets did not complete a frame."""
        self._not_before = now + _POLL_INTERVAL

    def record_row(self, camera: Camera, now: float, is_dead: bool) -> int:
        """Schedule the next row, and return the number of rows that were missed."""
        is_dead &= now > self._feed.deadline  # a brief connection error adds no rows
        if now >= self._follow_up:
            self._follow_up = math.inf
        if is_dead != self._is_reported_dead and camera.every > 1:
            self._follow_up = now + camera.fault_hold + _RECOVERY_POLL_INTERVAL
        self._is_reported_dead = is_dead
        if now < self._due:
            return 0
        elapsed_intervals = max(1, round((now - self._due) / camera.every))
        self._due += elapsed_intervals * camera.every
        has_started, self._has_started = self._has_started, True
        return elapsed_intervals - 1 if has_started else 0
