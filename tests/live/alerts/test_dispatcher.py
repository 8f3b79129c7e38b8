"""Alert state across restarts, edits and storage failures."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from devtools.rig import wait_until
from headtally import HeadtallyError
from headtally.live.alerts.settings import AlertRule, JsonLinesConfig, WebhookConfig

BUSY_RULE = AlertRule(above=10, hold=0, name="busy")


def lock_database(stack, harness):
    connection = stack.enter_context(
        closing(sqlite3.connect(harness.state_directory / "alerts.db"))
    )
    connection.execute("BEGIN EXCLUSIVE")
    return connection


def test_queued_alerts_and_state_survive_a_restart(harness, webhook):
    settings = WebhookConfig(webhook.url, {"Authorization": "s3cret"})
    webhook.stop()
    harness.start(webhook=settings)
    events = harness.publish_counts(20, 0, 20)
    harness.start(webhook=settings)
    assert [
        (alert["name"], alert["firing"]) for alert in harness.dispatcher.list_alerts("hall")
    ] == [
        ("busy", True),
        ("camera", False),
    ]
    assert list(harness.dispatcher.events) == events[::-1]
    assert harness.publish_counts(20) == []
    events += harness.publish_counts(0)
    assert b"s3cret" not in (harness.state_directory / "alerts.db").read_bytes()
    webhook.start()
    harness.stop()
    harness.start(webhook=settings)
    harness.stop()
    assert webhook.messages == events
    assert webhook.list_states() == ["firing", "cleared"] * 2


def test_alert_is_committed_before_it_is_delivered(harness):
    stored_states = []

    def read_stored_state(event):
        with closing(sqlite3.connect(harness.state_directory / "alerts.db")) as connection:
            query = "SELECT value FROM records WHERE category = 'last_events'"
            stored_states.extend(json.loads(value) for (value,) in connection.execute(query))

    harness.start(read_stored_state)
    events = harness.publish_counts(20)
    harness.stop()
    assert stored_states == events


@pytest.mark.parametrize("method", ["start", "reconfigure"])
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"rules": []}, "the alert was removed or edited"),
        ({"rules": [replace(BUSY_RULE, name="renamed")]}, "the alert was removed or edited"),
        ({"rules": [replace(BUSY_RULE, above=15)]}, "the alert was edited"),
        ({"camera_name": "other"}, "the camera was removed"),
        ({"rules": [replace(BUSY_RULE, hold=5, clear_below=2)]}, None),
    ],
)
def test_edited_or_removed_alert_is_cleared(harness, webhook, method, settings, reason):
    harness.start(webhook=WebhookConfig(webhook.url))
    harness.publish_counts(20)
    harness.wait_for_delivery()
    getattr(harness, method)(webhook=WebhookConfig(webhook.url), **settings)
    harness.stop()
    expected = [("busy", "firing", 20, None)] + [("busy", "cleared", None, reason)] * bool(reason)
    assert [
        (m["alert"], m["state"], m["value"], m.get("reason")) for m in webhook.messages
    ] == expected


def test_reconfigure_keeps_a_running_hold(harness):
    rules = [AlertRule(above=10, hold=10)]
    row = {"type": "count", "time": "", "source": "hall", "count": 20, "error": None}
    harness.start(rules=rules)
    harness.dispatcher.publish(row, 0)
    harness.reconfigure(rules=[*rules, AlertRule(above=11, hold=10)])
    assert [event["alert"] for event in harness.dispatcher.publish(row, 10)] == ["count above 10"]


def test_end_of_a_recording_clears_its_alerts(harness):
    stored_events = []
    harness.start(stored_events.append)
    (event,) = harness.publish_counts(20)
    harness.dispatcher.end_camera("hall", "the recording ended")
    harness.stop()
    assert [(e["state"], e["time"]) for e in stored_events] == [
        (state, event["time"]) for state in ("firing", "cleared")
    ]


@pytest.mark.parametrize("method", ["start", "reconfigure"])
def test_corrected_url_receives_the_queued_alerts(harness, create_webhook, method):
    unreachable_webhook, webhook = create_webhook(), create_webhook()
    unreachable_webhook.stop()
    harness.start(webhook=WebhookConfig(unreachable_webhook.url))
    events = harness.publish_counts(20, 0, 20)
    getattr(harness, method)(webhook=WebhookConfig(webhook.url))
    harness.stop()
    assert webhook.messages == events


@pytest.mark.parametrize("method", ["start", "reconfigure"])
@pytest.mark.parametrize("is_added", [True, False])
def test_new_destination_receives_what_is_firing(harness, create_webhook, method, is_added):
    harness.start(webhook=None if is_added else WebhookConfig(create_webhook().url))
    harness.publish_counts(20, 0, 20)
    harness.wait_for_delivery()
    webhook = create_webhook()
    getattr(harness, method)(webhook=WebhookConfig(webhook.url))
    harness.publish_counts(0)
    harness.stop()
    assert webhook.list_states() == ["firing", "cleared"]


def test_removed_sink_is_cleared_and_fires_again_when_added(harness, webhook):
    harness.start(webhook=WebhookConfig(webhook.url))
    harness.publish_counts(20)
    harness.reconfigure()
    assert harness.dispatcher.list_sinks() == []
    harness.reconfigure(webhook=WebhookConfig(webhook.url))
    harness.stop()
    assert webhook.list_states() == ["firing", "cleared", "firing"]
    assert len({message["id"] for message in webhook.messages}) == 3


def test_queue_of_a_sink_removed_between_runs_is_dropped(harness, webhook, caplog):
    webhook.stop()
    harness.start(webhook=WebhookConfig(webhook.url))
    harness.publish_counts(20, 0)
    harness.start()
    assert "webhook was removed; its 2 queued alerts were dropped" in caplog.text
    harness.start(webhook=WebhookConfig(webhook.url))
    assert harness.get_sink_status("webhook")["queued"] == 0


def test_failed_reconfigure_changes_nothing(harness, webhook, tmp_path):
    harness.start(webhook=WebhookConfig(webhook.url))
    events = harness.publish_counts(20)
    with pytest.raises(HeadtallyError, match="cannot write to"):
        harness.reconfigure(rules=[], jsonl=JsonLinesConfig(str(tmp_path)))
    events += harness.publish_counts(0)
    harness.stop()
    assert (webhook.messages, len(events)) == (events, 2)


def test_locked_file_stops_no_alert_and_is_written_later(stack, harness, webhook, caplog):
    harness.start(webhook=WebhookConfig(webhook.url))
    harness.start(webhook=WebhookConfig(webhook.url))
    connection = lock_database(stack, harness)
    events = harness.publish_counts(20, 0, 20)
    wait_until(lambda: webhook.messages == events)
    assert "database is locked" in caplog.text
    connection.rollback()
    harness.stop()
    harness.start(webhook=WebhookConfig(webhook.url))
    assert harness.dispatcher.list_alerts("hall")[0]["firing"]


@pytest.mark.parametrize(
    ("counts_before", "count_after", "expected_states"),
    [
        ([20], 0, ["firing", "cleared"]),
        ([20, 0], 20, ["firing", "firing", "cleared", "firing"]),
    ],
)
def test_file_that_is_locked_at_start_up_is_merged_later(
    stack, harness, webhook, counts_before, count_after, expected_states
):
    webhook.stop()
    harness.start(webhook=WebhookConfig(webhook.url))
    harness.publish_counts(*counts_before)
    harness.stop(timeout=0)
    connection = lock_database(stack, harness)
    webhook.start()
    harness.start(webhook=WebhookConfig(webhook.url))
    harness.publish_counts(count_after)
    harness.wait_for_delivery()
    connection.rollback()
    wait_until(lambda: len(webhook.messages) >= len(expected_states))
    harness.stop()
    assert webhook.list_states() == expected_states


def test_full_disk_stops_no_alert(harness, webhook):
    """A file size limit of 0 makes every write fail, and reads succeed, as on a full disk."""
    harness.start(webhook=WebhookConfig(webhook.url))
    harness.publish_counts(20)
    harness.stop()
    script = f"""
import resource, sys, time, numpy, pathlib, types
from headtally.live.alerts.dispatcher import Dispatcher
from headtally.live.alerts.settings import AlertRule, WebhookConfig
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
rule = AlertRule(above=10, hold=0, name="busy", snapshot=True)
camera = types.SimpleNamespace(name="hall", alerts=[rule], fault_hold=10)
webhook = WebhookConfig({webhook.url!r})
config = types.SimpleNamespace(cameras=[camera], jsonl=None, mqtt=None, webhook=webhook)
dispatcher = Dispatcher(config, {{}}, pathlib.Path(sys.argv[1]))
for count in (0, 20):
    row = dict(type="count", time="", source="hall", count=count, error=None)
    dispatcher.publish(row, 0, numpy.zeros((16, 16, 3), "uint8"))
dispatcher.close(time.monotonic() + 60)
"""
    command = [sys.executable, "-c", script, harness.state_directory]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "kept only in memory" in process.stderr
    assert webhook.list_states() == ["firing", "cleared", "firing"]
    assert "snapshot_base64" in webhook.messages[-1]


def test_deleted_file_is_written_again_in_full(harness):
    harness.start()
    harness.publish_counts(20)
    harness.start()
    shutil.rmtree(harness.state_directory)
    harness.reconfigure(rules=[BUSY_RULE, AlertRule(above=1, hold=0)])
    harness.publish_counts(20)
    harness.start()
    assert harness.dispatcher.list_alerts("hall")[0]["firing"]


def test_corrupt_file_is_renamed_and_replaced(harness, caplog):
    harness.state_directory.mkdir()
    (harness.state_directory / "alerts.db").write_bytes(content := b"not a database" * 100)
    harness.start()
    harness.publish_counts(20)
    harness.start()
    assert harness.dispatcher.list_alerts("hall")[0]["firing"]
    assert (harness.state_directory / "alerts.db.corrupt").read_bytes() == content
    assert "is corrupt" in caplog.text


def test_later_schema_version_is_refused(harness):
    harness.state_directory.mkdir()
    with closing(sqlite3.connect(harness.state_directory / "alerts.db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(HeadtallyError, match="schema version 99"):
        harness.start()
