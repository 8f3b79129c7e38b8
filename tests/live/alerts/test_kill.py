"""`headtally watch` is killed 30 times while Mosquitto and a webhook stop and start."""

import json
import random
import subprocess
import sys
import time
from bisect import bisect_right
from datetime import datetime
from itertools import groupby

import pytest
import simplejpeg

from devtools.rig import start_process, wait_until
from headtally.history.queries import query_alerts, query_rows

pytestmark = pytest.mark.slow

KILL_COUNT = 30
START_UP_KILL_INDICES = range(2, KILL_COUNT, 3)
"""These runs are killed before their first row, at a random fraction of the start-up time."""


def parse_time(message):
    return datetime.fromisoformat(message["time"]).timestamp()


def list_transitions(messages):
    """Return the `firing` and `cleared` events of `busy`, without consecutive repetitions."""
    events = (m for m in messages if m.get("alert") == "busy" and m["state"] != "normal")
    return [event for event, _ in groupby(events)]


def test_no_row_or_transition_is_lost_in_30_kills(
    tmp_path, broker, webhook, start_http_server, counter, crowd_image
):
    sparse_image = crowd_image.copy()
    sparse_image[:, 40:] = 128
    jpegs = [simplejpeg.encode_jpeg(image) for image in (crowd_image, sparse_image)]
    dense_count, sparse_count = (counter.count(jpeg).count for jpeg in jpegs)
    assert dense_count > 1.5 * sparse_count
    threshold = round((dense_count + sparse_count) / 2, 1)
    scene_random, kill_random = random.Random(0), random.Random(1)

    def send_snapshot(request):
        jpeg = scene_random.choice(jpegs)
        request.send_reply(200, jpeg, Content_Length=str(len(jpeg)))

    config_path, lines_path = tmp_path / "cameras.toml", tmp_path / "rows.jsonl"
    config_path.write_text(f"""
        verify = false
        jsonl = {{ path = "rows.jsonl" }}
        mqtt = {{ host = "127.0.0.1", port = {broker.port} }}
        webhook = {{ url = "{webhook.url}" }}

        [[cameras]]
        name = "hall"
        url = "{start_http_server(send_snapshot)}/snapshot.jpg"
        every = 0.1
        min_detail = 0
        moved_after = 0
        alerts = [{{ name = "busy", above = {threshold}, clear_below = {threshold}, hold = 0 }}]
        """)
    lines_path.touch()
    database_path = tmp_path / "cameras.history" / "history.db"
    # The subscriber's session survives the broker's restarts, so that it misses no message.
    broker_settings = f"persistence true\npersistence_location {tmp_path}/\n"
    broker.start(broker_settings)
    mqtt_messages = broker.subscribe("headtally/hall/alerts/busy", persistent=True)
    is_running = {broker: True, webhook: True}

    def toggle_server(server):
        if is_running[server]:
            server.stop()
        else:
            server.start(*[broker_settings] * (server is broker))
        is_running[server] = not is_running[server]

    def read_lines():
        return [json.loads(line) for line in lines_path.read_text().split("\n")[:-1]]

    def list_rows():
        return [message for message in read_lines() if message["type"] == "count"]

    def start_watch():
        command = [sys.executable, "-m", "headtally", "watch", config_path]
        return start_process(command, stderr=subprocess.DEVNULL)

    def wait_for_new_row(process, row_count):
        wait_until(lambda: len(list_rows()) > row_count or process.poll() is not None)

    durable_rows, start_up_seconds = [], 0.0
    for index in range(KILL_COUNT):
        row_count, start_time = len(list_rows()), time.monotonic()
        with start_watch() as process:  # leaving the block sends SIGKILL
            if index in START_UP_KILL_INDICES:
                time.sleep(kill_random.uniform(0.5, 1) * start_up_seconds)
            else:
                wait_for_new_row(process, row_count)
                start_up_seconds = time.monotonic() - start_time
                for server in is_running:
                    time.sleep(kill_random.uniform(0, 1))
                    if kill_random.random() < 0.5:
                        toggle_server(server)
                time.sleep(kill_random.uniform(0, 0.1))
            assert process.poll() is None
        rows = list_rows()[row_count:]
        durable_rows += [row for row in rows if parse_time(row) < parse_time(rows[-1]) - 1]

    for server in is_running:
        if not is_running[server]:
            toggle_server(server)
    row_count = len(list_rows())
    with start_watch() as process:
        wait_for_new_row(process, row_count)
        backlog_end = list_transitions(read_lines())[-1]["id"]
        wait_until(
            lambda: backlog_end in str(webhook.messages) and backlog_end in str(mqtt_messages)
        )
        process.terminate()
        assert process.wait(60) == 0
    durable_rows += list_rows()[row_count:]

    transitions = query_alerts(database_path, "hall", limit=10_000)
    states = [event["state"] for event in transitions]
    assert len(states) > KILL_COUNT
    assert states == (["firing", "cleared"] * len(states))[: len(states)]
    assert list_transitions(read_lines()) == transitions
    assert list_transitions(webhook.messages) == transitions
    wait_until(lambda: transitions[-1]["id"] in str(mqtt_messages))
    mqtt_events = [json.loads(payload) for _, payload in mqtt_messages]
    assert list({e["id"]: e for e in list_transitions(mqtt_events)}.values()) == transitions
    retained = broker.read_retained()
    assert json.loads(retained["headtally/hall/alerts/busy"]) == transitions[-1]
    assert retained["headtally/status"] == b"offline"

    stored_rows = query_rows(database_path, "hall")
    stored_counts = {row["time"]: row["count"] for row in stored_rows}
    assert len(stored_counts) == len(stored_rows)
    assert len(durable_rows) > KILL_COUNT / 3
    transition_times = [event["time"] for event in transitions]
    for row in durable_rows:
        assert stored_counts[row["time"]] == row["count"]
        # The rows are an independent record of the transitions that must exist.
        is_firing = bisect_right(transition_times, row["time"]) % 2 == 1
        assert row["count"] is None or is_firing == (row["count"] > threshold)
    print(f"{len(transitions)} transitions, {len(stored_rows)} stored rows")
