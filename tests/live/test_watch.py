"""`headtally watch` against MediaMTX, ffmpeg, GStreamer and Mosquitto."""

import json
import math
import signal
import subprocess
import time
import warnings
from contextlib import ExitStack, suppress
from itertools import chain, repeat
from urllib.parse import quote, unquote

import httpx
import pytest
import simplejpeg
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from devtools import rig
from devtools.rig import wait_until
from headtally.media.synthetic import draw_crowd

pytestmark = pytest.mark.slow

RATE = 10
PASSWORD = "s3cret@#+word"
HEALTHY = '=1+1 "hall"/<b>#'
LEFT = "<i>l\\eft</i> +'"
HALVES = [
    {"name": LEFT, "polygon": [[0, 0], [0.5, 0], [0.5, 1], [0, 1]], "area_m2": 10},
    {"name": "right", "polygon": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]},
]


def start_broker(directory, port):
    (directory / "mosquitto.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\n")
    command = [rig.find_program("mosquitto"), "-c", directory / "mosquitto.conf"]
    return rig.start_process(command, stderr=subprocess.DEVNULL)


def subscribe(stack, port):
    """Return a dictionary that is updated with the last message of event topic."""
    wait_until(lambda: rig.is_listening(port))
    received, client = {}, Client(CallbackAPIVersion.VERSION2)
    client.on_message = lambda _, __, message: received.update({message.topic: message.payload})
    client.connect("127.0.0.1", port)
    client.subscribe("#", qos=1)
    client.loop_start()
    stack.callback(client.disconnect)
    return received


def list_alert_states(command, source, alert):
    return [
        event["state"]
        for event in command.read_messages("alert", source)
        if event["alert"] == alert
    ]


def test_four_cameras_and_a_broker_fail_in_turn(
    stack, tmp_path, start_watch, start_http_server, counter, crowd_image
):
    sparse_image = draw_crowd(480, 256)
    sparse_image[:, 60:] = 128  # all in the left half, even when it has panned
    dense_count, sparse_count = (
        counter.count(image).count for image in (crowd_image, sparse_image)
    )
    assert dense_count > 1.6 * sparse_count > 0
    limit = round((dense_count + sparse_count) / 2)
    crowding = f"count above {limit}"
    busy = rig.encode_clip(
        tmp_path / "busy.mp4", rig.generate_panning_frames(crowd_image, 2 * RATE), RATE
    )
    quiet = rig.encode_clip(
        tmp_path / "quiet.mp4", rig.generate_panning_frames(sparse_image, 2 * RATE), RATE
    )
    stalling = chain(
        rig.generate_panning_frames(crowd_image, 8 * RATE), repeat(crowd_image, 8 * RATE)
    )
    freezing = rig.encode_clip(tmp_path / "freezing.mp4", stalling, RATE, "-crf", 15)
    (tmp_path / "zones.json").write_text(json.dumps({"zones": HALVES}))

    rtsp, mqtt, posted = rig.find_free_port(), rig.find_free_port(), []
    url = f"rtsp://127.0.0.1:{rtsp}/"
    stack.enter_context(rig.start_rtsp_server(tmp_path, rtsp, ("viewer", PASSWORD)))
    failing_publishers = stack.enter_context(ExitStack())
    for path, clip in (("0", busy), ("1", freezing)):
        stack.enter_context(rig.publish_clip(clip, url + path))
    for path in "23":
        failing_publishers.enter_context(rig.publish_clip(busy, url + path))
    first_broker = stack.enter_context(ExitStack())
    first_broker.enter_context(start_broker(tmp_path, mqtt))
    received = subscribe(first_broker, mqtt)

    def record_post(request):
        posted.append(json.loads(request.rfile.read(int(request.headers["Content-Length"]))))
        request.send_reply(200)

    cameras = "".join(
        f"""
        [[cameras]]
        name = {json.dumps(name)}
        url = "{url}{path}"
        username = "viewer"
        password = "${{SECRET}}"
        zones = "zones.json"
        frozen_after = 4
        min_detail = 1
        fault_hold = {20 if name == HEALTHY else 1}
        alerts = [{{ above = {limit}, clear_below = {limit}, hold = 1 }}]
        """
        for path, name in enumerate([HEALTHY, "freezes", "dies", "resized"])
    )
    sinks = f"""
        jsonl = {{}}
        web = {{ port = 0 }}
        mqtt = {{ host = "127.0.0.1", port = {mqtt} }}
        webhook = {{ url = "{start_http_server(record_post)}" }}
        """
    command = start_watch(sinks + cameras, SECRET=PASSWORD)
    for name in (HEALTHY, "freezes", "dies", "resized"):
        wait_until(lambda name=name: list_alert_states(command, name, crowding) == ["firing"])
    healthy_topic = 'headtally/=1%2B1 "hall"%2F<b>%23'
    wait_until(
        lambda: (
            f"{healthy_topic}/alerts/{crowding}" in received
            and f"{healthy_topic}/count" in received
        )
    )
    assert (
        unquote(healthy_topic.split("/")[1])
        == json.loads(received[f"{healthy_topic}/count"])["source"]
    )
    missed = command.read_metric("missed_total", camera=HEALTHY)
    initial_row_count, start_time = len(command.read_messages("count", HEALTHY)), time.monotonic()

    first_broker.close()
    failing_publishers.close()
    for name in ("dies", "resized"):
        wait_until(lambda name=name: list_alert_states(command, name, "camera")[-1:] == ["firing"])
        assert command.get_last_row(name)["error"].startswith("dead: ")
        assert command.get_last_row(name)["zones"] == {LEFT: None, "right": None}
    stack.enter_context(rig.publish_clip(quiet, url + "3"))
    wait_until(lambda: list_alert_states(command, "resized", crowding) == ["firing", "cleared"])
    wait_until(lambda: list_alert_states(command, "resized", "camera")[-1] == "cleared")
    row = command.get_last_row("resized")
    assert row["zones"][LEFT] == pytest.approx(row["count"], rel=0.1)
    assert row["density"] == {LEFT: pytest.approx(row["zones"][LEFT] / 10, abs=0.01)}

    # The new broker receives both the alerts from the outage and the earlier retained ones.
    stack.enter_context(start_broker(tmp_path, mqtt))
    received = subscribe(stack, mqtt)
    for topic, state in (
        (f"{healthy_topic}/alerts/{crowding}", "firing"),
        ("headtally/dies/alerts/camera", "firing"),
        (f"headtally/dies/alerts/{crowding}", "firing"),
        (f"headtally/resized/alerts/{crowding}", "cleared"),
    ):
        wait_until(lambda t=topic, s=state: json.loads(received.get(t, "{}")).get("state") == s)

    def has_recovered_from_freeze():
        events = [e for e in command.read_messages("alert", "freezes") if e["alert"] == "camera"]
        return any((e["reason"] or "").startswith("frozen") for e in events[:-1])

    wait_until(has_recovered_from_freeze)
    missed = command.read_metric("missed_total", camera=HEALTHY) - missed
    assert command.read_metric("connections_total", camera=HEALTHY) == 1
    assert command.read_metric("zone_people", camera=HEALTHY, zone=LEFT) > 0
    assert math.isnan(command.read_metric("people", camera="dies"))
    assert command.read_metric("camera_up", camera="dies") == 0
    assert command.read_metric("alert_firing", camera="dies", alert=crowding) == 1
    assert command.read_metric("dropped_total", sink="mqtt", type="count") > 0
    served = [httpx.get(command.address + path).text for path in ("/metrics", "/v1/cameras")]
    elapsed, rows = (
        time.monotonic() - start_time,
        command.read_messages("count", HEALTHY)[initial_row_count:],
    )
    if max(row["delay"] or 0 for row in rows) < 0.6:
        assert (missed, len(rows)) == (0, pytest.approx(elapsed, abs=2))
    else:
        warnings.warn("the machine is too busy to tell whether a count was missed", stacklevel=1)
    assert all(row["count"] == pytest.approx(dense_count, rel=0.25) for row in rows)

    assert command.stop() == 0
    wait_until(lambda: received["headtally/status"] == b"offline")
    assert list_alert_states(command, HEALTHY, "camera") == []
    for name in (HEALTHY, "freezes", "dies"):
        assert list_alert_states(command, name, crowding) == ["firing"]
        assert [e for e in posted if e["source"] == name] == command.read_messages("alert", name)
    log = command.stderr_path.read_text()
    assert "and 0 alerts were dropped" in log
    all_output = "".join(
        [log, command.stdout_path.read_text(), *served, str(posted), str(received)]
    )
    assert "s3cret" not in all_output


def test_every_source_type_and_fault(
    stack, tmp_path, start_watch, start_http_server, counter, crowd_image, crowd_jpeg
):
    dark = simplejpeg.encode_jpeg(crowd_image // 64)

    def handle_request(request):
        if request.path != "/stream":
            body = {"/snapshot": crowd_jpeg, "/dark": dark, "/page": b"<html>log in</html>"}[
                request.path
            ]
            return request.send_reply(200, body, Content_Length=str(len(body)))
        request.send_reply(200, Content_Type="multipart/x-mixed-replace; boundary=cut")
        length = len(crowd_jpeg)
        head = f"--cut\r\nContent-Type: image/jpeg\r\nContent-Length: {length}\r\n\r\n".encode()
        with suppress(ConnectionError):
            while request.wfile.write(head + crowd_jpeg + b"\r\n"):
                time.sleep(1 / RATE)
        return None

    web, rtsp = start_http_server(handle_request), rig.find_free_port()
    (tmp_path / "a crowd.jpg").write_bytes(crowd_jpeg)
    clip = rig.encode_clip(
        tmp_path / "clip.mp4", rig.generate_panning_frames(crowd_image, 2 * RATE), RATE, "-bf", 3
    )
    server = stack.enter_context(rig.start_rtsp_server(tmp_path, rtsp, ("viewer", PASSWORD)))
    stack.enter_context(rig.publish_clip(clip, f"rtsp://127.0.0.1:{rtsp}/a"))
    pipeline = f"filesrc location='{tmp_path}/a crowd.jpg' ! jpegdec ! imagefreeze is-live=true"
    sources = {
        "mjpeg": ("url", f"{web}/stream"),
        "snapshot": ("url", f"{web}/snapshot"),
        "gstreamer": ("gstreamer", pipeline),
        "hangs": ("url", f"rtsp://viewer:{quote(PASSWORD)}@127.0.0.1:{rtsp}/a"),
        "dark": ("url", f"{web}/dark"),
        "page": ("url", f"{web}/page"),
        "refused": ("url", f"rtsp://viewer:s3cret-wrong@127.0.0.1:{rtsp}/a"),
        "usb": ("url", "/dev/video-unplugged"),
        "mistyped": ("gstreamer", "nosuchsource password=s3cret"),
    }
    table = '[[cameras]]\nname = "{}"\n{} = "{}"\nfrozen_after = 0\ntimeout = 3\n'
    command = start_watch("".join(table.format(name, *source) for name, source in sources.items()))

    def list_counts(name):
        return [row["count"] for row in command.read_messages("count", name) if not row["error"]]

    for name in ("mjpeg", "snapshot", "gstreamer", "hangs"):
        wait_until(lambda name=name: len(list_counts(name)) >= 3)
        assert list_counts(name)[-1] == pytest.approx(counter.count(crowd_jpeg).count, rel=0.25)
    for name, reason in (
        ("dark", "blinded"),
        ("page", "dead: Invalid data"),
        ("refused", "dead: Server returned 401"),
        ("usb", "dead: No such file"),
        ("mistyped", "dead: the pipeline gives no video"),
    ):
        wait_until(lambda n=name, r=reason: command.get_last_row(n)["error"].startswith(r))
        assert list_counts(name) == []

    server.send_signal(signal.SIGSTOP)  # the connection stays open, without data
    wait_until(lambda: command.get_last_row("hangs")["error"] == "dead: no frame for 3 s")
    server.send_signal(signal.SIGCONT)
    wait_until(lambda: command.get_last_row("hangs")["count"])
    assert command.stop() == 0
    assert "s3cret" not in command.stderr_path.read_text() + command.stdout_path.read_text()
