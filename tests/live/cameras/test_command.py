"""`headtally watch` as a process: replays, signals, `--check` and the state directory."""

import json
import signal
from datetime import datetime
from itertools import chain

import pytest

from devtools import rig
from devtools.rig import wait_until
from headtally.history.queries import query_alerts, query_rows

START = "2020-02-01T18:00:00+00:00"
LIVE_CAMERA = '[[cameras]]\nname = "gate"\nurl = "{}"\nevery = 0.2\nfrozen_after = 0\n'


@pytest.fixture
def recording(tmp_path, crowd_image):
    """60 seconds, with people on the whole frame from 20 to 40 and on a tenth of it otherwise."""
    sparse_image = crowd_image.copy()
    sparse_image[:, 32:] = 128
    scenes = (sparse_image, crowd_image, sparse_image)
    frames = chain(*(rig.generate_panning_frames(scene, 20) for scene in scenes))
    return rig.encode_clip(tmp_path / "clip.mp4", frames, 1, "-metadata", f"creation_time={START}")


@pytest.fixture
def alert_settings(counter, crowd_image):
    above = round(0.6 * counter.count(crowd_image).count)
    return f"min_detail = 0\nmoved_after = 0\nalerts = [{{ above = {above}, hold = 5 }}]\n"


def list_transitions(events, start=START):
    origin = datetime.fromisoformat(start)
    return [
        (event["state"], (datetime.fromisoformat(event["time"]) - origin).total_seconds())
        for event in events
        if event["type"] == "alert"
    ]


@pytest.mark.slow
def test_replay_uses_the_recordings_time_and_leaves_live_outputs_alone(
    tmp_path, run_cli, start_http_server, recording, alert_settings
):
    requests = []
    url = start_http_server(lambda request: requests.append(request) or request.send_reply(200))
    sinks = f'jsonl = {{ path = "live.jsonl" }}\nwebhook = {{ url = "{url}", rows = true }}\n'
    camera = LIVE_CAMERA.format(url) + alert_settings
    (config := tmp_path / "cameras.toml").write_text(sinks + camera)
    process = run_cli("watch", config, "--replay", recording)
    assert process.returncode == 0, process.stderr
    messages = list(map(json.loads, process.stdout.splitlines()))
    assert list_transitions(messages) == [("firing", 25), ("cleared", 45)]
    assert len(messages) == 62
    assert not requests
    assert not (tmp_path / "live.jsonl").exists()
    (directory,) = (tmp_path / "cameras.history").iterdir()
    assert directory.name.startswith("replay-")
    assert len(query_rows(directory / "history.db", "gate")) == 60
    assert len(query_alerts(directory / "history.db")) == 2


@pytest.mark.slow
def test_files_as_cameras_reach_the_sinks_on_request_and_a_broken_one_fails(
    tmp_path, run_cli, recording, alert_settings
):
    (tmp_path / "broken.mp4").write_text("no video")
    start = "2021-06-01T12:00:00"
    (config := tmp_path / "cameras.toml").write_text(
        'jsonl = { path = "rows.jsonl" }\nhistory = { time_zone = "Europe/Paris" }\n'
        + LIVE_CAMERA.format("broken.mp4").replace("gate", "broken")
        + LIVE_CAMERA.format(recording.name)
        + f'start = "{start}"\n'
        + alert_settings.replace("above", "below")
    )
    assert run_cli("watch", config, "--sinks").returncode == 1
    messages = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))
    (failure,) = (message for message in messages if message["source"] == "broken")
    assert failure["error"].startswith("dead: not a video")
    expected = [("firing", 5), ("cleared", 25), ("firing", 45), ("cleared", 59)]
    assert list_transitions(messages, f"{start}+02:00") == expected


@pytest.mark.slow
def test_sighup_reloads_and_reopens_the_log_and_a_second_process_is_refused(
    tmp_path, run_cli, start_watch, start_snapshot_camera, crowd_jpeg
):
    camera = LIVE_CAMERA.format(start_snapshot_camera(lambda _: crowd_jpeg))
    text, config = 'jsonl = { path = "log" }\n' + camera, tmp_path / "cameras.toml"
    environment = {"STATE_DIRECTORY": str(tmp_path / "state")}
    command, log = start_watch(text, **environment), tmp_path / "log"

    def rotate_log(new_text, expected):
        log.rename(tmp_path / "log.1")
        config.write_text(new_text)
        command.process.send_signal(signal.SIGHUP)
        wait_until(lambda: log.exists() and expected in log.read_text())

    wait_until(lambda: log.exists() and '"gate"' in log.read_text())
    rotate_log(text + "evry = 1", '"gate"')
    rotate_log(text + camera.replace("gate", "hall") + "scale = 0.5", '"hall"')
    database = tmp_path / "state" / "cameras.history" / "history.db"
    config.write_text(f'history = {{ path = "{database}" }}\n' + text)
    second = run_cli("watch", config, in_process=True)
    assert (second.returncode, "another headtally watch" in second.stderr) == (2, True)
    assert command.stop() == 0
    stderr = command.stderr_path.read_text()
    assert "not reloaded" in stderr
    assert " at scale 0.5: hall\n" in stderr
    assert query_rows(database, "hall")


@pytest.mark.slow
def test_counting_continues_without_a_writable_state_directory(
    tmp_path, start_watch, start_snapshot_camera, crowd_jpeg
):
    (tmp_path / "cameras.history").touch()
    camera = LIVE_CAMERA.format(start_snapshot_camera(lambda _: crowd_jpeg))
    command = start_watch(camera + "alerts = [{ above = 1, hold = 0 }]")
    wait_until(lambda: command.read_messages("alert", "gate"))
    assert "history, alert states and edits are not stored" in command.stderr_path.read_text()


@pytest.mark.parametrize(
    ("settings", "status"),
    [("", 0), ('jsonl = { path = "file/rows" }', 2), ('history = { path = "file/a.db" }', 2)],
)
def test_check_tests_the_outputs_and_creates_nothing(tmp_path, run_cli, settings, status):
    (tmp_path / "file").touch()
    (config := tmp_path / "cameras.toml").write_text(
        f"{settings}\n{LIVE_CAMERA.format('rtsp://localhost/1')}"
    )
    process = run_cli("watch", config, "--check", in_process=True)
    assert (process.returncode, "cannot write" in process.stderr) == (status, bool(status))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cameras.toml", "file"]
