"""Builds the rows and events that `watch` would store."""

import uuid
from datetime import datetime, timezone

from headtally.history.settings import HistoryConfig
from headtally.history.writer import HistoryWriter

CAMERA = "gate"
HOUR, DAY = 3600, 86400


def to_seconds(text):
    return datetime.fromisoformat(text).timestamp()


START = to_seconds("2026-03-02T00:00+00:00")  # a Monday


def format_time(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="milliseconds")


def build_row(seconds, count, source=CAMERA, **fields):
    row = {"type": "count", "time": format_time(seconds), "source": source, "count": count}
    return row | {"error": None} | fields


def build_event(seconds, state, alert="busy", source=CAMERA, **fields):
    event = {"type": "alert", "id": uuid.uuid4().hex, "time": format_time(seconds)}
    return event | {"source": source, "alert": alert, "state": state, "text": state} | fields


def store_rows(path, rows, cameras=(), events=(), **settings):
    """Store the rows, and complete the deletion of what expired."""
    with HistoryWriter(path, HistoryConfig(**settings)) as writer:
        writer.set_cameras(cameras)
        for row in rows:
            writer.add_row(row)
        for event in events:
            writer.store_alert(event)
        for _ in range(2):  # retention precedes each write
            assert writer.flush(), writer.error
    return path
