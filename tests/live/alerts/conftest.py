import json
import os
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from devtools import rig
from headtally.live.alerts import store
from headtally.live.alerts.dispatcher import Dispatcher
from headtally.live.alerts.settings import AlertRule

BUSY_RULE = AlertRule(above=10, hold=0, name="busy")


class Webhook:
    """Records each message that it answers with 200. It can be stopped and started again."""

    def __init__(self, tls_context=None):
        self.messages, self.get_status = [], lambda message: 200
        self._port, self._tls_context, self._server = rig.find_free_port(), tls_context, None
        self.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{self._port}/s3cret"

    def start(self):
        webhook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                with suppress(ValueError, OSError):  # the client may be killed
                    message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                    if (status := webhook.get_status(message)) == 200:
                        webhook.messages.append(message)
                    self.send_response_only(status)
                    self.send_header("Location", "/elsewhere")
                    self.end_headers()

        self._server = server = ThreadingHTTPServer(("127.0.0.1", self._port), Handler)
        if self._tls_context:
            server.socket = self._tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def list_states(self):
        return [message["state"] for message in self.messages]


class Broker:
    """Mosquitto on loopback. It can be stopped and started again."""

    def __init__(self, stack, directory):
        self._stack, self._directory, self._process = stack, directory, None
        self.port = rig.find_free_port()

    def start(self, extra_settings=""):
        path = self._directory / f"mosquitto-{self.port}.conf"
        user = "user root\n" if os.getuid() == 0 else ""  # `nobody` cannot use the directory
        path.write_text(
            f"{user}allow_anonymous true\nlistener {self.port} 127.0.0.1\n{extra_settings}"
        )
        command = [rig.find_program("mosquitto"), "-c", path]
        self._process = self._stack.enter_context(
            rig.start_process(command, stderr=subprocess.DEVNULL)
        )
        rig.wait_until(lambda: rig.is_listening(self.port))

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def subscribe(self, topic="#", persistent=False, stack=None):
        """Return a list to which each received (topic, payload) is appended."""
        messages, subscribed = [], threading.Event()
        client_id = "subscriber" if persistent else ""
        client = Client(CallbackAPIVersion.VERSION2, client_id, clean_session=not persistent)
        client.on_message = lambda _, __, message: messages.append((message.topic, message.payload))
        client.on_subscribe = lambda *_: subscribed.set()
        client.reconnect_delay_set(0.1, 0.1)
        client.connect("127.0.0.1", self.port)
        client.subscribe([(topic, 1), ("marker", 1)])
        client.loop_start()
        (stack or self._stack).callback(client.disconnect)
        assert subscribed.wait(60)
        client.publish("marker", qos=1)  # it arrives after the retained messages
        rig.wait_until(lambda: ("marker", b"") in messages)
        messages.remove(("marker", b""))
        return messages

    def read_retained(self, topic="#"):
        with ExitStack() as stack:
            return dict(self.subscribe(topic, stack=stack)[:])


class DispatcherHarness:
    """A dispatcher for the camera `hall`, whose state is kept across `start` calls."""

    def __init__(self, state_directory):
        self.state_directory, self.dispatcher = state_directory, None

    def start(self, store_alert=None, **settings):
        self.stop(timeout=0)
        self.dispatcher = Dispatcher(
            *self.build_arguments(**settings), self.state_directory, store_alert
        )

    def reconfigure(self, **settings):
        self.dispatcher.reconfigure(*self.build_arguments(**settings))

    def update_alerts(self, **settings):
        self.dispatcher.update_alerts(*self.build_arguments(**settings))

    def stop(self, timeout=60):
        if self.dispatcher:
            self.dispatcher.close(time.monotonic() + timeout)
            self.dispatcher = None

    def build_arguments(self, rules=(BUSY_RULE,), camera_name="hall", zones=(), **sinks):
        camera = SimpleNamespace(name=camera_name, alerts=rules, fault_hold=3600)
        sinks = dict.fromkeys(("jsonl", "mqtt", "webhook")) | sinks
        return SimpleNamespace(cameras=[camera], **sinks), {camera_name: zones}

    def publish_counts(self, *counts, image=None):
        """Return the resulting events."""
        events = []
        for count in counts:
            timestamp = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
            row = {"type": "count", "time": timestamp, "source": "hall", "count": count}
            events += self.dispatcher.publish(row | {"error": None}, time.monotonic(), image)
        return events

    def get_sink_status(self, name):
        return next(sink for sink in self.dispatcher.list_sinks() if sink["name"] == name)

    def wait_for_delivery(self):
        rig.wait_until(lambda: not any(sink["queued"] for sink in self.dispatcher.list_sinks()))


@pytest.fixture
def create_webhook(stack):
    def create_webhook(tls_context=None):
        webhook = Webhook(tls_context)
        webhook.start()
        stack.callback(webhook.stop)
        return webhook

    return create_webhook


@pytest.fixture
def webhook(create_webhook):
    return create_webhook()


@pytest.fixture
def broker(stack, tmp_path):
    """Not started."""
    return Broker(stack, tmp_path)


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_BUSY_TIMEOUT", 0.3)
    monkeypatch.setattr(store, "_RETRY_INTERVAL", 0.05)
    harness = DispatcherHarness(tmp_path / "state")
    yield harness
    harness.stop(timeout=0)
