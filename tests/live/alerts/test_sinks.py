import base64
import json
import os
import ssl
import threading
import time

import pytest
import simplejpeg
import trustme

from devtools.rig import wait_until
from headtally import HeadtallyError
from headtally.live.alerts.dispatcher import check_outputs
from headtally.live.alerts.outbox import Outbox
from headtally.live.alerts.settings import AlertRule, JsonLinesConfig, MqttConfig, WebhookConfig
from headtally.live.alerts.sinks import JsonLinesSink, WebhookSink
from headtally.live.alerts.snapshots import Snapshots
from headtally.live.alerts.store import Store


def make_alert(number, name="b"):
    return {"type": "alert", "source": "a", "alert": name, "state": "firing", "id": number}


def make_row(number):
    return {"type": "count", "source": "a", "id": number}


def create_outbox(webhook, max_queued=100, **settings):
    sink = WebhookSink(WebhookConfig(webhook.url, **settings), Snapshots(None))
    return Outbox(sink, Store(None), max_queued)


def block_responses(stack, webhook):
    """Return the events that mark the first request, and that release the responses."""
    received, released = threading.Event(), threading.Event()
    webhook.get_status = lambda _: (received.set(), released.wait(), 200)[2]
    stack.callback(released.set)
    return received, released


def drain_outbox(outbox, webhook):
    """Return the delivered IDs and the counts of dropped messages."""
    outbox.close(time.monotonic() + 60)
    return [message["id"] for message in webhook.messages], outbox.get_status()["dropped"]


def test_alerts_are_retried_in_order_unless_permanently_rejected(webhook, caplog):
    statuses = iter([503, 429, 200, 404, 302, 200])
    webhook.get_status = lambda _: next(statuses)
    outbox = create_outbox(webhook)
    for message in (make_row(9), *map(make_alert, range(4))):
        outbox.put(message)
    assert drain_outbox(outbox, webhook) == ([0, 3], {"alert": 2, "count": 0})
    assert "HTTP status 404" in caplog.text
    assert "2 alerts were dropped" in caplog.text
    assert "s3cret" not in caplog.text


def test_stalled_sink_does_not_block_and_alerts_have_priority(stack, webhook):
    received, released = block_responses(stack, webhook)
    outbox = create_outbox(webhook, max_queued=3, rows=True)
    outbox.put(make_row(0))
    assert received.wait(60)
    for message in (*map(make_row, range(1, 10)), make_alert(10)):
        outbox.put(message)
    released.set()
    assert drain_outbox(outbox, webhook) == ([0, 10, 7, 8, 9], {"alert": 0, "count": 6})


def test_full_queue_keeps_the_last_event_of_each_alert(stack, webhook):
    received, released = block_responses(stack, webhook)
    outbox = create_outbox(webhook, max_queued=4)
    outbox.put(make_alert(0))
    assert received.wait(60)
    for message in (make_alert(1, "rare"), *map(make_alert, range(2, 10))):
        outbox.put(message)
    released.set()
    assert drain_outbox(outbox, webhook) == ([0, 1, 8, 9], {"alert": 6, "count": 0})


@pytest.mark.slow
def test_webhook_that_responds_in_six_seconds_gets_one_request(harness, webhook):
    webhook.get_status = lambda _: time.sleep(6) or 200
    harness.start(webhook=WebhookConfig(webhook.url))
    events = harness.publish_counts(20)
    harness.stop()
    assert webhook.messages == events


def test_timeout_is_retried_with_the_same_id_and_delays_no_other_sink(stack, harness, webhook):
    _, released = block_responses(stack, webhook)
    stored_events = []
    harness.start(stored_events.append, webhook=WebhookConfig(webhook.url, timeout=0.2))
    events = harness.publish_counts(20, 0)
    wait_until(lambda: stored_events == events)
    assert wait_until(lambda: harness.get_sink_status("webhook")["error"]) == (
        "no response within timeout, 0.2 s"
    )
    released.set()
    harness.stop()
    assert len(webhook.messages) > 2
    assert {message["id"] for message in webhook.messages} == {event["id"] for event in events}


@pytest.mark.parametrize(
    ("host", "has_ca_file", "expected_error"),
    [
        ("127.0.0.1", True, None),
        ("127.0.0.1", False, "for a private CA, set ca_file"),
        ("other.example", True, "mismatch"),
    ],
)
def test_webhook_certificate_is_verified(
    harness, create_webhook, tmp_path, host, has_ca_file, expected_error
):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(host).configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    webhook = create_webhook(context)
    ca_file = str(tmp_path / "ca.pem") if has_ca_file else None
    harness.start(webhook=WebhookConfig(webhook.url, ca_file=ca_file))
    events = harness.publish_counts(20)
    if expected_error:
        assert expected_error in wait_until(lambda: harness.get_sink_status("webhook")["error"])
        assert (webhook.messages, harness.get_sink_status("webhook")["queued"]) == ([], 1)
    else:
        assert wait_until(lambda: webhook.messages) == events


def test_snapshot_is_sent_after_a_restart_and_only_if_enabled(harness, webhook, crowd_image):
    settings = {
        "rules": [AlertRule(above=10, hold=0, snapshot=True), AlertRule(above=11, hold=0)],
        "webhook": WebhookConfig(webhook.url),
    }
    webhook.stop()
    harness.start(**settings)
    harness.publish_counts(20, 0, image=crowd_image)
    harness.start(**settings)
    webhook.start()
    harness.wait_for_delivery()
    message, *other_messages = webhook.messages
    jpeg = base64.b64decode(message["snapshot_base64"])
    assert abs(simplejpeg.decode_jpeg(jpeg) - crowd_image.astype(float)).mean() < 10
    assert harness.dispatcher.read_snapshot(message["snapshot"]) == jpeg
    assert harness.dispatcher.read_snapshot("../alerts.db") is None
    assert ["snapshot" in other for other in other_messages] == [False] * 3


def test_alert_is_sent_without_a_snapshot_that_is_rejected(harness, webhook, crowd_image):
    webhook.get_status = lambda message: 413 if "snapshot_base64" in message else 200
    rule = AlertRule(above=10, hold=0, snapshot=True)
    harness.start(rules=[rule], webhook=WebhookConfig(webhook.url))
    events = harness.publish_counts(20, image=crowd_image)
    harness.stop()
    assert webhook.messages == events


def test_snapshot_files_are_bounded(tmp_path, crowd_image):
    snapshots = Snapshots(tmp_path, max_file_count=3)
    (tmp_path / "other.jpg").touch()
    names = [snapshots.add(f"{index:032x}", crowd_image) for index in range(6)]
    snapshots.close()
    remaining_names = {path.name for path in tmp_path.iterdir()}
    assert len(remaining_names) == 4
    assert {"other.jpg", names[-1]} <= remaining_names


def test_lines_are_appended_after_a_truncated_line(tmp_path):
    path = tmp_path / "new" / "rows.jsonl"
    for numbers in (range(500), range(500, 1000)):
        outbox = Outbox(JsonLinesSink(JsonLinesConfig(str(path))), Store(None))
        for number in numbers:
            outbox.put(make_row(number))
        outbox.close(time.monotonic() + 60)
        with path.open("a") as file:
            file.write('{"trunc')
    lines = [line for line in path.read_text().splitlines() if line != '{"trunc']
    assert [json.loads(line)["id"] for line in lines] == [*range(1000)]


def test_reconfigure_reopens_a_rotated_file(harness, tmp_path):
    path = tmp_path / "rows.jsonl"
    harness.start(jsonl=JsonLinesConfig(str(path)))
    harness.publish_counts(1)
    harness.wait_for_delivery()
    rotated_path = path.rename(tmp_path / "rows.jsonl.1")
    harness.reconfigure(jsonl=JsonLinesConfig(str(path)))
    harness.publish_counts(2)
    harness.stop()
    assert [json.loads(file.read_text())["count"] for file in (rotated_path, path)] == [1, 2]


def test_unread_pipe_does_not_block_close(tmp_path, stack):
    os.mkfifo(tmp_path / "pipe")
    stack.callback(os.close, os.open(tmp_path / "pipe", os.O_RDWR))
    outbox = Outbox(JsonLinesSink(JsonLinesConfig(str(tmp_path / "pipe"))), Store(None))
    outbox.put(make_row("x" * 2**21))
    outbox.close(time.monotonic() + 0.2)
    assert outbox.get_status()["dropped"]["count"] == 1


@pytest.mark.parametrize(
    ("sinks", "state_directory", "message"),
    [
        ({"jsonl": JsonLinesConfig("file/rows.jsonl")}, "state", "file is not a directory"),
        ({"jsonl": JsonLinesConfig(".")}, "state", "it is a directory"),
        ({}, "file/state", "file is not a directory"),
        ({"mqtt": MqttConfig("localhost", tls=True, ca_file="file")}, "state", "no certificate"),
        ({"webhook": WebhookConfig("https://localhost", ca_file="none")}, "state", "cannot read"),
    ],
)
def test_check_reports_unusable_outputs_and_creates_nothing(
    harness, tmp_path, monkeypatch, sinks, state_directory, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(HeadtallyError, match=message):
        check_outputs(harness.build_arguments(**sinks)[0], tmp_path / state_directory)
    check_outputs(harness.build_arguments(jsonl=JsonLinesConfig("a/b"))[0], tmp_path / "c" / "d")
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_ca_file_without_tls_is_rejected():
    with pytest.raises(ValueError, match="requires tls = true"):
        MqttConfig("localhost", ca_file="ca.pem")
    with pytest.raises(ValueError, match="starts with https"):
        WebhookConfig("http://localhost", ca_file="ca.pem")
