"""The MQTT sink. Rows go to `TOPIC/CAMERA/count`, and alerts to `TOPIC/CAMERA/alerts/ALERT`."""

from __future__ import annotations

import json
import socket
import ssl
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from headtally.geometry.zones import Zone
from headtally.live.alerts import topics
from headtally.live.alerts.latches import AlertKey, get_alert_key
from headtally.live.alerts.settings import CameraSettings, MqttConfig
from headtally.live.alerts.sinks import Sink
from headtally.live.alerts.snapshots import Snapshots
from headtally.live.alerts.store import Store
from headtally.live.alerts.tls import create_tls_context, describe_connection_error
from headtally.output.rows import Row

TOPIC_TABLE = "retained_topics"
"""The store's table of the topics that may have a retained message."""

_KEEPALIVE = 15  # seconds
_ACKNOWLEDGEMENT_TIMEOUT = 30.0
_CONNECT_TIMEOUT = 5.0
_CLOSE_TIMEOUT = 2.0
_MIN_RECONNECT_DELAY, _MAX_RECONNECT_DELAY = 0.5, 5.0
_POLL_INTERVAL = 0.1


@dataclass(frozen=True)
class RetainedState:
    """What the broker's retained messages must describe."""

    cameras: Sequence[CameraSettings]
    zones: Mapping[str, Sequence[Zone]]
    last_events: Sequence[Row]
    queued_keys: set[AlertKey]
    """The alerts with undelivered events. Their topics are left to `deliver`, to keep the order."""


class MqttSink(Sink):
    """A thread keeps the connection, and keeps the retained messages equal to `get_state()`."""

    name = "mqtt"

    def __init__(
        self,
        settings: MqttConfig,
        store: Store,
        snapshots: Snapshots,
        get_state: Callable[[], RetainedState],
    ) -> None:
        self._settings, self._store, self._snapshots = settings, store, snapshots
        self._get_state = get_state
        self._port = settings.port or (8883 if settings.tls else 1883)
        self.destination = f"{settings.host}:{self._port}/{settings.topic}"
        self._tls_context = create_tls_context(settings.ca_file) if settings.tls else None
        self._connection: _Connection | None = None
        self._connection_error = "the broker does not respond"
        self._lock = threading.Lock()  # orders the retained publications of the two threads
        self._connection_attempted, self._closed = threading.Event(), threading.Event()
        self._is_removed = False
        self._thread = threading.Thread(target=self._run_connections, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def accepts(self, message: Row) -> bool:
        return True

    def deliver(self, message: Row) -> None:
        self._connection_attempted.wait(_CONNECT_TIMEOUT)
        if (connection := self._connection) is None:
            raise OSError(self._connection_error)
        prefix, source = self._settings.topic, message["source"]
        if message["type"] == "count":
            return connection.publish(
                topics.build_topic(prefix, source, "count"), json.dumps(message)
            )
        topic = topics.build_alert_topic(prefix, get_alert_key(message))
        with self._lock:
            self._publish_retained(connection, {topic: json.dumps(message)})
        if jpeg := self._snapshots.read(message.get("snapshot", "")):
            with suppress(OSError):  # a broker's size limit must not block the alerts
                connection.publish(topics.build_topic(prefix, source, "snapshot"), jpeg)
        return None

    def close(self, is_removed: bool = False) -> None:
        self._is_removed = is_removed
        self._closed.set()
        if self._connection:
            self._thread.join(_CLOSE_TIMEOUT)
        if connection := self._connection:
            connection.close()

    def _run_connections(self) -> None:
        settings = self._settings
        # With a constant ID, the broker ends a half-open connection at the next connect. Without
        # one, it would publish that connection's will, `offline`, after the new `online`.
        camera_names = sorted(camera.name for camera in self._get_state().cameras)
        client_id = settings.client_id or topics.build_identifier(
            socket.gethostname(), settings.topic, *camera_names
        )
        delay = _MIN_RECONNECT_DELAY
        while not self._closed.is_set():
            connection = _Connection(settings, client_id, self._tls_context)
            try:
                connection.connect(settings.host, self._port)
                delay = _MIN_RECONNECT_DELAY
                self._maintain_connection(connection)
            except (OSError, UnicodeError) as error:  # an invalid host name is a UnicodeError
                self._connection_error = str(error)
            finally:
                self._connection = None
                self._connection_attempted.set()
                connection.close()
            self._closed.wait(delay)
            delay = min(2 * delay, _MAX_RECONNECT_DELAY)

    def _maintain_connection(self, connection: _Connection) -> None:
        """Return when the sink is closed, or raise `OSError` when the connection is lost."""
        if self._closed.is_set():
            return
        status_topic = topics.build_status_topic(self._settings.topic)
        revision = None
        connection.publish_retained({status_topic: "online"})
        self._connection = connection
        self._connection_attempted.set()
        while not self._closed.is_set():
            connection.check_open()
            if revision != self._store.revision:
                revision = self._store.revision
                self._synchronize_retained(connection)
            self._closed.wait(_POLL_INTERVAL)
        connection.publish_retained({status_topic: "offline"})
        self._synchronize_retained(connection)

    def _synchronize_retained(self, connection: _Connection) -> None:
        """Publish what a restarted broker may have lost, and delete obsolete topics."""
        prefix = self._settings.topic
        with self._lock:
            with self._store.lock:
                state = self._get_state()
                payloads = dict.fromkeys(self._store.tables[TOPIC_TABLE], "")
            if not self._is_removed:
                for camera in state.cameras if self._settings.home_assistant else ():
                    zones = state.zones.get(camera.name, ())
                    payloads |= topics.build_discovery_messages(self._settings, camera, zones)
                for event in state.last_events:
                    topic = topics.build_alert_topic(prefix, get_alert_key(event))
                    payloads[topic] = json.dumps(event)
                for key in state.queued_keys:
                    payloads.pop(topics.build_alert_topic(prefix, key), None)
            self._publish_retained(connection, payloads)

    def _publish_retained(self, connection: _Connection, payloads: Mapping[str, str]) -> None:
        """Publish `payloads` by topic, and record the topics. An empty payload deletes one."""
        known_topics = self._store.tables[TOPIC_TABLE]
        for topic, payload in payloads.items():
            if payload and topic not in known_topics:
                self._store.put(TOPIC_TABLE, topic, True)
        self._store.wait_for_commit()
        connection.publish_retained(payloads)
        for topic, payload in payloads.items():
            if not payload:
                self._store.delete(TOPIC_TABLE, topic)


class _Connection:
    """One network connection. Paho's own reconnection would retransmit messages out of order."""

    def __init__(
        self, settings: MqttConfig, client_id: str, tls_context: ssl.SSLContext | None
    ) -> None:
        self._retained_payloads: dict[str, str] = {}  # acknowledged on this connection
        self._error: str | None = None
        self._responded = threading.Event()
        self._client = client = Client(
            CallbackAPIVersion.VERSION2, client_id, reconnect_on_failure=False
        )
        client.username_pw_set(settings.username, settings.password)
        if tls_context:
            client.tls_set_context(tls_context)
        client.will_set(topics.build_status_topic(settings.topic), "offline", qos=1, retain=True)
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect

    def connect(self, host: str, port: int) -> None:
        try:
            self._client.connect(host, port, _KEEPALIVE)
        except OSError as error:
            raise OSError(describe_connection_error(error)) from error
        self._client.loop_start()
        if not self._responded.wait(_KEEPALIVE):
            raise OSError("the broker does not respond; check port and tls")
        self.check_open()

    def check_open(self) -> None:
        if self._error:
            raise OSError(self._error)

    def publish(self, topic: str, payload: str | bytes) -> None:
        """Publish at QoS 0, and block until the message is written."""
        self._wait_for_publications([self._client.publish(topic, payload)])

    def publish_retained(self, payloads: Mapping[str, str]) -> None:
        """Publish the changed payloads at QoS 1, and block until all are acknowledged."""
        self.check_open()
        self._wait_for_publications(
            [
                self._client.publish(topic, payload, qos=1, retain=True)
                for topic, payload in payloads.items()
                if self._retained_payloads.get(topic) != payload
            ]
        )
        self._retained_payloads |= payloads

    def close(self) -> None:
        self._error = self._error or "the connection was closed"
        self._client.disconnect()
        # Break the reference cycle, which would keep the sockets open until garbage collection.
        self._client.on_connect = self._client.on_disconnect = None

    def _wait_for_publications(self, publications: Sequence[Any]) -> None:
        for publication in publications:
            deadline = time.monotonic() + _ACKNOWLEDGEMENT_TIMEOUT
            try:
                while not publication.is_published():
                    if time.monotonic() > deadline:
                        self._error = "the broker does not acknowledge messages"
                    self.check_open()
                    publication.wait_for_publish(_POLL_INTERVAL)
            except RuntimeError as error:  # Paho's report of a lost connection
                raise OSError(self._error or str(error)) from error

    def _on_connect(self, _client: Client, _data: Any, _flags: Any, reason: Any, _: Any) -> None:
        if reason.is_failure:
            self._error = f"the broker refuses the connection: {reason}"
        self._responded.set()

    def _on_disconnect(self, *_: Any) -> None:
        hint = "" if self._responded.is_set() else "; check port and tls"
        self._error = self._error or f"the connection to the broker was lost{hint}"
        self._responded.set()
