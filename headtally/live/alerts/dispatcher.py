"""Derives alerts from rows, and delivers both to the sinks.

The store has each alert's last event, which is its state. A transition and its entry in each
sink's queue are committed together, so a kill at any time neither loses nor reorders one.
"""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path

from headtally.errors import HeadtallyError
from headtally.geometry.zones import Zone
from headtally.live.alerts.latches import (
    AlertKey,
    Latch,
    build_cleared_event,
    copy_event,
    get_alert_key,
)
from headtally.live.alerts.mqtt import TOPIC_TABLE, MqttSink, RetainedState
from headtally.live.alerts.outbox import TABLE_PREFIX, Outbox
from headtally.live.alerts.settings import WatchSettings
from headtally.live.alerts.sinks import HistorySink, JsonLinesSink, Sink, WebhookSink
from headtally.live.alerts.snapshots import Snapshots
from headtally.live.alerts.store import Store, Tables
from headtally.live.alerts.tls import create_tls_context
from headtally.media.images import Pixels
from headtally.output.rows import Row

MAX_RECENT_EVENTS = 100
STATE_FILE_NAME = "alerts.db"

_REMOVED_SINK_TIMEOUT = 5.0  # seconds
_STATE_TABLE, _RECENT_TABLE, _DESTINATION_TABLE = "last_events", "recent_events", "destinations"

_log = logging.getLogger(__name__)


class Dispatcher:
    """Thread-safe. Without a `state_directory`, nothing is stored.

    `store_alert` must block until the event is committed, and ignore a repeated `id`.
    """

    def __init__(
        self,
        config: WatchSettings,
        zones: Mapping[str, Sequence[Zone]],
        state_directory: Path | None,
        store_alert: Callable[[Row], object] | None = None,
    ) -> None:
        self._store = Store(state_directory and state_directory / STATE_FILE_NAME)
        self._snapshots = Snapshots(state_directory and state_directory / "snapshots")
        self._store_alert = store_alert
        self._cameras, self._zones, self._mqtt_settings = config.cameras, zones, config.mqtt
        self._latches: dict[str, dict[str, Latch]] = {}
        self._outboxes: dict[str, Outbox] = {}
        self._last_row_times: dict[str, str] = {}
        self._reconfigure_lock = threading.Lock()
        self._store.check_version()
        sinks = self._open_sinks(config)
        with self._store.lock:  # no sink may act before the stored state is restored
            self._update_latches()
            self._outboxes = {sink.name: Outbox(sink, self._store) for sink in sinks}
            self._store.start(self._restore_state)
            self._announce_firing_alerts()

    @property
    def events(self) -> deque[Row]:
        """The latest `firing` and `cleared` events, newest first."""
        with self._store.lock:
            return deque(reversed(self._store.tables[_RECENT_TABLE].values()))

    def publish(self, row: Row, now: float, image: Pixels | None = None) -> list[Row]:
        """Queue `row` and the events that it causes, and return those. Performs no blocking I/O.

        `now` is in seconds on the camera's own clock. `image` is the frame, for snapshots.
        """
        events = []
        with self._store.lock:
            self._last_row_times[row["source"]] = row["time"]
            self._queue_message(row)
            for latch in self._latches.get(row["source"], {}).values():
                state = self._get_last_event((row["source"], latch.name)).get("state")
                if (event := latch.update(row, now, state)) is None:
                    continue
                has_snapshot = latch.rule and latch.rule.snapshot and event["state"] == "firing"
                if has_snapshot and image is not None:
                    event["snapshot"] = self._snapshots.add(event["id"], image)
                self._emit_event(event)
                events.append(event)
        return events

    def update_alerts(self, config: WatchSettings, zones: Mapping[str, Sequence[Zone]]) -> None:
        """Apply changed cameras, zones and alerts. Opens no sink, so it cannot fail."""
        with self._store.lock:
            self._cameras, self._zones = config.cameras, zones
            self._update_latches()
            self._clear_obsolete_alerts()
            self._store.notify_change()  # the MQTT sink then publishes the new entities

    def reconfigure(self, config: WatchSettings, zones: Mapping[str, Sequence[Zone]]) -> None:
        """Apply changed cameras, alerts and sinks, and reopen the JSON lines file.

        Raises `HeadtallyError`, and changes nothing, if a sink cannot be opened.
        """
        with self._reconfigure_lock:
            sinks = {sink.name: sink for sink in self._open_sinks(config)}
            with self._store.lock:
                is_mqtt_unchanged = config.mqtt == self._mqtt_settings
                self._mqtt_settings = config.mqtt
                self.update_alerts(config, zones)
                removed_names = [name for name in self._outboxes if name not in sinks]
                for name in removed_names:
                    for event in self._list_firing_events():
                        self._outboxes[name].put(_clear_now(event, "the sink was removed"))
                for name, sink in sinks.items():
                    outbox = self._outboxes.get(name)
                    if outbox is None:
                        self._outboxes[name] = Outbox(sink, self._store)
                    elif name != "mqtt" or not is_mqtt_unchanged or outbox.get_status()["error"]:
                        outbox.replace_sink(sink)
                self._announce_firing_alerts()
                removed_outboxes = [self._outboxes[name] for name in removed_names]
                for outbox in removed_outboxes:
                    outbox.stop_accepting()
            deadline = time.monotonic() + _REMOVED_SINK_TIMEOUT
            for outbox in removed_outboxes:
                outbox.close(deadline, is_removed=True)
                with self._store.lock:
                    del self._outboxes[outbox.sink.name]
                    self._store.delete(_DESTINATION_TABLE, outbox.sink.name)

    def end_camera(self, camera_name: str, reason: str) -> None:
        """Clear the camera's firing alerts, at the time of its last row."""
        with self._store.lock:
            for event in self._list_firing_events():
                if event["source"] == camera_name:
                    timestamp = self._last_row_times.get(camera_name) or event["time"]
                    self._emit_event(build_cleared_event(event, timestamp, reason))

    def list_alerts(self, camera_name: str) -> list[Row]:
        """Return the condition and the state of each alert. The fault alert is the last."""
        with self._store.lock:
            latches = list(self._latches.get(camera_name, {}).values())
            events = [self._get_last_event((camera_name, latch.name)) for latch in latches]
        alerts = [
            {
                "name": latch.name,
                "kind": "threshold" if latch.rule else "fault",
                "firing": event.get("state") == "firing",
                "since": event.get("time"),
                **latch.condition,
            }
            for latch, event in zip(latches, events, strict=True)
        ]
        return sorted(alerts, key=lambda alert: alert["kind"] == "fault")

    def list_sinks(self) -> list[Row]:
        """Return each sink's `name`, `queued` messages, `dropped` messages and last `error`."""
        with self._store.lock:
            return [outbox.get_status() for outbox in self._outboxes.values()]

    def read_snapshot(self, name: str) -> bytes | None:
        """Return the JPEG that an event's `snapshot` names, or None for any other text."""
        return self._snapshots.read(name)

    def close(self, deadline: float) -> None:
        """Deliver until `deadline` (`time.monotonic`). The remaining alerts stay stored."""
        with self._reconfigure_lock:
            for outbox in self._outboxes.values():
                outbox.close(deadline)
            self._snapshots.close()
            self._store.close()

    def _open_sinks(self, config: WatchSettings) -> list[Sink]:
        sinks: list[Sink] = [HistorySink(self._store_alert)] if self._store_alert else []
        if config.webhook:
            sinks.append(WebhookSink(config.webhook, self._snapshots))
        if config.mqtt:
            sinks.append(
                MqttSink(config.mqtt, self._store, self._snapshots, self._get_retained_state)
            )
        if config.jsonl:  # last, because no later failure may leave its file open
            sinks.append(JsonLinesSink(config.jsonl))
        return sinks

    def _get_retained_state(self) -> RetainedState:
        with self._store.lock:
            return RetainedState(
                self._cameras,
                self._zones,
                list(self._store.tables[_STATE_TABLE].values()),
                self._outboxes["mqtt"].list_queued_keys() if "mqtt" in self._outboxes else set(),
            )

    def _get_last_event(self, key: AlertKey) -> Row:
        """Return an empty dictionary for an alert that has no state yet."""
        event: Row = self._store.tables[_STATE_TABLE].get(json.dumps(key), {})
        return event

    def _list_firing_events(self) -> list[Row]:
        events = self._store.tables[_STATE_TABLE].values()
        return [event for event in events if event["state"] == "firing"]

    def _queue_message(self, message: Row) -> None:
        for outbox in self._outboxes.values():
            outbox.put(message)

    def _emit_event(self, event: Row) -> None:
        self._store.put(_STATE_TABLE, json.dumps(get_alert_key(event)), event)
        self._queue_message(event)
        if event["state"] != "normal":
            self._add_recent_event(event)
            _log.info("alert: %s", event["text"])

    def _add_recent_event(self, event: Row) -> None:
        self._store.put(_RECENT_TABLE, event["id"], event)
        if len(recent_events := self._store.tables[_RECENT_TABLE]) > MAX_RECENT_EVENTS:
            self._store.delete(_RECENT_TABLE, next(iter(recent_events)))

    def _update_latches(self) -> None:
        """An unchanged alert keeps its latch, and so its running timers."""
        previous_latches, self._latches = self._latches, {}
        for camera in self._cameras:
            latches = self._latches[camera.name] = {}
            for rule in (None, *camera.alerts):
                latch = Latch(rule, rule.hold if rule else camera.fault_hold)
                previous = previous_latches.get(camera.name, {}).get(latch.name, latch)
                is_unchanged = (previous.rule, previous.hold) == (latch.rule, latch.hold)
                latches[latch.name] = previous if is_unchanged else latch

    def _clear_obsolete_alerts(self) -> None:
        for key, event in list(self._store.tables[_STATE_TABLE].items()):
            latches = self._latches.get(event["source"])
            if latches is None:
                reason = "the camera was removed"
            elif event["alert"] not in latches:
                reason = "the alert was removed or edited"
            elif not latches[event["alert"]].matches_event(event):
                reason = "the alert was edited"
            else:
                continue
            if event["state"] == "firing":
                self._emit_event(_clear_now(event, reason))
            self._store.delete(_STATE_TABLE, key)

    def _announce_firing_alerts(self) -> None:
        """Send the firing alerts to each new destination, which will receive their `cleared`."""
        for name, outbox in self._outboxes.items():
            previous_destination = self._store.tables[_DESTINATION_TABLE].get(name)
            if previous_destination != outbox.sink.destination:
                for event in self._list_firing_events():
                    # An edited sink may have the same receiver, which recognises the `id`. A sink
                    # that was removed and added again has received a `cleared` since.
                    outbox.put(event if previous_destination else copy_event(event))
                self._store.put(_DESTINATION_TABLE, name, outbox.sink.destination)

    def _restore_state(self, tables: Tables) -> None:
        """Merge the previous run's state. If the file was locked, this run already has events."""
        self._restore_queues(tables)
        current_events = list(self._store.tables[_RECENT_TABLE].values())
        self._store.tables[_RECENT_TABLE].clear()
        for event in (*tables[_RECENT_TABLE].values(), *current_events):
            self._add_recent_event(event)
        for topic in tables[TOPIC_TABLE]:
            self._store.put(TOPIC_TABLE, topic, True)
        for name, destination in tables[_DESTINATION_TABLE].items():
            if name not in self._outboxes:
                self._store.delete(_DESTINATION_TABLE, name)
            elif name not in self._store.tables[_DESTINATION_TABLE]:
                self._store.put(_DESTINATION_TABLE, name, destination)

        queued_keys = {
            get_alert_key(event)
            for name in self._outboxes
            for event in tables[TABLE_PREFIX + name].values()
        }
        for key, stored_event in tables[_STATE_TABLE].items():
            alert_key = get_alert_key(stored_event)
            if not (event := self._get_last_event(alert_key)):
                self._store.put(_STATE_TABLE, key, stored_event)
            elif event["state"] != "firing" and stored_event["state"] == "firing":
                self._emit_event(_clear_now(stored_event, "its cause ended during a restart"))
            elif event["state"] == "firing" and alert_key in queued_keys:
                self._emit_event(copy_event(event))  # it must arrive after the restored events
        self._clear_obsolete_alerts()

    def _restore_queues(self, tables: Tables) -> None:
        for table, events in list(tables.items()):
            if not table.startswith(TABLE_PREFIX):
                continue
            name = table.removeprefix(TABLE_PREFIX)
            for event_id, event in events.items():
                if name in self._outboxes:
                    self._outboxes[name].put(event)
                else:
                    self._store.delete(table, event_id)
            if events and name not in self._outboxes:
                _log.warning("%s was removed; its %d queued alerts were dropped", name, len(events))


def check_outputs(config: WatchSettings, state_directory: Path | None) -> None:
    """Raise `HeadtallyError` if an output is unusable. Creates no file and opens no connection."""
    if config.jsonl and config.jsonl.path != "-":
        _check_writable(Path(config.jsonl.path))
    for settings in (config.mqtt, config.webhook):
        if settings and settings.ca_file is not None:
            create_tls_context(settings.ca_file)
    if state_directory is not None:
        _check_writable(state_path := state_directory / STATE_FILE_NAME)
        _check_writable(state_path.with_name(f"{state_path.name}-journal"))
        Store(state_path).check_version()


def _check_writable(path: Path) -> None:
    existing_path = next(filter(os.path.exists, (path, *path.absolute().parents)))
    if existing_path is path and path.is_dir():
        raise HeadtallyError(f"cannot write to {path}: it is a directory")
    if existing_path is not path and not existing_path.is_dir():
        raise HeadtallyError(f"cannot write to {path}: {existing_path} is not a directory")
    if not os.access(existing_path, os.W_OK):
        raise HeadtallyError(f"cannot write to {path}: {existing_path} is not writable")


def _clear_now(firing_event: Row, reason: str) -> Row:
    timestamp = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    return build_cleared_event(firing_event, timestamp, reason)
