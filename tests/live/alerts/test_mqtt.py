"""The MQTT sink against Mosquitto."""

import json
import re
import socket
import threading
from contextlib import suppress
from urllib.parse import unquote

import pytest
import simplejpeg
import trustme
from hypothesis import given
from hypothesis import strategies as st
from jinja2.sandbox import ImmutableSandboxedEnvironment

from devtools.rig import find_free_port, wait_until
from headtally.geometry.zones import Zone
from headtally.live.alerts.settings import AlertRule, MqttConfig
from headtally.live.alerts.topics import escape_topic_level

ALERT_TOPIC, STATUS_TOPIC = "headtally/hall/alerts/busy", "headtally/status"


def list_states(messages, topic=ALERT_TOPIC):
    """None stands for the empty payload that deletes a retained message."""
    payloads = [payload for message_topic, payload in messages if message_topic == topic]
    return [json.loads(payload)["state"] if payload else None for payload in payloads]


def start_proxy(stack, target_port):
    """Forward TCP on loopback. Return the port, and a list of (client, server) socket pairs.

    Closing one socket of a pair leaves the other open, as a network failure does.
    """
    listener, pairs = stack.enter_context(socket.create_server(("127.0.0.1", 0))), []

    def forward_data(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)

    def accept_connections():
        with suppress(OSError):
            while True:
                client = stack.enter_context(listener.accept()[0])
                server = stack.enter_context(socket.create_connection(("127.0.0.1", target_port)))
                pairs.append((client, server))
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=forward_data, args=pair, daemon=True).start()

    threading.Thread(target=accept_connections, daemon=True).start()
    return listener.getsockname()[1], pairs


@given(st.text("/+#$%2F \"'<=é人\0\x85\uffff"))
def test_topic_level_escaping_round_trips(name):
    level = escape_topic_level(name)
    assert level.isprintable()
    assert not set(level) & set("/+#$")
    assert unquote(level) == name


def test_unreachable_broker_drops_rows_and_keeps_alerts(harness, broker):
    harness.start(mqtt=MqttConfig("127.0.0.1", broker.port))
    harness.publish_counts(None)
    harness.wait_for_delivery()
    harness.publish_counts(20)
    status = harness.get_sink_status("mqtt")
    assert status["dropped"]["count"] >= 1
    assert "Connection refused" in status["error"]
    harness.start(mqtt=MqttConfig("127.0.0.1", broker.port))
    assert harness.get_sink_status("mqtt")["queued"] == 1


@pytest.mark.slow
def test_status_stays_online_after_a_half_open_connection(stack, harness, broker):
    broker.start()
    messages = broker.subscribe(STATUS_TOPIC)
    proxy_port, pairs = start_proxy(stack, broker.port)
    harness.start(mqtt=MqttConfig("127.0.0.1", proxy_port))
    wait_until(lambda: messages)
    client, server = pairs[0]
    client.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: messages.count((STATUS_TOPIC, b"online")) == 2)
    with suppress(OSError):  # the broker now notices that the first connection is dead
        server.shutdown(socket.SHUT_RDWR)
    harness.publish_counts(20)
    harness.wait_for_delivery()
    assert broker.read_retained()[STATUS_TOPIC] == b"online"
    harness.stop()
    assert broker.read_retained()[STATUS_TOPIC] == b"offline"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["start", "reconfigure"])
def test_removed_alert_is_cleared_and_its_topic_deleted(harness, broker, method):
    settings = MqttConfig("127.0.0.1", broker.port)
    broker.start()
    messages = broker.subscribe()
    harness.start(mqtt=settings)
    harness.publish_counts(0, 20)
    harness.wait_for_delivery()
    getattr(harness, method)(mqtt=settings, rules=[])
    wait_until(lambda: None in list_states(messages))
    assert list_states(messages) == ["normal", "firing", "cleared", None]
    assert broker.read_retained() == {STATUS_TOPIC: b"online"}


@pytest.mark.slow
def test_retained_state_is_restored_after_both_sides_restart(harness, broker):
    settings = MqttConfig("127.0.0.1", broker.port)
    broker.start()
    harness.start(mqtt=settings)
    (event,) = harness.publish_counts(20)
    harness.stop()
    broker.stop()
    harness.start(mqtt=settings)
    broker.start()
    assert json.loads(wait_until(lambda: broker.read_retained().get(ALERT_TOPIC))) == event


@pytest.mark.slow
@pytest.mark.parametrize("method", ["start", "reconfigure"])
def test_changed_prefix_moves_the_retained_alerts(harness, broker, method):
    broker.start()
    harness.start(mqtt=MqttConfig("127.0.0.1", broker.port))
    harness.publish_counts(20)
    harness.wait_for_delivery()
    getattr(harness, method)(mqtt=MqttConfig("127.0.0.1", broker.port, topic="mall"))
    expected_topics = {STATUS_TOPIC, "mall/status", "mall/hall/alerts/busy"}
    wait_until(lambda: set(broker.read_retained()) == expected_topics)
    assert broker.read_retained()[STATUS_TOPIC] == b"offline"


@pytest.mark.slow
def test_removed_sink_leaves_no_retained_alert(harness, broker):
    broker.start()
    messages = broker.subscribe()
    harness.start(mqtt=MqttConfig("127.0.0.1", broker.port, home_assistant=True))
    harness.publish_counts(20)
    harness.reconfigure()
    wait_until(lambda: list_states(messages) == ["firing", "cleared", None])
    wait_until(lambda: broker.read_retained() == {STATUS_TOPIC: b"offline"})


@pytest.mark.slow
def test_home_assistant_templates_read_the_published_messages(harness, broker, crowd_image):
    zone_name = "é'] }} {{ 7*7 }}\\\"/#🙂"
    zones = [Zone(zone_name, ((0, 0), (1, 0), (1, 1)), area_m2=4)]
    rules = [AlertRule(above=10, hold=0, name="busy", snapshot=True)]
    settings = MqttConfig("127.0.0.1", broker.port, home_assistant=True)
    broker.start()
    messages = broker.subscribe()
    harness.start(mqtt=settings, rules=rules, zones=zones)
    row = {"type": "count", "time": "", "source": "hall", "count": 20.5, "error": None}
    row |= {"zones": {zone_name: 8.0}, "density": {zone_name: None}}
    for now in (0, 3600):
        harness.dispatcher.publish(row, now, crowd_image)
    wait_until(lambda: len(dict(messages[:])) == 11)

    payloads, states = dict(messages[:]), {}
    for topic, payload in broker.read_retained("homeassistant/#").items():
        assert re.fullmatch(r"homeassistant/(sensor|binary_sensor|image)/[a-z0-9]+/config", topic)
        entity = json.loads(payload)
        assert payloads[entity["availability_topic"]] == b"online"
        if "image_topic" in entity:
            states[entity["name"]] = simplejpeg.decode_jpeg(payloads[entity["image_topic"]]).shape
        else:
            template = ImmutableSandboxedEnvironment().from_string(entity["value_template"])
            value_json = json.loads(payloads[entity["state_topic"]])
            states[entity["name"]] = template.render(value_json=value_json)
    assert states == {
        "People": "20.5",
        f"{zone_name} people": "8.0",
        f"{zone_name} density": "None",
        "busy": "ON",
        "Camera fault": "OFF",
        "Snapshot": crowd_image.shape,
    }
    harness.update_alerts(rules=rules)
    wait_until(lambda: len(broker.read_retained("homeassistant/#")) == 4)
    harness.update_alerts(rules=[])
    wait_until(lambda: len(broker.read_retained("homeassistant/#")) == 2)


@pytest.mark.slow
def test_snapshot_over_the_broker_limit_blocks_no_alert(harness, broker, crowd_image):
    broker.start("max_packet_size 2000\n")
    messages = broker.subscribe()
    rules = [AlertRule(above=10, hold=0, name="busy", snapshot=True)]
    harness.start(mqtt=MqttConfig("127.0.0.1", broker.port), rules=rules)
    harness.publish_counts(20, 0, image=crowd_image)
    wait_until(lambda: list_states(messages)[-1:] == ["cleared"])
    assert list_states(messages)[0] == "firing"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "tls", "has_ca_file", "expected_error"),
    [
        ("127.0.0.1", True, True, None),
        ("127.0.0.1", True, False, "for a private CA, set ca_file"),
        ("other.example", True, True, "mismatch"),
        ("127.0.0.1", False, False, "check port and tls"),
    ],
)
def test_broker_certificate_is_verified(
    harness, broker, tmp_path, host, tls, has_ca_file, expected_error
):
    authority, tls_port = trustme.CA(), find_free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server_path = tmp_path / "server.pem"
    authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(server_path)
    broker.start(f"listener {tls_port} 127.0.0.1\ncertfile {server_path}\nkeyfile {server_path}\n")
    messages = broker.subscribe()
    ca_file = str(tmp_path / "ca.pem") if has_ca_file else None
    harness.start(mqtt=MqttConfig("127.0.0.1", tls_port, tls=tls, ca_file=ca_file))
    harness.publish_counts(20)
    if expected_error:
        wait_until(lambda: expected_error in (harness.get_sink_status("mqtt")["error"] or ""))
        assert messages == []
    else:
        wait_until(lambda: list_states(messages) == ["firing"])


@pytest.mark.slow
def test_refused_login_is_reported_without_the_password(harness, broker, caplog):
    broker.start("allow_anonymous false\n")
    harness.start(mqtt=MqttConfig("127.0.0.1", broker.port, username="a", password="s3cret"))
    harness.publish_counts(20)
    wait_until(lambda: "the broker refuses the connection: Not authorized" in caplog.text)
    assert "s3cret" not in caplog.text
