import shutil
from pathlib import Path

import pytest

from headtally import HeadtallyError
from headtally.live.config import read_config

EXAMPLES = Path(__file__).parents[3] / "runtime"
NAME_ONLY = '[[cameras]]\nname = "a"\n'
CAMERA = NAME_ONLY + 'url = "rtsp://me:s3cret@localhost/1"\n'


def test_example_is_read_with_bom_and_crlf(tmp_path, monkeypatch):
    monkeypatch.setenv("CAMERA_PASSWORD", "s3cret/#@")
    text = (EXAMPLES / "cameras.toml").read_text().replace("\n", "\r\n")
    (tmp_path / "cameras.toml").write_bytes(text.encode("utf-8-sig"))
    shutil.copy(EXAMPLES / "zones.json", tmp_path)
    config, store = read_config(tmp_path / "cameras.toml")
    assert config.cameras[0].build_url() == "rtsp://viewer:s3cret%2F%23%40@192.0.2.10:554/stream1"
    assert [zone.name for zone in store.setups["north gate"].zones] == ["queue", "walkway"]
    assert "s3cret" not in repr(config)


def test_every_setting_of_the_previous_release_keeps_its_meaning(tmp_path):
    shutil.copy(EXAMPLES / "zones.json", tmp_path)
    (tmp_path / "cameras.toml").write_text(
        """
        model = "prm-lite"
        backend = "onnxruntime"
        precision = "fp32"
        scale = 0.5
        verify = false
        jsonl = { path = "rows/all.jsonl" }
        webhook = { url = "https://localhost/a", headers = { Authorization = "a" }, rows = true }
        mqtt = { host = "::1", port = 1, topic = "a/b", username = "a", password = "b", tls = true }
        web = { host = "", port = 0, pictures = true }

        [[cameras]]
        name = "a"
        url = "https://localhost/live.mp4"
        username = "a"
        password = "b"
        options = { tls_verify = "0" }
        aspect = "16:9"
        zones = "zones.json"
        every = 3600
        timeout = 0.1
        frozen_after = 0
        min_detail = 0
        fault_hold = 0
        alerts = [{ above = 3, zone = "queue", on = "density", clear_below = 3, hold = 0 }]

        [[cameras]]
        name = "b"
        url = "/dev/v4l/by-id/usb-camera"
        """
    )
    config, store = read_config(tmp_path / "cameras.toml")
    network_camera, usb_camera = config.cameras
    assert (config.is_replay, network_camera.is_device, usb_camera.is_device) == (
        False,
        False,
        True,
    )
    assert (config.scale, network_camera.scale, config.confidence) == (0.5, None, False)
    assert config.jsonl.path == str(tmp_path / "rows" / "all.jsonl")
    assert store.setups["a"].alerts[0].label == "queue: density above 3"  # its MQTT topic


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cameras is missing"),
        (CAMERA.replace('1"', "1"), "not valid TOML"),
        (CAMERA + CAMERA, "two cameras are called 'a'"),
        (CAMERA + "evry = 2", "try every"),
        (CAMERA + "every = 0", "every must be from"),
        (CAMERA + 'username = "me"\npassword = 7531', "password must be text"),
        (CAMERA + 'zones = "none.json"', "cannot read the zones"),
        (CAMERA + "alerts = [{ above = 5, clear_below = 6 }]", "clear_below must be"),
        (CAMERA + 'alerts = [{ above = 5, zone = "gate" }]', "zone 'gate'"),
        (CAMERA + 'alerts = [{ above = 5, on = "density" }]', "area_m2"),
        (CAMERA + '[mqtt]\nhost = "mqtt://me:s3cret@localhost"', "host must be only a name"),
        (CAMERA + '[mqtt]\nhost = "localhost"\ntopic = "a/#"', "topic must not"),
        (
            CAMERA + '[webhook]\nurl = "http://me:s3cret@localhost"',
            "put the credentials in headers",
        ),
        (CAMERA + '[webhook]\nurl = "http://localhost"\nheaders = {A = "s3cret\\n"}', "one line"),
        (CAMERA + 'aspect = "wide"', "16:9"),
        (CAMERA + "username = 7531", "username must be text"),
        (CAMERA + "options = { auth_key = 7531 }", "options must be a table"),
        (CAMERA + "options = 7531", "options must be a table"),
        (CAMERA + 'username = "me"\npassword = "a${s3cret}"', "not set in the environment"),
        (CAMERA + '"rtsp://me:s3cret@localhost" = "a"', "unknown setting"),
        (CAMERA + 'zones = "https://localhost/zones?key=s3cret"', "cannot read the zones"),
        (CAMERA + 'alerts = [{ above = 5, zone = "me:s3cret@localhost" }]', "alert on the zone"),
        (2 * CAMERA.replace('"a"', '"rtsp://me:s3cret@localhost"'), "two cameras"),
        (CAMERA + '[web]\nhost = "me:s3cret@localhost"', "host must be only"),
        (CAMERA + '[webhook]\nurl = "http://localhost"\nheaders = {A = 7531}', "headers must"),
        (CAMERA + '[webhook]\nurl = "http://localhost"\nheaders = {"A: s3cret" = 1}', "headers"),
        (CAMERA + 'ca_file = "none.pem"', "cannot read ca_file"),
        (CAMERA + 'ca_file = "cameras.toml"', "no PEM certificate"),
        (CAMERA + 'masks = "none.json"', "none.json"),
        (CAMERA + "scale = 0", "scale must be from"),
        (CAMERA + 'start = "2027-01-09"', "start requires"),
        (NAME_ONLY + 'url = "a.mp4"\nstart = "Saturday"', "start must be a time"),
        (NAME_ONLY + 'url = "me:s3cret@localhost/a.mp4"', "neither a camera's address nor a file"),
        (CAMERA + '[[cameras]]\nname = "b"\nurl = "a.mp4"', "cannot run together"),
        (NAME_ONLY + "url = 7531", "url must be text"),
        (NAME_ONLY, "one of url and gstreamer"),
        (
            NAME_ONLY + 'url = "me:s3cret@localhost"',
            "must start with rtsp://, rtsps://, http://, https://, or be",
        ),
        (NAME_ONLY + 'url = "rtsp://me:s3cret/1@localhost"', "percent-encoded"),
        (NAME_ONLY + 'url = "${NOT_SET_ANYWHERE}"', "not set in the environment"),
    ],
)
def test_invalid_config_is_reported_without_secrets(tmp_path, text, message):
    (tmp_path / "cameras.toml").write_text(text)
    with pytest.raises(HeadtallyError, match=message) as raised:
        read_config(tmp_path / "cameras.toml")
    error_text = str(raised.value).replace(str(tmp_path), "")
    assert "s3cret" not in error_text
    assert "7531" not in error_text


@pytest.mark.parametrize("key", ["model", "backend"])
def test_url_in_a_model_setting_is_not_echoed(tmp_path, run_cli, key):
    (tmp_path / "cameras.toml").write_text(f'{key} = "https://me:s3cret@localhost/a"\n{CAMERA}')
    process = run_cli("watch", tmp_path / "cameras.toml", "--check")
    assert process.returncode == 2
    assert "<URL>" in process.stderr
    assert "s3cret" not in process.stderr


def test_invalid_config_exits_before_start_up(tmp_path, run_cli):
    (tmp_path / "cameras.toml").write_text(CAMERA + '[jsonl]\npath = "rows"\n[web]\nhost = "::"')
    process = run_cli("watch", tmp_path / "cameras.toml")
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert "needs a token" in process.stderr
    assert not (tmp_path / "rows").exists()
