"""A queue and a sender thread for each sink, so that a slow sink blocks nothing else."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque

from headtally.live.alerts.latches import AlertKey, get_alert_key
from headtally.live.alerts.sinks import MessageRejectedError, Sink
from headtally.live.alerts.store import Store
from headtally.output.rows import Row

MAX_QUEUED_MESSAGES = 10_000
"""The limit for each sink's rows, and for its alerts."""
TABLE_PREFIX = "outbox:"

_MAX_RETRY_DELAY = 5.0  # seconds
_LOG_INTERVAL = 60.0

_log = logging.getLogger(__name__)


class Outbox:
    """Alerts are stored, have priority, keep their order and are retried. Rows are tried once."""

    def __init__(self, sink: Sink, store: Store, max_queued: int = MAX_QUEUED_MESSAGES) -> None:
        self.sink = sink
        self._store, self._max_queued = store, max_queued
        self._table = TABLE_PREFIX + sink.name
        self._alerts: dict[str, Row] = store.tables[self._table]  # by id, until delivered
        self._rows: deque[Row] = deque()
        self._in_flight: Row | None = None
        self._replaced_sinks: list[Sink] = []
        self._dropped = {"alert": 0, "count": 0}
        self._error: str | None = None
        self._is_accepting, self._closed = True, False
        self._last_logged: dict[str, float] = {}
        self._condition = threading.Condition(store.lock)
        threading.Thread(target=self._run_sender, args=(sink,), daemon=True).start()

    def put(self, message: Row) -> None:
        with self._condition:
            if not (self._is_accepting and self.sink.accepts(message)):
                return
            if message["type"] == "count":
                self._rows.append(message)
                if len(self._rows) > self._max_queued:
                    self._record_drop(self._rows.popleft(), "the queue is full")
            else:
                self._store.put(self._table, message["id"], message)
                if len(self._alerts) > self._max_queued:
                    self._drop_superseded_alert()
            self._condition.notify_all()

    def replace_sink(self, sink: Sink) -> None:
        """Deliver to `sink` from the next attempt on. The queue is kept."""
        with self._condition:
            self._replaced_sinks.append(self.sink)
            self.sink = sink
            self._condition.notify_all()

    def stop_accepting(self) -> None:
        """Ignore all further calls of `put`."""
        self._is_accepting = False

    def list_queued_keys(self) -> set[AlertKey]:
        with self._condition:
            return set(map(get_alert_key, self._alerts.values()))

    def get_status(self) -> Row:
        with self._condition:
            return {
                "name": self.sink.name,
                "queued": len(self._alerts) + self._count_undelivered_rows(),
                "dropped": dict(self._dropped),
                "error": self._error,
            }

    def close(self, deadline: float, *, is_removed: bool = False) -> None:
        """Deliver until `deadline` (`time.monotonic`). Remaining alerts stay in the store,
        unless the sink `is_removed`."""
        with self._condition:
            self._condition.wait_for(
                lambda: not (self._alerts or self._count_undelivered_rows()),
                deadline - time.monotonic(),
            )
            self._closed = True
            self._condition.notify_all()
            self._dropped["count"] += self._count_undelivered_rows()
            if is_removed:
                for event_id in list(self._alerts):
                    self._store.delete(self._table, event_id)
                    self._dropped["alert"] += 1
            sinks = [*self._replaced_sinks, self.sink]
            self._replaced_sinks = []
        if any(self._dropped.values()):
            _log.warning("%s: in total, %s", self.sink.name, self._describe_drops())
        if self._alerts:
            _log.warning("%s: %d alerts are not delivered yet", self.sink.name, len(self._alerts))
        for sink in sinks:
            sink.close(is_removed or sink.destination != self.sink.destination)

    def _count_undelivered_rows(self) -> int:
        return len(self._rows) + bool(self._in_flight and self._in_flight["type"] == "count")

    def _run_sender(self, sink: Sink) -> None:
        sink.start()
        retry_delay = 0.1
        while True:
            with self._condition:
                self._condition.wait_for(
                    lambda: self._closed or self._replaced_sinks or self._alerts or self._rows
                )
                if self._closed:
                    return
                sink, replaced_sinks, self._replaced_sinks = self.sink, self._replaced_sinks, []
                if not replaced_sinks:
                    message = next(iter(self._alerts.values()), None) or self._rows.popleft()
                    self._in_flight = message
            if replaced_sinks:
                # Close first: both sinks may use the same MQTT client ID and topics.
                for replaced_sink in replaced_sinks:
                    replaced_sink.close(replaced_sink.destination != sink.destination)
                sink.start()
            elif self._send_message(sink, message):
                retry_delay = 0.1
            else:
                retry_delay = min(2 * retry_delay, _MAX_RETRY_DELAY)
                with self._condition:
                    self._condition.wait_for(
                        lambda: self._closed or self._replaced_sinks, retry_delay
                    )

    def _send_message(self, sink: Sink, message: Row) -> bool:
        """Make one attempt. Return False if `message` must be retried."""
        is_alert, failure = message["type"] == "alert", None
        if is_alert:
            # Otherwise a kill could lose the state of an alert that a sink has seen firing.
            self._store.wait_for_commit()
        try:
            sink.deliver(message)
        except Exception as error:  # no sink error may terminate the sender thread
            failure = error
        with self._condition:
            self._in_flight, self._error = None, str(failure) if failure else None
            self._condition.notify_all()
            if self._closed or (is_alert and sink.destination != self.sink.destination):
                return False
            if failure and is_alert and not isinstance(failure, MessageRejectedError):
                self._log_throttled("retry", f"{failure}; the alert will be retried")
                return False
            if is_alert:
                self._store.delete(self._table, message["id"])
            if failure:
                self._record_drop(message, str(failure))
            return True

    def _drop_superseded_alert(self) -> None:
        """Drop the oldest event that is not an alert's last, so that each final state arrives."""
        events = self._alerts.values()
        last_events = {get_alert_key(event): event for event in events}
        for event in events:
            if event is not last_events[get_alert_key(event)] and event is not self._in_flight:
                self._store.delete(self._table, event["id"])
                self._record_drop(event, "the queue is full")
                return

    def _record_drop(self, message: Row, reason: str) -> None:
        self._dropped[message["type"]] += 1
        self._log_throttled(message["type"], f"{reason}; so far, {self._describe_drops()}")

    def _describe_drops(self) -> str:
        return "{count} rows and {alert} alerts were dropped".format(**self._dropped)

    def _log_throttled(self, topic: str, text: str) -> None:
        now = time.monotonic()
        if now - self._last_logged.get(topic, -_LOG_INTERVAL) >= _LOG_INTERVAL:
            self._last_logged[topic] = now
            _log.warning("%s: %s", self.sink.name, text)
