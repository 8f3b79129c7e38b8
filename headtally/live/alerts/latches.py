"""The state machine of one alert: debouncing, hysteresis, and the event of each transition.

It reads no clock, so a recording gives the same transitions at any playback speed.
"""

from __future__ import annotations

import math
import uuid
from collections import deque
from typing import Literal, TypeAlias

from headtally.live.alerts.settings import CAMERA_ALERT, AlertRule
from headtally.output.rows import Row

State: TypeAlias = Literal["firing", "cleared", "normal"]
"""`normal` is the first state of an alert that has not fired. Only MQTT receives it."""
AlertKey: TypeAlias = tuple[str, str]
"""The camera's name and the alert's."""

MIN_HOLD_FRACTION = 0.7
"""The fraction of a hold period during which the condition must be true."""

_CONDITION_FIELDS = ("zone", "on", "above", "below")
_TOLERANCE = 1e-6  # seconds; absorbs the rounding error of accumulated intervals


class HoldTimer:
    """Expires at the end of a period of at least `hold` seconds that starts and ends with the
    condition true, and in which it was true for `MIN_HOLD_FRACTION` of the time.

    An observation is valid until the next one, and for at most `hold` seconds.
    """

    def __init__(self, hold: float) -> None:
        self._hold = hold
        self._previous_time: float | None = None
        self._was_true = False
        self._elapsed = 0.0
        # The time with the condition true, minus MIN_HOLD_FRACTION of the elapsed time. A period
        # qualifies if the score is no lower at its end than at its start.
        self._score = 0.0
        self._recent_starts: deque[tuple[float, float]] = deque()  # (elapsed, score)
        self._min_start_score = math.inf  # of the starts that are at least `hold` seconds old

    def update(self, is_true: bool, now: float) -> bool:
        """Observe the condition at `now`, in seconds, and return whether the timer has expired."""
        if self._previous_time is not None:
            interval = min(max(now - self._previous_time, 0), self._hold)
            self._elapsed += interval
            self._score += interval * (self._was_true - MIN_HOLD_FRACTION)
        if is_true and not self._was_true:
            self._recent_starts.append((self._elapsed, self._score))
        self._previous_time, self._was_true = now, is_true
        latest_start = self._elapsed - self._hold + _TOLERANCE
        while self._recent_starts and self._recent_starts[0][0] <= latest_start:
            self._min_start_score = min(self._min_start_score, self._recent_starts.popleft()[1])
        return is_true and self._score + _TOLERANCE >= self._min_start_score


class Latch:
    """The alert of `rule`, or without a rule the camera's fault alert."""

    def __init__(self, rule: AlertRule | None, hold: float) -> None:
        self.rule, self.hold = rule, hold
        self.name = rule.label if rule else CAMERA_ALERT
        self.condition = {name: getattr(rule, name, None) for name in _CONDITION_FIELDS}
        self._timers = {target: HoldTimer(hold) for target in (True, False)}

    def update(self, row: Row, now: float, state: State | None) -> Row | None:
        """Return the event of the transition from `state` that `row` causes, if any."""
        if self.rule is None:
            should_fire, should_clear = row["count"] is None, row["count"] is not None
            detail, fields = row["error"] or "it is being counted", {"reason": row["error"]}
        elif (value := _get_rule_value(self.rule, row)) is None:
            # The firing timer continues, so that an unreliable camera can still raise the alert.
            self._timers[False] = HoldTimer(self.hold)
            return None
        else:
            sign = 1 if self.rule.direction == "above" else -1
            should_fire = sign * value > sign * self.rule.threshold
            should_clear = sign * value < sign * self.rule.clear_threshold
            detail, fields = f"now {value:g}", self.condition | {"value": value}

        new_state: State
        if state != "firing" and self._timers[True].update(should_fire, now):
            new_state = "firing"
        elif state in ("firing", None) and self._timers[False].update(should_clear, now):
            new_state = "cleared" if state else "normal"
        else:
            return None
        self._timers = {target: HoldTimer(self.hold) for target in self._timers}
        return _build_event(row["time"], (row["source"], self.name), new_state, detail, fields)

    def matches_event(self, event: Row) -> bool:
        """Whether `event` came from an alert with the same condition."""
        return all(event.get(name) == value for name, value in self.condition.items())


def get_alert_key(event: Row) -> AlertKey:
    return event["source"], event["alert"]


def build_cleared_event(firing_event: Row, timestamp: str, reason: str) -> Row:
    """Return the `cleared` event of an alert that ends for `reason`, and not by its value."""
    fields = {name: firing_event[name] for name in _CONDITION_FIELDS if name in firing_event}
    fields |= {"value": None, "reason": reason} if fields else {"reason": reason}
    timestamp = max(timestamp, firing_event["time"])  # both are ISO 8601 in UTC
    return _build_event(timestamp, get_alert_key(firing_event), "cleared", reason, fields)


def copy_event(event: Row) -> Row:
    """Return `event` with a new `id`, so that a receiver does not discard it as a duplicate."""
    return event | {"id": uuid.uuid4().hex}


def _get_rule_value(rule: AlertRule, row: Row) -> float | None:
    """A row that was counted before a reconfiguration may lack the rule's zone."""
    table = "zones" if rule.on == "count" else "density"
    value: float | None = row["count"] if rule.zone is None else row.get(table, {}).get(rule.zone)
    return value


def _build_event(timestamp: str, key: AlertKey, state: State, detail: str, fields: Row) -> Row:
    source, alert = key
    return {
        "type": "alert",
        "id": uuid.uuid4().hex,
        "time": timestamp,
        "source": source,
        "alert": alert,
        "state": state,
        **fields,
        "text": f"{source}: {alert} is {state} ({detail})",
    }
